#include "data/times.hpp"

#include <unicode/timezone.h>

#include <array>
#include <chrono>
#include <ctime>
#include <string>

#include "data/numbers.hpp"
#include "data/text_file.hpp"

namespace hearth::data::detail {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr std::string_view kSpaces = " \xc2\xa0\xe2\x80\xaf";  // with the bytes of no-break spaces
constexpr int kTmBaseYear = 1900;

/// Takes the leading characters that are among `set`.
std::string_view take(std::string_view& text, std::string_view set) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(set));
  text.remove_prefix(taken.size());
  return taken;
}

/// Empty unless the format takes all of the text.
std::optional<std::tm> parse(const std::string& text, const std::string& format) {
  std::tm fields{};
  const char* end = strptime(text.c_str(), format.c_str(), &fields);
  return end != nullptr && *end == '\0' ? std::optional(fields) : std::nullopt;
}

/// Takes decimals, and gives them in billionths.
int64_t take_decimals(std::string_view& text) {
  if (text.empty() || (text[0] != '.' && text[0] != ',')) return 0;
  text.remove_prefix(1);
  std::string digits(take(text, kDigits));
  digits.resize(9, '0');
  return plain_number<int64_t>(digits).value_or(0);
}

std::optional<Moment> midnight_of(const std::string& date, const std::string& format) {
  const auto fields = parse(date, format);
  if (!fields) return std::nullopt;
  int year = fields->tm_year + kTmBaseYear;
  if (year < 100) year += year >= 50 ? 1900 : 2000;
  namespace chrono = std::chrono;
  const auto day = chrono::year(year) / (fields->tm_mon + 1) / fields->tm_mday;
  if (!day.ok() || year < 1700 || year > 2250) return std::nullopt;  // the range of int64
  return Moment{chrono::sys_days(day).time_since_epoch().count() * kDay};
}

/// Short names such as CST, IST and BST each mean several zones, so they are refused.
std::optional<Moment> in_zone(Moment moment, std::string_view name) {
  constexpr size_t kLongestAbbreviation = 4;
  if (const std::string word = normalized(name); word == "z" || word == "utc" || word == "gmt")
    return Moment{moment.local};
  // An offset settles it, whatever follows: "+0200 (CEST)" or "-04:00[America/New_York]".
  if (const auto first = name.substr(0, name.find_first_of(" [")); has_digit(first)) name = first;
  if (name.starts_with("UTC") || name.starts_with("GMT")) name.remove_prefix(3);
  const bool is_offset = name.starts_with('+') || name.starts_with('-');
  if (!is_offset && name.size() <= kLongestAbbreviation) return std::nullopt;

  thread_local std::string last_name;  // Making a zone is slow, and the next row has the same one.
  thread_local std::unique_ptr<icu::TimeZone> zone;
  if (name != last_name) {
    last_name = name;
    zone.reset(icu::TimeZone::createTimeZone(
        icu::UnicodeString::fromUTF8(is_offset ? "GMT" + last_name : last_name)));
    if (*zone == icu::TimeZone::getUnknown()) zone.reset();
  }
  if (!zone) return std::nullopt;
  int32_t standard_ms = 0;
  int32_t summer_ms = 0;
  UErrorCode status = U_ZERO_ERROR;
  zone->getOffset(static_cast<double>(moment.local) / 1e6, /*local=*/true, standard_ms, summer_ms,
                  status);
  return Moment{moment.local, (standard_ms + summer_ms) / 1000};
}

/// A date's three parts, which are numbers or a month's name.
struct DateParts {
  /// Takes them from the text, after the name of a weekday if there is one.
  explicit DateParts(std::string_view& text) {
    constexpr size_t kAbbreviation = 3;
    if (std::string_view rest = text;
        parse(std::string(take(rest, kLetters).substr(0, kAbbreviation)), "%a")) {
      text = rest;
    }
    for (size_t i = 0; i < 3; ++i) {
      const std::string_view between = take(text, "/.-, ");
      if (between.find_first_of("/.-") == 0) separator = between[0];
      std::string_view part = take(text, kDigits);
      if (i == 0) year_first = part.size() == 4;
      if (part.empty()) {
        part = take(text, kLetters);
        if (normalized(part) == "sept") part.remove_suffix(1);
        named_month = i;
      }
      (joined += part) += '/';
    }
  }

  [[nodiscard]] bool needs_order() const { return !year_first && !named_month; }

