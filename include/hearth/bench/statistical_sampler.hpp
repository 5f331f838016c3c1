// Timing, with statistics that noise and outliers do not fool.
#pragma once

#include <hearth/train/train_step.hpp>

#include <chrono>

namespace hearth {

/// A summary of repeated measurements, in the unit of the samples.
struct HEARTH_API Statistics {
  /// Holds no samples, and all its figures are 0.
  Statistics() = default;
  /// Computes every figure. Throws unless there is a sample, and all are finite.
  explicit Statistics(std::vector<double> values);

  /// Returns the percentile for a `percent` from 0 to 100, interpolated between samples.
  [[nodiscard]] double percentile(double percent) const;

  std::vector<double> samples;  ///< The measurements, in the order in which they were taken.
  double median = 0;  ///< With an even number of samples, it lies halfway between the middle two.
  double mean = 0;    ///< Unlike the median, it is swayed by outliers.
  /// The sample standard deviation, with n - 1 as the divisor. It is 0 for one sample.
  double stddev = 0;
  /// The lower end of the median's 95% confidence interval, which comes from ranks and so holds for
  /// any distribution. With fewer than 6 samples there is none, and this is the least sample.
  double interval_low = 0;
  /// The upper end of that interval, or with fewer than 6 samples the greatest.
  double interval_high = 0;
  /// The number of samples that lie more than 1.5 interquartile ranges outside the quartiles. They
  /// stay in all figures.
  int64_t outliers = 0;
};

/// Says when a `StatisticalSampler` has measured enough.
struct StatisticalSamplerOptions {
  int64_t warmup = 3;        ///< This many calls come first, and are not counted.
  int64_t min_samples = 10;  ///< `tolerance` cannot stop it before this many samples, or before 6.
  int64_t max_samples = 100'000;  ///< It stops at this many samples in any case.
  /// Stops once half the confidence interval is within this share of the median.
  double tolerance = 0.02;
  /// Stops after this in any case, with at least one sample. The warm-up does not count.
  std::chrono::duration<double> time_limit = std::chrono::seconds(5);
};

/// Times a function again and again, until its median is known well enough.
class HEARTH_API StatisticalSampler {
 public:
  /// The manager must outlive it.
  explicit StatisticalSampler(const HardwareManager& hardware,
                              const StatisticalSamplerOptions& options = {});

  /// Returns the milliseconds of `work`, with the device idle before and after each call.
  [[nodiscard]] Statistics measure(const std::function<void()>& work) const;

 private:
  const HardwareManager& hardware_;
  StatisticalSamplerOptions options_;
};

/// The speed and memory of a model in one mode, inference or training.
struct ModeBenchmark {
  Statistics milliseconds = {};    ///< The time that one batch takes.
  double samples_per_second = 0;   ///< The batch size divided by the median time.
  uint64_t peak_memory_bytes = 0;  ///< It includes the weights, and all else that is on the device.
};

/// The result of `benchmark_model`.
struct ModelBenchmark {
  ModeBenchmark inference = {};  ///< The loss alone, in eval mode and without gradients.
  ModeBenchmark training = {};   ///< A whole step, without accumulation or other ranks.
};

/// Times `compute_loss`, which takes `batch_size` samples. Afterwards everything that
/// `TrainingState(step)` holds is as before, and the peak memory is reset.
HEARTH_API ModelBenchmark benchmark_model(TrainStep& step,
                                          const std::function<at::Tensor()>& compute_loss,
                                          int64_t batch_size,
                                          const StatisticalSamplerOptions& options = {});

}  // namespace hearth
