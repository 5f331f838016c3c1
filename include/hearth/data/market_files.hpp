// Bars from OHLCV tables and DBN files. A bad file throws c10::Error with one line that names the
// file, the place and the cause. docs/data.md has the formats and their limits.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/data/read_report.hpp>
#include <hearth/data/text_options.hpp>
#include <hearth/detail/export.hpp>

#include <filesystem>
#include <optional>

namespace hearth::data {

struct MarketOptions {
  DecimalMark decimal_mark = DecimalMark::Auto;
  DateOrder date_order = DateOrder::Auto;
  /// The roles are date, time, open, high, low, close, volume and symbol.
  ColumnChoices columns = {};
  /// Of tables, such as "windows-1252". Without it, ICU detects it.
  std::string encoding = {};
  /// The symbol of all bars in tables, whatever their columns and their files' names say.
  std::string symbol = {};
  /// Or a regular expression that finds it in each table's file name, without the extension. The
  /// symbol is its first group, or else all that it matches.
  std::string symbol_pattern = {};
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
  /// [N] int64: days since 1970, by the clocks of the zone that the bar was written in. Daily bars
  /// from different zones align by this.
  at::Tensor date = {};
  int64_t missing_volumes = 0;  ///< Bars whose volume is 0 only because the file has none.
};

struct MarketData {
  std::vector<BarSeries> series = {};  ///< In the order of their symbols.
  int64_t skipped_rows = 0;            ///< Those that lack a price, or have an error for a date.
  int64_t duplicate_bars = 0;          ///< Left out, since they equal another bar of their symbol.
  ReadReport report = {};
};

/// Reads a file, whose kind is told from its content, or a folder's .csv, .tsv, .txt and .dbn
/// files. Any may be compressed. Files of one symbol merge, and must agree where they overlap.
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
  int64_t series = 0;  ///< The symbols that have bars.
  int64_t missing_volumes = 0;
  int64_t duplicate_bars = 0;
  ReadReport report = {};
};

/// Takes what `read_bars` takes, and streams DBN files unless their bars overlap.
HEARTH_API MarketSummary summarize_market_data(const std::filesystem::path& path,
                                               const MarketOptions& options = {});

/// ISO 8601, such as "2024-07-01T23:40:00Z", with decimals if there are any.
HEARTH_API std::string format_time(int64_t nanoseconds);

}  // namespace hearth::data
