#include <hearth/bench/statistical_sampler.hpp>
#include <torch/nn/module.h>

#include <cmath>
#include <numeric>

#include "train/rehearsal.hpp"

namespace hearth {
namespace {

double percentile_of_sorted(const std::vector<double>& sorted, double percent) {
  const double place = percent / 100 * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   place - std::floor(place));
}

/// The samples below the true median are binomial. This many can be cut from each end while the
/// chance of having cut it off stays under 2.5%.
size_t samples_outside_interval(size_t count) {
  const auto n = static_cast<double>(count);
  double log_chance = -n * std::log(2.0);
  double tail = 0;
  size_t below = 0;
  for (; (tail += std::exp(log_chance)) <= 0.025; ++below) {
    log_chance += std::log((n - static_cast<double>(below)) / static_cast<double>(below + 1));
  }
  return std::max<size_t>(below, 1) - 1;
}

}  // namespace

Statistics::Statistics(std::vector<double> values) : samples(std::move(values)) {
  TORCH_CHECK(
      !samples.empty() && std::ranges::all_of(samples, [](double x) { return std::isfinite(x); }),
      "Statistics: expected at least one sample, and all finite");
  std::vector<double> sorted = samples;
  std::ranges::sort(sorted);
  const auto count = static_cast<double>(sorted.size());
  median = percentile_of_sorted(sorted, 50);
  mean = std::accumulate(sorted.begin(), sorted.end(), 0.0) / count;
  for (const double x : sorted) stddev += (x - mean) * (x - mean) / std::max(count - 1, 1.0);
  stddev = std::sqrt(stddev);
  const size_t outside = samples_outside_interval(sorted.size());
  interval_low = sorted[outside];
  interval_high = sorted[sorted.size() - 1 - outside];
  const double lower = percentile_of_sorted(sorted, 25);
  const double upper = percentile_of_sorted(sorted, 75);
  const double reach = 1.5 * (upper - lower);
  outliers = std::ranges::count_if(
      sorted, [&](double x) { return x < lower - reach || x > upper + reach; });
}

double Statistics::percentile(double percent) const {
  TORCH_CHECK(!samples.empty() && percent >= 0 && percent <= 100, "Statistics: percentile ",
              percent, " of ", samples.size(), " samples; expected 0 to 100, and a sample");
  std::vector<double> sorted = samples;
  std::ranges::sort(sorted);
  return percentile_of_sorted(sorted, percent);
}

StatisticalSampler::StatisticalSampler(const HardwareManager& hardware,
                                       const StatisticalSamplerOptions& options)
    : hardware_(hardware), options_(options) {
  TORCH_CHECK(
      options.warmup >= 0 && options.min_samples >= 1 && options.max_samples >= 1 &&
          options.tolerance >= 0,
      "StatisticalSampler: expected warmup and tolerance of at least 0, and min_samples and "
      "max_samples of at least 1");
}

Statistics StatisticalSampler::measure(const std::function<void()>& work) const {
  using Clock = std::chrono::steady_clock;
  for (int64_t i = 0; i < options_.warmup; ++i) work();
  hardware_.synchronize();
  std::vector<double> times;
  const auto first = Clock::now();
  int64_t next_look = std::max<int64_t>(options_.min_samples, 6);
  do {
    const auto start = Clock::now();
    work();
    hardware_.synchronize();
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    if (std::ssize(times) < next_look) continue;
    const Statistics so_far(times);
    if (so_far.interval_high - so_far.interval_low <= 2 * options_.tolerance * so_far.median) break;
    next_look += next_look / 2;  // Looking after every sample would stop at the first lucky one.
  } while (std::ssize(times) < options_.max_samples && Clock::now() - first < options_.time_limit);
  return Statistics(std::move(times));
}

ModelBenchmark benchmark_model(TrainStep& step, const std::function<at::Tensor()>& compute_loss,
                               int64_t batch_size, const StatisticalSamplerOptions& options) {
  TORCH_CHECK(batch_size >= 1, "benchmark_model: batch_size is ", batch_size,
              "; expected at least 1");
  const HardwareManager& hardware = step.hardware();
  const StatisticalSampler sampler(hardware, options);
  ModelBenchmark result;
  detail::rehearse(step, [&](uint64_t copies) {
    const auto measure = [&](const std::function<void()>& work) {
      hardware.reset_peak_memory();
      ModeBenchmark mode{sampler.measure(work)};
      mode.samples_per_second = 1000 * static_cast<double>(batch_size) / mode.milliseconds.median;
      mode.peak_memory_bytes = hardware.memory_stats().peak - copies;
      return mode;
    };
    // Inference comes first, before an optimizer that is still new has any state.
    step.model().eval();
    result.inference = measure([&] {
      const at::NoGradGuard no_grad;
      const AutocastGuard autocast = hardware.autocast();
      compute_loss();
    });
    step.set_accumulation_steps(1);
    step.model().train();
    result.training = measure([&] { step(compute_loss); });
  });
  return result;
}

}  // namespace hearth
