#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace hearth::data {

/// All that a reader did not use, and all that it had to assume.
struct HEARTH_API ReadReport {
  /// Each name once. A column without one is listed by its position, as in "column 1".
  std::vector<std::string> ignored_columns = {};
  std::vector<std::string> ignored_files = {};  ///< By their names in the folder.
  int64_t ignored_rows = 0;                     ///< Titles, comments, units, totals and notes.
  std::string first_ignored_row = {};           ///< As "FILE:LINE".
  std::vector<std::string> warnings = {};       ///< Each says what was assumed, and why.

  /// All of this for a person to read, with a line for each matter. Empty if there is nothing.
  [[nodiscard]] std::string text() const;
};

}  // namespace hearth::data
