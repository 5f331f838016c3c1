#include "data/bar_table.hpp"

#include <algorithm>
#include <map>

#include "data/numbers.hpp"
#include "data/table.hpp"
#include "data/times.hpp"

namespace hearth::data::detail {
namespace {

const std::array<ColumnNames, 4> kPrices{{
    {"open", "openprice", "priceopen", "o", "1open"},
    {"high", "highprice", "pricehigh", "h", "2high"},
    {"low", "lowprice", "pricelow", "l", "3low"},
    {"close", "closelast", "closeprice", "priceclose", "c", "4close", "last", "lastprice",
     "adjclose", "price"},
}};
const ColumnNames kMoments{
    "datetime",  "timestamp", "timestamputc", "datetimeutc", "tsevent", "opentime", "gmttime",
    "localtime", "dateutc",   "timeutc",      "unix",        "epoch",   "ts",       "t"};
const ColumnNames kDates{"date", "dtyyyymmdd", "tradedate", "day"};
const ColumnNames kVolumes{"volume",     "vol",         "v",           "5volume",
                           "realvolume", "totalvolume", "sharestraded"};
const ColumnNames kTickVolumes{"tickvol", "tickvolume"};

bool is_null(std::string_view field) {
  const std::string word = normalized(field);
  return field.find_first_not_of("-.") == std::string_view::npos || word == "null" ||
         word == "nan" || word == "na" || word == "none";
}

/// As MetaTrader 4 and Binance write them: a date, perhaps a time, and four prices.
bool is_bare_row(const std::vector<std::string_view>& fields) {
  return fields.size() >= 5 && written_time(fields[0]) &&
         (written_number(fields[4], DecimalMark::Point) ||
          written_number(fields[4], DecimalMark::Comma));
}

struct Columns {
  size_t date = 0;
  std::optional<size_t> clock = {};
  std::array<size_t, 4> prices = {};
  std::optional<size_t> volume = {};
  std::optional<size_t> tick_volume = {};
  std::optional<size_t> symbol = {};
};

Columns columns_by_place(const Table& table) {
  // Below a header in other words, the order would be a guess.
  if (table.above()) table.fail("above this row there is no header with open, high, low and close");
  const size_t open = table.text(1).find(':') != std::string_view::npos ? 2 : 1;
  return {.clock = open == 2 ? std::optional<size_t>(1) : std::nullopt,
          .prices = {open, open + 1, open + 2, open + 3},
          .volume = table.width() > open + 4 ? std::optional(open + 4) : std::nullopt};
}

Columns columns_by_name(const Table& table) {
  Columns columns{.volume = table.find(kVolumes),
                  .tick_volume = table.find(kTickVolumes),
                  .symbol = table.find({"symbol", "ticker", "name", "instrumentid"})};
  if (!columns.volume) columns.volume = table.find_starting("volume");
  std::ranges::transform(kPrices, columns.prices.begin(),
                         [&](const auto& names) { return table.column(names); });
  const auto date = table.find(kDates);
  const auto time = table.find({"time"});
  if (date) columns.clock = time ? time : table.find(kMoments);
  // pandas leaves the first column without a name, or gives it that of another header row.
  columns.date = date.value_or(
      table.find(kMoments).value_or(time.value_or(table.find_starting("date").value_or(0))));
  if (std::ranges::count(columns.prices, columns.date) > 0)
    table.fail("the header has no date or time column");
  return columns;
}

class Reader {
 public:
  Reader(const std::filesystem::path& file, const MarketOptions& options)
      : table_(file,
               {.required = {kPrices.begin(), kPrices.end()},
                .is_first_row = is_bare_row,
                .description = "a header with a date and the columns open, high, low and close"},
               options.decimal_mark),
        columns_(table_.has_header() ? columns_by_name(table_) : columns_by_place(table_)),
        own_name_(file.stem().string()) {
    while (table_.next(/*names_first=*/columns_.symbol == size_t{0})) read_row();
    set_times(options.date_order);
    // MetaTrader's real volume is 0 for currencies.
    if (std::ranges::all_of(result.bars, [](const Bar& bar) { return bar.volume == 0; })) {
      for (size_t i = 0; i < rows_.size(); ++i) result.bars[i].volume = rows_[i].tick_volume;
    }
    auto& bars = result.bars;
    if (!bars.empty() && bars.front().time > bars.back().time) std::ranges::reverse(bars);
    std::ranges::stable_sort(bars, {}, &Bar::time);
    check_times_differ();
  }

