// Dates and times as people and programs write them, on strptime and ICU's time zones.
#pragma once

#include <hearth/data/text_options.hpp>

#include <optional>
#include <string_view>

namespace hearth::data::detail {

inline constexpr int64_t kSecond = 1'000'000'000;
inline constexpr int64_t kDay = 86'400 * kSecond;

struct Moment {
  int64_t local = 0;   ///< Nanoseconds since 1970, by the clocks of its own zone.
  int32_t offset = 0;  ///< Seconds that those are ahead of UTC.

  [[nodiscard]] int64_t utc() const { return local - offset * kSecond; }
  /// Days since 1970.
  [[nodiscard]] int64_t date() const { return local / kDay - (local % kDay < 0 ? 1 : 0); }
  [[nodiscard]] bool is_midnight() const { return local % kDay == 0; }
};

/// A date, perhaps with a time of day and a zone; or a count since 1970, whose size tells its
/// unit; or a spreadsheet's day number. `DateOrder::Auto` takes any order that makes a date.
std::optional<Moment> written_time(std::string_view text, DateOrder order = DateOrder::Auto);

/// A time of day, perhaps with a zone, on the day that begins at `midnight`.
std::optional<Moment> written_clock(std::string_view text, Moment midnight);

/// For a date such as 03/04/24, which needs an order, the character between its numbers. Else 0.
char open_separator(std::string_view text);

}  // namespace hearth::data::detail
