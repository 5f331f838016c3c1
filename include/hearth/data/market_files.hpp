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

/// Tells `read_bars` what it cannot, or should not, work out from a table.
struct MarketOptions {
  /// Set it where the numbers leave open what 1,234 means.
  DecimalMark decimal_mark = DecimalMark::Auto;
  /// Set it where the dates leave open what 03/04/24 means.
  DateOrder date_order = DateOrder::Auto;
  /// The roles are date, time, open, high, low, close, volume and symbol.
  ColumnChoices columns = {};
  /// The encoding of tables, such as "windows-1252". Without it, ICU detects it.
  std::string encoding = {};
  /// The symbol of all bars in tables, whatever their columns and their files' names say.
  std::string symbol = {};
  /// In place of `symbol`, a regular expression that finds it in each table's file name, without
  /// the extension. The symbol is its first group, or else all that it matches.
  std::string symbol_pattern = {};
};

/// One symbol's bars, oldest first.
struct BarSeries {
  std::string symbol;  ///< It comes from the options, the file's content, or else the file's name.
  at::Tensor time;     ///< Each bar's time: int64 [N], in nanoseconds since 1970 in UTC.
  at::Tensor open;     ///< Each bar's first price: float64 [N], like the next four.
  at::Tensor high;     ///< Each bar's highest price.
  at::Tensor low;      ///< Each bar's lowest price.
  at::Tensor close;    ///< Each bar's last price.
  at::Tensor volume;   ///< The amount traded in each bar, and 0 where the file has none.
  /// Each bar's day: int64 [N], in days since 1970 by the clocks of the zone that the bar was
  /// written in. Daily bars from different zones align by this.
  at::Tensor date = {};
  int64_t missing_volumes = 0;  ///< Bars whose volume is 0 only because the file has none.
};

/// All that `read_bars` found in a file or a folder.
struct MarketData {
  /// There is one for each symbol that has bars, sorted by symbol.
  std::vector<BarSeries> series = {};
  int64_t skipped_rows = 0;  ///< This many rows lack a price, or have an error for a date.
  /// This many bars were left out, since they equal another bar of their symbol.
  int64_t duplicate_bars = 0;
  ReadReport report = {};  ///< What the reader left unused, and what it assumed.
};

/// Reads a file, whose kind is told from its content, or a folder's .csv, .tsv, .txt and .dbn
/// files. Any may be compressed. Files of one symbol merge, and must agree where they overlap.
HEARTH_API MarketData read_bars(const std::filesystem::path& path,
                                const MarketOptions& options = {});

/// Counts and statistics over all symbols together. A value is empty where there is nothing to take
/// it from.
struct MarketSummary {
  int64_t bars = 0;          ///< The number of bars, without duplicates.
  int64_t trades = 0;        ///< The number of single trades, which only DBN files hold.
  int64_t skipped_rows = 0;  ///< This many rows lack a price, or have an error for a date.
  std::vector<std::string> symbols = {};  ///< The symbols that were found, sorted.
  double volume = 0;  ///< The total volume of the bars, or of the trades if there is no bar.
  /// The earliest time of a bar or trade, in nanoseconds since 1970 in UTC.
  std::optional<int64_t> first_time = {};
  std::optional<int64_t> last_time = {};   ///< The latest such time.
  std::optional<double> first_close = {};  ///< The close of the earliest bar.
  std::optional<double> last_close = {};   ///< The close of the latest bar.
  std::optional<double> mean_close = {};   ///< The mean of all closes, not weighted by volume.
  /// Their sample standard deviation, which needs two bars.
  std::optional<double> close_stddev = {};
  std::optional<double> low = {};   ///< The lowest price of any bar or trade.
  std::optional<double> high = {};  ///< The highest price of any bar or trade.
  int64_t series = 0;               ///< The number of symbols that have bars.
  int64_t missing_volumes = 0;      ///< This many bars have no volume in their file.
  /// This many bars were left out, since they equal another bar of their symbol.
  int64_t duplicate_bars = 0;
  ReadReport report = {};  ///< What the reader left unused, and what it assumed.
};

/// Takes what `read_bars` takes, and streams DBN files unless their bars overlap.
HEARTH_API MarketSummary summarize_market_data(const std::filesystem::path& path,
                                               const MarketOptions& options = {});

/// Returns a time in nanoseconds since 1970 as ISO 8601, such as "2024-07-01T23:40:00Z", with
/// decimals if there are any.
HEARTH_API std::string format_time(int64_t nanoseconds);

}  // namespace hearth::data