  BarTable result;

 private:
  struct Row {
    WrittenTime time;
    int64_t line;
    double tick_volume;
  };

  [[nodiscard]] bool any_price(bool (*test)(std::string_view)) const {
    return std::ranges::any_of(columns_.prices,
                               [&](size_t column) { return test(table_.text(column)); });
  }

  /// Further header rows, units, and notes or totals below the bars.
  void read_row_without_time() {
    if (normalized(table_.text(0)) == "ticker" && !columns_.symbol) {
      own_name_ = table_.text(columns_.prices[3]);
      return;
    }
    for (size_t i = 0; i < kPrices.size(); ++i) {
      const std::string name = normalized(table_.text(columns_.prices.at(i)));
      const auto has_name = [&](const ColumnNames& names) { return names[0] == name; };
      if (!rows_.empty() && std::ranges::any_of(kPrices, has_name) && !has_name(kPrices.at(i)))
        table_.fail(
            "this header has another order than the first; save each table in a file of its own");
    }
    const bool begun = has_digit(table_.text(columns_.date).substr(0, 1));
    if (!table_.is_total() && (any_price(has_digit) || begun))
      table_.reject(columns_.date, "a date or a time");
  }

  void read_row() {
    std::optional<WrittenTime> time = written_time(table_.text(columns_.date));
    if (!time) {
      read_row_without_time();
      return;
    }
    const size_t last = std::max(std::ranges::max(columns_.prices), columns_.volume.value_or(0));
    if (table_.fields() <= last || (table_.fields() < table_.width() && table_.is_unfinished())) {
      table_.fail(c10::str("the row is cut short: it has ", table_.fields(), " of ", table_.width(),
                           " fields"));
    }
    if (any_price(is_null)) {
      ++result.skipped;
      return;
    }
    const bool ends_empty = table_.text(table_.width() - 1).empty();
    if (!std::exchange(ended_empty_, ends_empty) && ends_empty && table_.is_unfinished())
      table_.fail("the row is cut short: its last field and its line ending are missing");
    if (columns_.clock && time->nanoseconds % kDay == 0 && !table_.text(*columns_.clock).empty())
      add_clock(*time);
    const auto price = [&](size_t i) { return table_.number(columns_.prices.at(i)); };
    const Bar bar{0, price(0), price(1), price(2), price(3), volume(columns_.volume), instrument()};
    if (!table_.has_header() &&
        (bar.high < std::max(bar.open, bar.close) || bar.low > std::min(bar.open, bar.close))) {
      table_.fail("the prices are not open, high, low and close; add a header that names them");
    }
    result.bars.push_back(bar);
    rows_.push_back({*time, table_.line(), volume(columns_.tick_volume)});
  }

  void add_clock(WrittenTime& time) {
    const std::string_view text = table_.text(*columns_.clock);
    if (const auto clock = written_clock(text)) {
      time.nanoseconds += *clock;
    } else if (const auto whole = written_time(text)) {
      time = *whole;
    } else {
      table_.reject(*columns_.clock, "a time of day");
    }
  }

  double volume(std::optional<size_t> column) {
    if (!column || is_null(table_.text(*column))) return 0;
    const double count = table_.count(*column);
    if (count < 0) table_.reject(*column, "a volume of 0 or more");
    return count;
  }

