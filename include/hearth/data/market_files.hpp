// Bars from OHLCV tables and DBN files. A bad file throws c10::Error with one line that names the
// file, the place and the cause. docs/data.md has the formats and their limits.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/data/text_options.hpp>
#include <hearth/detail/export.hpp>

#include <filesystem>
#include <optional>

namespace hearth::data {

struct MarketOptions {
  DecimalMark decimal_mark = DecimalMark::Auto;
  DateOrder date_order = DateOrder::Auto;
};

/// One symbol's bars, oldest first.
struct BarSeries {
  std::string symbol;  ///< From the file, or else the file's name.
  at::Tensor time;     ///< [N] int64: nanoseconds since 1970 in UTC.
  at::Tensor open;     ///< [N] float64, like the rest.
  at::Tensor high;
  at::Tensor low;
  at::Tensor close;
  at::Tensor volume;  ///< 0 where the file has none.
};

struct MarketData {
  std::vector<BarSeries> series = {};  ///< In the order of their symbols.
  int64_t skipped_rows = 0;            ///< Those with a time but no price.
};

/// Reads a file, whose kind is told from its content, or a folder's .csv, .tsv, .dbn and .zst
/// files.
HEARTH_API MarketData read_bars(const std::filesystem::path& path,
                                const MarketOptions& options = {});

/// Over all symbols. A value is empty where there is nothing to take it from.
struct MarketSummary {
  int64_t bars = 0;
  int64_t trades = 0;
  int64_t skipped_rows = 0;
  std::vector<std::string> symbols = {};
  double volume = 0;  ///< Of the bars, or without any of the trades.
  std::optional<int64_t> first_time = {};
  std::optional<int64_t> last_time = {};
  std::optional<double> first_close = {};  ///< In the order of time.
  std::optional<double> last_close = {};
  std::optional<double> mean_close = {};
  std::optional<double> close_stddev = {};
  std::optional<double> low = {};  ///< Of bars and trades.
  std::optional<double> high = {};
};

/// Takes what `read_bars` takes, and streams DBN files.
HEARTH_API MarketSummary summarize_market_data(const std::filesystem::path& path,
                                               const MarketOptions& options = {});

/// ISO 8601, such as "2024-07-01T23:40:00Z", with decimals if there are any.
HEARTH_API std::string format_time(int64_t nanoseconds);

}  // namespace hearth::data
