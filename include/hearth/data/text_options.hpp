#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace hearth::data {

/// The character that stands before a number's decimals.
enum class DecimalMark : std::uint8_t {
  Auto,   ///< The file's own numbers decide. A number that nothing settles is an error.
  Point,  ///< One and a half is written 1.5.
  Comma,  ///< One and a half is written 1,5.
};

/// How to read a date such as 03/04/24. A year of four digits in front, or a month's name, needs
/// none.
enum class DateOrder : std::uint8_t {
  Auto,        ///< The file's own dates decide. Where they leave it open, that is an error.
  DayFirst,    ///< 03/04/24 is 3 April 2024.
  MonthFirst,  ///< 03/04/24 is 4 March 2024.
  YearFirst,   ///< 03/04/24 is 24 April 2003.
};

/// Says which column plays a role, as in {{"close", "Schluss"}, {"volume", "6"}}. A number is the
/// column's position, from 1, and an empty name means that no column does. The other roles go by
/// their usual names.
using ColumnChoices = std::map<std::string, std::string>;

}  // namespace hearth::data
