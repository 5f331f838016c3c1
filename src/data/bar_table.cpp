#include "data/bar_table.hpp"

#include <c10/util/hash.h>

#include <algorithm>
#include <utility>

#include "data/numbers.hpp"

namespace hearth::data::detail {
namespace {

using c10::str;

bool is_same_time(std::string_view a, std::string_view b) {
  const auto first = written_time(a);
  const auto second = written_time(b);
  return first && second && first->utc() == second->utc();
}

const std::array<Role, 4> kPrices{{
    {"open", {{"open", "openprice", "priceopen"}, {"o"}, {"1open"}}, true},
    {"high", {{"high", "highprice", "pricehigh"}, {"h"}, {"2high"}}, true},
    {"low", {{"low", "lowprice", "pricelow"}, {"l"}, {"3low"}}, true},
    {"close",
     {{"close", "closelast", "closeprice", "priceclose"},
      {"c", "4close"},
      {"last", "lastprice"},
      {"adjclose"},
      {"price"}},
     true},
}};
const Role kDate{"date", {{"date", "dtyyyymmdd"}, {"tradedate"}, {"day"}}, false, is_same_time};
/// The whole time, where there is no date.
const Role kMoment{"time",
                   {{"datetime", "timestamp", "timestamputc", "datetimeutc"},
                    {"tsevent"},
                    {"opentime"},
                    {"gmttime"},
                    {"localtime"},
                    {"dateutc", "timeutc"},
                    {"unix", "epoch"},
                    {"ts", "t"},
                    {"time"},
                    {"date*"}},
                   false,
                   is_same_time};
/// The time of day beside a date.
const Role kClock = [] {
  Role role = kMoment;
  role.names.pop_back();
  role.names.insert(role.names.begin(), {"time"});
  return role;
}();
const Role kVolume{"volume",
                   {{"volume"},
                    {"vol"},
                    {"v", "5volume"},
                    {"realvolume", "totalvolume"},
                    {"sharestraded"},
                    {"volume*"}}};
const Role kTickVolume{"volume", {{"tickvol", "tickvolume"}}};
const Role kSymbol{"symbol", {{"symbol", "ticker"}, {"name"}, {"instrumentid"}}};

bool is_null(std::string_view field) {
  if (has_digit(field.substr(0, 1))) return false;
  return field.find_first_not_of("-.") == std::string_view::npos || is_missing(field) ||
         is_spreadsheet_error(field);
}

bool is_total(const Records& row) {
  const std::string word = normalized(*std::ranges::find(row.fields(), false, &std::string::empty));
  return word.starts_with("total") || word == "grandtotal" || word == "sum" || word == "average";
}

TableShape shape_for(const ColumnChoices& choices) {
  // As MetaTrader 4 and Binance write them: a date, perhaps a time, and four prices.
  const size_t date = chosen_position(choices, "date").value_or(0);
  const size_t time = chosen_position(choices, "time").value_or(date);
  const size_t price = chosen_position(choices, "close").value_or(4);
  const auto is_bare_row = [=](const Records& row) {
    return (written_time(row.field(date)) || written_time(row.field(time))) &&
           is_number(row.field(price));
  };
  return {BarTable::roles(),
          {is_bare_row},
          "a header with a date and the columns open, high, low and close"};
}

}  // namespace

const std::vector<Role>& BarTable::roles() {
  static const std::vector<Role> all{kDate,      kMoment,    kPrices[0], kPrices[1],
                                     kPrices[2], kPrices[3], kVolume,    kSymbol};
  return all;
}

BarTable::BarTable(const std::filesystem::path& file, const MarketOptions& options)
    : file_(file, options.encoding),
      table_(file_, shape_for(options.columns), options.columns, options.decimal_mark),
      order_(options.date_order) {
  if (table_.has_header()) {
    claim_by_name();
  } else {
    claim_by_place();
  }
  if (options.symbol.empty() && options.symbol_pattern.empty()) claim_symbol();
}

void BarTable::claim_by_place() {
  const bool chosen =
      std::ranges::all_of(kPrices, [&](auto& role) { return table_.is_chosen(role); });
  // Below a header in other words, the order would be a guess.
  if (table_.above() && !chosen) {
    std::vector<std::string> wanted;
    if (const Header above(table_.above()->fields()); above.names().size() >= table_.width()) {
      table_.adopt_header();
      for (const Role& role : kPrices) {
        if (!table_.claim(role)) wanted.push_back(role.name + "=NAME");
      }
    }
    table_.ask_for_columns("there is no header with open, high, low and close",
                           wanted.empty() ? "open=2,high=3,low=4,close=5" : c10::Join(",", wanted));
  }
  const auto& above = table_.above();
  if (above && above->fields().size() >= table_.width()) table_.adopt_header();
  const size_t open = table_.text(1).find(':') != std::string_view::npos ? 2 : 1;
  for (size_t i = 0; i < kPrices.size(); ++i)
    prices_.at(i) = table_.require(kPrices.at(i), open + i);
  const auto date = table_.claim(kDate, 0);
  clock_ = table_.claim(kClock, open == 2 ? std::optional<size_t>(1) : std::nullopt);
  date_ = date ? *date : clock_ ? *std::exchange(clock_, {}) : table_.require(kDate);
  volume_ = table_.claim(kVolume, chosen ? std::nullopt : std::optional(open + 4));
}

void BarTable::claim_by_name() {
  std::ranges::transform(kPrices, prices_.begin(),
                         [&](auto& role) { return table_.require(role); });
  if (const auto date = table_.claim(kDate)) {
    date_ = *date;
    clock_ = table_.claim(kClock);
  } else {
    const auto moment = table_.claim(kMoment);
    date_ = moment ? *moment : claim_unnamed_date();
  }
  claim_volume();
}

/// Where no name tells, the values do. Many numbers could be times, so a number counts only in the
/// first column or under a name that hints at it, and only if no column spells out a date.
size_t BarTable::claim_unnamed_date() {
  constexpr int64_t kRowsTried = 100;
  const auto hinted = table_.header().usual({"", {{"*time*", "*date*", "*start*"}}});
  std::vector<size_t> found;
  const auto has_no_date = [&](const Records& row) {
    std::vector<size_t> numbers;
    for (size_t i = 0; i < table_.width(); ++i) {
      if (!table_.is_free(i) || !written_time(row.field(i))) continue;
      if (!plain_number<double>(row.field(i))) {
        found.push_back(i);
      } else if (i == 0 ? !table_.counts_rows(0) : std::ranges::count(hinted, i) > 0) {
        numbers.push_back(i);
      }
    }
    if (found.empty()) found = numbers;
    return found.empty();
  };
  table_.all_rows(has_no_date, kRowsTried);
  if (found.size() > 1 && found[0] != 0) {
    table_.ask_for_columns(
        str(table_.name_of(found[0]), " and ", table_.name_of(found[1]), " could both be the date"),
        "date=NAME");
  }
  // pandas leaves the first column without a name, or gives it that of another header row.
  if (found.empty() &&
      (!table_.is_free(0) || (table_.header().names()[0].empty() && table_.counts_rows(0))))
    table_.ask_for_columns("the header has no date or time column", "date=NAME");
  return table_.require(kDate, found.empty() ? 0 : found[0]);
}

/// MetaTrader's real volume is 0 for currencies, and its count of ticks stands in.
void BarTable::claim_volume() {
  volume_ = table_.claim(kVolume);
  if (table_.is_chosen(kVolume) || table_.header().usual(kTickVolume).empty()) return;
  const auto has_none = [&](const Records& row) {
    return row.field(*volume_).find_first_of("123456789") == std::string_view::npos;
  };
  if (volume_ && !table_.all_rows(has_none)) return;
  if (volume_) table_.release(*volume_);
  volume_ = table_.claim(kTickVolume);
}

void BarTable::claim_symbol() {
  symbol_ = table_.claim(kSymbol);
  // One number all the way down a "name" column is some other code, such as the currency's.
  if (symbol_ && !table_.is_chosen(kSymbol) &&
      normalized(table_.header().names()[*symbol_]) == "name") {
    std::optional<int64_t> first;
    const bool is_code = table_.all_rows([&](const Records& row) {
      const auto number = plain_number<int64_t>(row.field(*symbol_));
      if (!first) first = number;
      return number && number == first;
    });
    if (is_code) table_.release(*std::exchange(symbol_, {}));
  }
  table_.expect_names_first(symbol_ == size_t{0});
}

/// The one order in which all dates exist. Dots mean that the day comes first.
DateOrder BarTable::settle_order() const {
  struct Reading {
    DateOrder order;
    int64_t earliest = INT64_MAX;
    int64_t latest = INT64_MIN;
    size_t digest = 0;  // of all the dates
    [[nodiscard]] int64_t span() const { return latest - earliest; }
  };
  const char separator = open_separator(table_.text(date_));
  std::vector<Reading> possible{{DateOrder::DayFirst}, {DateOrder::MonthFirst}};
  if (separator != '.') possible.push_back({DateOrder::YearFirst});
  table_.all_rows([&](const Records& row) {
    std::vector<Reading> left;
    for (Reading reading : possible) {
      const auto time = written_time(row.field(date_), reading.order);
      if (!time) continue;
      left.push_back({reading.order, std::min(reading.earliest, time->date()),
                      std::max(reading.latest, time->date()),
                      c10::hash_combine(reading.digest, time->date())});
    }
    if (!left.empty()) possible = left;  // Otherwise reading the row will tell what is wrong.
    return possible.size() > 1;
  });
  // With slashes the year is rarely first, so that counts only where it puts the dates closer.
  if (separator == '/' && possible.back().order == DateOrder::YearFirst &&
      std::ranges::min(possible, {}, &Reading::span).order != DateOrder::YearFirst) {
    possible.pop_back();
  }
  if (separator != '.' &&
      std::ranges::count(possible, possible[0].digest, &Reading::digest) < std::ssize(possible)) {
    table_.fail(
        "the dates are ambiguous: nothing shows whether the day, the month or the year comes "
        "first; set the date order option (--date-order) to dmy, mdy or ymd");
  }
  return possible[0].order;
}

bool BarTable::any_price(bool (*test)(std::string_view)) const {
  return std::ranges::any_of(prices_, [&](size_t column) { return test(table_.text(column)); });
}

/// Further header rows, units, and notes or totals below the bars.
void BarTable::read_row_without_time() {
  const std::string_view date = table_.text(date_);
  if (is_spreadsheet_error(date)) {
    ++skipped_;
    return;
  }
  if (normalized(table_.text(0)) == "ticker" && !symbol_) {
    ticker_ = table_.text(prices_[3]);
    return;
  }
  for (size_t i = 0; i < kPrices.size(); ++i) {
    const std::string name = normalized(table_.text(prices_.at(i)));
    if (bars_ > 0 && name != kPrices.at(i).name &&
        std::ranges::count(kPrices, name, &Role::name) > 0)
      table_.fail(
          "this header has another order than the first; save each table in a file of its own");
  }
  if (written_time(date))
    table_.fail("there is no such date, or its day and month are in another order");
  if (!is_total(table_.row()) && (any_price(has_digit) || has_digit(date.substr(0, 1)))) {
    table_.reject(date_,
                  "a date or a time in the years 1700 to 2250, with any zone as an offset or as a "
                  "name like America/New_York; --columns date=NAME takes another column");
  }
  table_.ignore_row();
}

void BarTable::check_row_is_whole() const {
  const size_t fields = table_.row().fields().size();
  const size_t last = std::max(std::ranges::max(prices_), volume_.value_or(0));
  if (fields <= last || (fields < table_.width() && table_.row().is_unfinished()))
    table_.fail(str("the row is cut short: it has ", fields, " of ", table_.width(), " fields"));
}

Moment BarTable::with_clock(Moment date) {
  if (!clock_ || !date.is_midnight() || table_.text(*clock_).empty()) return date;
  used_clock_ = true;
  if (const auto time = written_clock(table_.text(*clock_), date)) return *time;
  auto whole = written_time(table_.text(*clock_), order_);
  if (!whole) table_.reject(*clock_, "a time of day");
  // Spreadsheets and databases put a bare time of day on their own first day, as in 1899.
  if (whole->date() <= 0) whole->local += date.local - whole->date() * kDay;
  return *whole;
}

void BarTable::account(ReadReport& report) {
  if (clock_ && !used_clock_) table_.release(*clock_);
  table_.account(report);
  if (!volume_ || !table_.has_header() || table_.is_chosen(kVolume)) return;
  const std::string& name = table_.header().names()[*volume_];
  const std::string key = normalized(name);
  if (name.find('%') != std::string::npos ||
      (key.starts_with("vol") && key != "vol" && key != "volume")) {
    report.warnings.push_back(str(file_.place(), ": ", table_.name_of(*volume_),
                                  " is taken as the volume, in the units that it has"));
  }
}

std::optional<TableBar> BarTable::next() {
  while (table_.next()) {
    const std::string_view written = table_.text(date_);
    if (order_ == DateOrder::Auto && open_separator(written) != 0 && written_time(written))
      order_ = settle_order();
    const auto date = written_time(written, order_);
    if (!date) {
      read_row_without_time();
      continue;
    }
    check_row_is_whole();
    if (any_price(is_null)) {
      ++skipped_;
      continue;
    }
    const bool ends_empty = table_.text(table_.width() - 1).empty();
    if (!std::exchange(ended_empty_, ends_empty) && ends_empty && table_.row().is_unfinished())
      table_.fail("the row is cut short: its last field and its line ending are missing");

    TableBar bar{.time = with_clock(*date), .symbol = symbol_ ? table_.text(*symbol_) : ticker_};
    if (is_spreadsheet_error(bar.symbol)) table_.reject(symbol_.value_or(0), "a symbol");
    std::ranges::transform(prices_, bar.prices.begin(), [&](size_t i) { return table_.number(i); });
    const auto [open, high, low, close] = bar.prices;
    if (!table_.has_header() && (high < std::max(open, close) || low > std::min(open, close))) {
      table_.fail(
          "the prices are not open, high, low and close; add a header that names them, or give "
          "their positions, as in --columns open=2,close=3,high=4,low=5");
    }
    if (volume_ && !is_null(table_.text(*volume_))) {
      bar.volume = table_.count(*volume_);
      if (bar.volume < 0) table_.reject(*volume_, "a volume of 0 or more");
    }
    ++bars_;
    return bar;
  }
  return std::nullopt;
}

}  // namespace hearth::data::detail