  uint32_t instrument() {
    const std::string_view named =
        columns_.symbol && columns_.symbol != columns_.date ? table_.text(*columns_.symbol) : "";
    const auto [entry, added] =
        places_.try_emplace(std::string(named.empty() ? own_name_ : named), places_.size());
    if (added) result.symbols.push_back(entry->first);
    return entry->second;
  }

  /// From the earliest date to the latest, or more than any if one does not exist in that order.
  [[nodiscard]] int64_t days_spanned(DateOrder order) const {
    int64_t earliest = INT64_MAX;
    int64_t latest = INT64_MIN;
    for (const Row& row : rows_) {
      const auto time = row.time.resolve(order);
      if (!time) return INT64_MAX;
      earliest = std::min(earliest, *time / kDay);
      latest = std::max(latest, *time / kDay);
    }
    return latest - earliest;
  }

  [[nodiscard]] bool year_first_spans_least() const {
    const int64_t days = days_spanned(DateOrder::YearFirst);
    return days < days_spanned(DateOrder::DayFirst) && days < days_spanned(DateOrder::MonthFirst);
  }

  /// The one order in which all dates exist. Dots mean that the day comes first.
  [[nodiscard]] DateOrder settle_order() const {
    const auto open =
        std::ranges::find_if(rows_, [](const Row& row) { return row.time.separator != 0; });
    if (open == rows_.end()) return DateOrder::YearFirst;
    const auto all = [&](const auto& test) { return std::ranges::all_of(rows_, test); };
    std::vector<DateOrder> possible{DateOrder::DayFirst, DateOrder::MonthFirst};
    const char separator = open->time.separator;
    // With slashes the year is rarely first, so that counts only where it puts the dates closer.
    if (separator == '-' || (separator == '/' && year_first_spans_least()))
      possible.push_back(DateOrder::YearFirst);
    std::erase_if(possible, [&](DateOrder order) {
      return !all([&](const Row& row) { return row.time.resolve(order).has_value(); });
    });
    if (possible.empty())
      return open->time.date[1] > 12 ? DateOrder::MonthFirst : DateOrder::DayFirst;
    const auto alike = [&](const Row& row) {
      return std::ranges::all_of(possible, [&](DateOrder order) {
        return row.time.resolve(order) == row.time.resolve(possible[0]);
      });
    };
    if (separator != '.' && !all(alike)) {
      table_.file().fail(
          open->line,
          "the dates are ambiguous: nothing shows whether the day, the month or the "
          "year comes first; set the date order option (--date-order) to dmy, mdy or ymd");
    }
    return possible[0];
  }

  void set_times(DateOrder order) {
    if (order == DateOrder::Auto) order = settle_order();
    for (size_t i = 0; i < rows_.size(); ++i) {
      const auto time = rows_[i].time.resolve(order);
      if (!time)
        table_.file().fail(rows_[i].line,
                           "there is no such date, or its day and month are in another order");
      result.bars[i].time = *time;
    }
  }

  /// A few repeats are real, as in the hour that a change of clocks doubles. Many mean that a
  /// column with the symbol or the time of day was not understood.
  void check_times_differ() const {
    std::vector<const Bar*> previous(result.symbols.size());
    size_t repeats = 0;
    for (const Bar& bar : result.bars) {
      const Bar* before = std::exchange(previous[bar.instrument], &bar);
      if (before != nullptr && before->time == bar.time && before->close != bar.close) ++repeats;
    }
    if (repeats >= 3 && 3 * repeats >= result.bars.size()) {
      table_.file().fail(0, c10::str(repeats, " of ", result.bars.size(),
                                     " bars repeat a time with another price; name the column of "
                                     "symbols \"symbol\", and that of the time of day \"time\""));
    }
  }

  Table table_;
  Columns columns_;
  std::string own_name_;
  std::vector<Row> rows_;
  std::map<std::string, uint32_t> places_;
  bool ended_empty_ = true;  // the last bar's row
};

}  // namespace

BarTable read_bar_table(const std::filesystem::path& file, const MarketOptions& options) {
  return std::move(Reader(file, options).result);
}

}  // namespace hearth::data::detail