  [[nodiscard]] std::optional<Moment> midnight(DateOrder order) const {
    if (year_first) return midnight_of(joined, named_month ? "%Y/%b/%d/" : "%Y/%m/%d/");
    if (named_month)
      return midnight_of(joined, named_month == size_t{0} ? "%b/%d/%Y/" : "%d/%b/%Y/");
    for (const auto& [own, format] : {std::pair{DateOrder::DayFirst, "%d/%m/%Y/"},
                                      {DateOrder::MonthFirst, "%m/%d/%Y/"},
                                      {DateOrder::YearFirst, "%Y/%m/%d/"}}) {
      if (separator == 0 || (order != own && order != DateOrder::Auto)) continue;
      if (const auto day = midnight_of(joined, format)) return day;
    }
    return std::nullopt;
  }

  std::string joined;
  char separator = 0;
  bool year_first = false;
  std::optional<size_t> named_month;
};

/// A count since 1970 is taken to be after 1973, which keeps the units apart.
std::optional<Moment> counted_time(std::string_view whole, int64_t billionths) {
  const int64_t count = plain_number<int64_t>(whole).value_or(0);
  // Spreadsheets count days, and give 1970 the number 25,569.
  if (whole.size() == 5 && count >= 10'000 && count < 80'000)
    return Moment{(count - 25'569) * kDay +
                  (billionths * 86'400 + kSecond / 2) / kSecond * kSecond};
  for (int64_t unit = kSecond; unit > 0; unit /= 1000) {
    if (count >= 100'000'000 * (kSecond / unit) && count < 9'000'000'000 * (kSecond / unit))
      return Moment{count * unit + billionths / (kSecond / unit)};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Moment> written_clock(std::string_view text, Moment midnight) {
  constexpr size_t kClockDigits = 6;
  const std::string written(take(text, "0123456789:"));
  std::string clock = written;
  const bool packed = clock.find(':') == std::string::npos;
  if (packed && clock.size() % 2 != 0) clock.insert(0, 1, '0');
  if (packed && !clock.empty() && clock.size() < kClockDigits) clock.resize(kClockDigits, '0');
  const bool ends_day = clock.starts_with("24");
  if (ends_day) clock.replace(0, 2, "00");
  const bool has_seconds = packed || std::ranges::count(clock, ':') > 1;
  const auto fields = parse(clock, packed ? "%H%M%S" : has_seconds ? "%H:%M:%S" : "%H:%M");
  if (!fields) return std::nullopt;
  // Only seconds have decimals. "14.30" and a day's fraction are other notations.
  const int64_t decimals = has_seconds && written.size() >= kClockDigits ? take_decimals(text) : 0;
  int hours = fields->tm_hour + (ends_day ? 24 : 0);
  take(text, kSpaces);
  std::string_view rest = text;
  if (const std::string word = normalized(take(rest, kLetters)); word == "am" || word == "pm") {
    if (hours > 12) return std::nullopt;
    hours = hours % 12 + (word == "pm" ? 12 : 0);
    text = rest;
    take(text, kSpaces);
  }
  const int64_t time = ((hours * 60 + fields->tm_min) * 60 + fields->tm_sec) * kSecond + decimals;
  if (time > kDay) return std::nullopt;
  midnight.local += time;
  return text.empty() ? midnight : in_zone(midnight, text);
}

std::optional<Moment> written_time(std::string_view text, DateOrder order) {
  constexpr size_t kDateDigits = 8;
  std::string_view rest = text;
  const std::string_view digits = take(rest, kDigits);
  std::optional<Moment> day;
  if (digits.size() > 4) {
    // YYYYMMDD, perhaps with HHMM or HHMMSS attached.
    if ((digits.size() == kDateDigits || digits.size() == 12 || digits.size() == 14) &&
        digits >= "18")
      day = midnight_of(std::string(digits.substr(0, kDateDigits)), "%Y%m%d");
    if (day && digits.size() > kDateDigits) {
      if (const auto time = written_clock(text.substr(kDateDigits), *day)) return time;
      day.reset();
    }
    if (!day) {
      const int64_t billionths = take_decimals(rest);
      return rest.empty() ? counted_time(digits, billionths) : std::nullopt;
    }
  } else {
    rest = text;
    day = DateParts(rest).midnight(order);
  }
  if (!day || rest.empty()) return day;
  take(rest, " ,_");
  if (rest.starts_with('T') && has_digit(rest.substr(1, 1))) rest.remove_prefix(1);
  if (has_digit(rest.substr(0, 1))) return written_clock(rest, *day);
  return rest.find_first_of(kLetters) == 0 ? in_zone(*day, rest) : std::nullopt;
}

char open_separator(std::string_view text) {
  if (std::string_view rest = text; take(rest, kDigits).size() >= 4) return 0;
  const DateParts parts(text);
  return parts.needs_order() ? parts.separator : '\0';
}

}  // namespace hearth::data::detail
