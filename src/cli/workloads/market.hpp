// A price series as features, split by time.
#pragma once

#include <hearth/data/market_files.hpp>

namespace hearth::workloads {

/// Row t holds only what is known at the close of its bar. The scales come from training rows
/// alone.
struct Market {
  static constexpr int64_t kFeatures = 4;
  static constexpr int64_t kCalendar = 4;
  static constexpr int64_t kFewestBars = 24;

  /// Throws if there are too few bars.
  Market(const data::BarSeries& bars, c10::Device device);

  [[nodiscard]] int64_t rows() const { return features.size(0); }
  [[nodiscard]] at::Tensor returns() const { return features.select(1, 0); }

  /// `wanted`, or less where the training period is short.
  [[nodiscard]] int64_t context(int64_t wanted) const { return std::min(wanted, split / 3); }

  /// [count, length]: stretches of rows within the training period, at random.
  [[nodiscard]] at::Tensor training_stretches(int64_t count, int64_t length) const;

  /// [count, past + future]: up to 2,048 stretches, whose last `future` rows are all test rows.
  [[nodiscard]] at::Tensor test_stretches(int64_t past, int64_t future) const;

  at::Tensor features;  ///< [rows, 4]: the return, the range, the body, and the volume's change.
  at::Tensor
      calendar;   ///< [rows, 4]: the time of day and of the week on circles, known in advance.
  int64_t split;  ///< The first test row. 80% of the rows come before it.
};

/// Hourly bars whose returns partly continue, the same on every call.
data::BarSeries generated_bars();

}  // namespace hearth::workloads
