#include "data/times.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string>
#include <utility>

#include "data/numbers.hpp"

namespace hearth::data::detail {
namespace {

constexpr int64_t kMinute = 60 * kSecond;
constexpr std::array<std::string_view, 12> kMonths{"january",   "february", "march",    "april",
                                                   "may",       "june",     "july",     "august",
                                                   "september", "october",  "november", "december"};
constexpr std::array<std::string_view, 7> kWeekdays{"monday", "tuesday",  "wednesday", "thursday",
                                                    "friday", "saturday", "sunday"};

/// From 1, for a name or at least its first three letters. Otherwise 0.
template <size_t N>
int place_of(const std::string& word, const std::array<std::string_view, N>& names) {
  const auto found =
      std::ranges::find_if(names, [&](std::string_view name) { return name.starts_with(word); });
  return word.size() >= 3 && found != names.end() ? static_cast<int>(found - names.begin()) + 1 : 0;
}

/// Of at most nine digits.
int value_of(std::string_view digits) { return plain_number<int>(digits).value_or(0); }

int64_t billionths(std::string_view decimals) {
  std::string digits(decimals);
  digits.resize(9, '0');
  return value_of(digits);
}

class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] size_t left() const { return rest_.size(); }

  /// The next character if it is one of these, and otherwise 0.
  char take(std::string_view any_of) {
    if (done() || any_of.find(rest_[0]) == std::string_view::npos) return 0;
    return std::exchange(rest_, rest_.substr(1))[0];
  }

  void skip(std::string_view any_of) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(any_of), rest_.size()));
  }

  std::string_view digits() {
    const std::string_view before = rest_;
    skip("0123456789");
    return before.substr(0, before.size() - rest_.size());
  }

  /// In lower case.
  std::string word() {
    std::string letters;
    for (; !done() && (rest_[0] | 0x20) >= 'a' && (rest_[0] | 0x20) <= 'z';
         rest_.remove_prefix(1)) {
      letters += static_cast<char>(rest_[0] | 0x20);
    }
    return letters;
  }

 private:
  std::string_view rest_;
};

constexpr std::string_view kSpaces = " \xc2\xa0\xe2\x80\xaf";  // with the bytes of no-break spaces

/// Hours, minutes and seconds, as "9:30", "09:30:15", "0930" or "093015".
std::optional<std::array<int, 3>> read_clock_numbers(Cursor& in) {
  std::string packed(in.digits());
  if (packed.empty() || packed.size() > 6) return std::nullopt;
  if (packed.size() % 2 != 0) packed.insert(0, 1, '0');
  while (packed.size() < 6 && in.take(":") != 0) {
    const std::string_view more = in.digits();
    if (more.size() != 2) return std::nullopt;
    packed += more;
  }
  packed.resize(6, '0');
  const std::array parts{value_of(packed.substr(0, 2)), value_of(packed.substr(2, 2)),
                         value_of(packed.substr(4))};
  return parts[0] <= 24 && parts[1] < 60 && parts[2] <= 60 ? std::optional(parts) : std::nullopt;
}

/// The rest of the text, as a time of day and an offset.
std::optional<int64_t> read_clock(Cursor& in) {
  const size_t before = in.left();
  auto parts = read_clock_numbers(in);
  if (!parts) return std::nullopt;
  // Only seconds have decimals. "14.30" and a day's fraction are other notations.
  const bool has_seconds = before - in.left() > 5;
  auto& [hours, minutes, seconds] = *parts;
  int64_t time = has_seconds && in.take(".,") != 0 ? billionths(in.digits()) : 0;
  in.skip(kSpaces);
  std::string word = in.word();
  if (word == "am" || word == "pm") {
    if (hours > 12) return std::nullopt;
    hours = hours % 12 + (word == "pm" ? 12 : 0);
    in.skip(kSpaces);
    word = in.word();
  }
  if (!word.empty() && word != "z" && word != "utc" && word != "gmt") return std::nullopt;
  time += (hours * 60 + minutes) * kMinute + seconds * kSecond;
  if (time > kDay) return std::nullopt;
  if (const char sign = in.take("+-")) {
    const auto offset = read_clock_numbers(in);
    if (!offset) return std::nullopt;
    time += (sign == '+' ? -1 : 1) * ((*offset)[0] * 60 + (*offset)[1]) * kMinute;
  }
  return in.done() ? std::optional(time) : std::nullopt;
}

