// Dates and times as people and programs write them.
#pragma once

#include <hearth/data/text_options.hpp>

#include <array>
#include <optional>
#include <string_view>

namespace hearth::data::detail {

inline constexpr int64_t kSecond = 1'000'000'000;
inline constexpr int64_t kDay = 86'400 * kSecond;

/// A moment whose date may still need an order, which only the whole file can give.
struct WrittenTime {
  std::array<int, 3> date{1970, 1, 1};  ///< As written. Year, month, day unless `separator` is set.
  char separator = 0;                   ///< Between numbers that could be in more than one order.
  int64_t nanoseconds = 0;              ///< From that date's midnight in UTC.

  /// Nanoseconds since 1970. Empty if there is no such date in that order.
  [[nodiscard]] std::optional<int64_t> resolve(DateOrder order) const;
};

/// A date, perhaps with a time of day and an offset; or a count since 1970, whose size tells its
/// unit; or a spreadsheet's day number.
std::optional<WrittenTime> written_time(std::string_view text);

/// A time of day on its own, perhaps with an offset, as nanoseconds from midnight in UTC.
std::optional<int64_t> written_clock(std::string_view text);

}  // namespace hearth::data::detail
