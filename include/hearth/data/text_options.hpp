#pragma once

#include <cstdint>
#include <map>
#include <string>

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

/// Says which column plays a role, as in {{"close", "Schluss"}, {"volume", "6"}}. A number is the
/// column's position, from 1, and an empty name means that no column does. The other roles go by
/// their usual names.
using ColumnChoices = std::map<std::string, std::string>;

}  // namespace hearth::data