int full_year(int year) { return year >= 100 ? year : year + (year >= 50 ? 1900 : 2000); }

/// Three numbers, or two and a month's name.
std::optional<WrittenTime> read_date(Cursor& in) {
  if (Cursor ahead = in; place_of(ahead.word(), kWeekdays) > 0) in = ahead;
  WrittenTime time;
  int named = -1;
  bool long_first = false;
  for (int i = 0; i < 3; ++i) {
    if (const char separator = in.take("/.-")) time.separator = separator;
    in.skip(" ,.");
    const std::string_view digits = in.digits();
    if (digits.size() > 4 || digits.size() == 3) return std::nullopt;
    long_first = long_first || (i == 0 && digits.size() == 4);
    time.date.at(i) = digits.empty() ? place_of(in.word(), kMonths) : value_of(digits);
    if (digits.empty() && (std::exchange(named, i) >= 0 || i == 2 || time.date.at(i) == 0))
      return std::nullopt;
  }
  auto& [a, b, c] = time.date;
  if (named >= 0 && !long_first)
    time.date = named == 0 ? std::array{full_year(c), a, b} : std::array{full_year(c), b, a};
  if (named >= 0 || long_first) {
    time.separator = 0;
  } else if (time.separator == 0) {
    return std::nullopt;
  }
  return time;
}

/// YYYYMMDD, perhaps with HHMM or HHMMSS attached.
std::optional<WrittenTime> packed_date(std::string_view digits) {
  if (digits.size() != 8 && digits.size() != 12 && digits.size() != 14) return std::nullopt;
  WrittenTime time{{value_of(digits.substr(0, 4)), value_of(digits.substr(4, 2)),
                    value_of(digits.substr(6, 2))}};
  const auto clock = digits.size() > 8 ? written_clock(digits.substr(8)) : 0;
  if (!clock || time.date[0] < 1800 || !time.resolve(DateOrder::Auto)) return std::nullopt;
  time.nanoseconds = *clock;
  return time;
}

/// A count since 1970 is taken to be after 1973, which keeps the units apart.
std::optional<WrittenTime> counted_time(std::string_view whole, std::string_view decimals) {
  const int64_t count = plain_number<int64_t>(whole).value_or(0);
  WrittenTime time;
  // Spreadsheets count days, and give 1970 the number 25,569.
  if (whole.size() == 5 && count >= 10'000 && count < 80'000) {
    time.nanoseconds =
        (count - 25'569) * kDay + (billionths(decimals) * 86'400 + kSecond / 2) / kSecond * kSecond;
    return time;
  }
  for (int64_t unit = kSecond; unit > 0; unit /= 1000) {
    if (count < 100'000'000 * (kSecond / unit) || count >= 9'000'000'000 * (kSecond / unit))
      continue;
    time.nanoseconds = count * unit + billionths(decimals) / (kSecond / unit);
    return time;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> WrittenTime::resolve(DateOrder order) const {
  auto [year, month, day] = date;
  if (separator != 0) {
    if (order != DateOrder::YearFirst) std::swap(year, day);
    if (order == DateOrder::MonthFirst) std::swap(month, day);
    year = full_year(year);
  }
  if (year < 1700 || year > 2250 || month > 12 || day > 31) return std::nullopt;  // int64's range
  namespace chrono = std::chrono;
  const chrono::year_month_day calendar{chrono::year(year), chrono::month(month), chrono::day(day)};
  if (!calendar.ok()) return std::nullopt;
  return chrono::sys_days(calendar).time_since_epoch().count() * kDay + nanoseconds;
}

std::optional<WrittenTime> written_time(std::string_view text) {
  Cursor in(text);
  Cursor number = in;
  const std::string_view whole = number.digits();
  std::optional<WrittenTime> time = packed_date(whole);
  if (time) {
    in = number;
  } else if (whole.size() > 4) {
    const std::string_view decimals = number.take(".,") != 0 ? number.digits() : "";
    return number.done() ? counted_time(whole, decimals) : std::nullopt;
  } else {
    time = read_date(in);
  }
  if (!time || in.done()) return time;
  in.skip(" T,_");
  const auto clock = whole.size() > 8 ? std::nullopt : read_clock(in);
  if (!clock) return std::nullopt;
  time->nanoseconds = *clock;
  return time;
}

std::optional<int64_t> written_clock(std::string_view text) {
  Cursor in(text);
  return read_clock(in);
}

}  // namespace hearth::data::detail
