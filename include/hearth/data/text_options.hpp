#pragma once

#include <cstdint>

namespace hearth::data {

enum class DecimalMark : std::uint8_t {
  Auto,  ///< From the file's own numbers. A number that nothing settles is an error.
  Point,
  Comma,
};

/// Of dates such as 03/04/24. A year of four digits in front, or a month's name, needs none.
enum class DateOrder : std::uint8_t {
  Auto,  ///< As the file's own dates show. Where they leave it open, that is an error.
  DayFirst,
  MonthFirst,
  YearFirst,
};

}  // namespace hearth::data
