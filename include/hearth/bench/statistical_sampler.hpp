// Timing, with statistics that noise and outliers do not fool.
#pragma once

#include <hearth/train/train_step.hpp>

#include <chrono>

namespace hearth {

struct HEARTH_API Statistics {
  Statistics() = default;
  /// Throws unless there is a sample, and all are finite.
  explicit Statistics(std::vector<double> values);

  /// For 0 to 100, interpolated between samples.
  [[nodiscard]] double percentile(double percent) const;

  std::vector<double> samples;  ///< In the order that they were taken.
  double median = 0;
  double mean = 0;
  double stddev = 0;
  /// The 95% confidence interval of the median, from ranks, so for any distribution. With fewer
  /// than 6 samples there is none, and this is their range.
  double interval_low = 0;
  double interval_high = 0;
  int64_t outliers = 0;  ///< Beyond 1.5 times the interquartile range. They stay in all figures.
};

struct StatisticalSamplerOptions {
  int64_t warmup = 3;  ///< Calls that are not counted.
  int64_t min_samples = 10;
  int64_t max_samples = 100'000;
  /// Stops once half the confidence interval is within this share of the median.
  double tolerance = 0.02;
  /// Stops after this in any case, with at least one sample. The warm-up does not count.
  std::chrono::duration<double> time_limit = std::chrono::seconds(5);
};

class HEARTH_API StatisticalSampler {
 public:
  /// The manager must outlive it.
  explicit StatisticalSampler(const HardwareManager& hardware,
                              const StatisticalSamplerOptions& options = {});

  /// The milliseconds of `work`, with the device idle before and after each call.
  [[nodiscard]] Statistics measure(const std::function<void()>& work) const;

 private:
  const HardwareManager& hardware_;
  StatisticalSamplerOptions options_;
};

struct ModeBenchmark {
  Statistics milliseconds = {};
  double samples_per_second = 0;
  uint64_t peak_memory_bytes = 0;  ///< With the weights, and all else that is on the device.
};

struct ModelBenchmark {
  ModeBenchmark inference = {};  ///< In eval mode, without gradients.
  ModeBenchmark training = {};   ///< A whole step, without accumulation or other ranks.
};

/// Times `compute_loss`, which takes `batch_size` samples. Afterwards everything that
/// `TrainingState(step)` holds is as before, and the peak memory is reset.
HEARTH_API ModelBenchmark benchmark_model(TrainStep& step,
                                          const std::function<at::Tensor()>& compute_loss,
                                          int64_t batch_size,
                                          const StatisticalSamplerOptions& options = {});

}  // namespace hearth
