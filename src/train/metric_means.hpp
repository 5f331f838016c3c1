// The values that Metrics has been given, on their way from the device to the files.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>

#include "train/metric_lines.hpp"

namespace hearth::detail {

/// Keeps the weighted mean of each tag in each step.
class MetricMeans {
 public:
  struct Sample {
    int64_t step;
    std::string tag;
    /// One element, which nothing else may change. Undefined where `number` is the value.
    at::Tensor tensor = {};
    double number = 0;
    double weight = 1;
    /// If set, it makes the value from what was read.
    std::function<double(double)> convert = {};
    double time = seconds_since_1970();
  };

  /// Waits for no device, unless thousands of samples are unread.
  void add(Sample sample);

  /// Reads the samples, and gives `take` the means that have changed, in the order of their steps.
  /// Those that `hold_back` picks are left for the next call, and so are all if `take` throws.
  void hand_over(const std::function<bool(const MetricValue&)>& hold_back,
                 const std::function<void(const std::vector<MetricValue>&)>& take);

  /// Forgets the means before `step` that were handed over. A later sample starts a new one.
  void forget_before(int64_t step);
  /// Forgets all after `step`, whether handed over or not.
  void forget_after(int64_t step);

 private:
  struct Mean {
    double value = 0;
    double weight = 0;
    double time = 0;
    bool changed = false;
  };

  void read_samples();

  std::vector<Sample> unread_;
  std::map<std::pair<int64_t, std::string>, Mean> means_;  // by step and tag
};

}  // namespace hearth::detail
