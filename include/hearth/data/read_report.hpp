#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace hearth::data {

/// All that a reader did not use, and all that it had to assume.
struct HEARTH_API ReadReport {
  /// The names of the unused columns, each once. One without a name is listed by its position, as
  /// in "column 1".
  std::vector<std::string> ignored_columns = {};
  std::vector<std::string> ignored_files = {};  ///< The unused files, by their names in the folder.
  int64_t ignored_rows = 0;  ///< The number of rows with titles, comments, units, totals and notes.
  std::string first_ignored_row = {};      ///< The place of the first of those, as "FILE:LINE".
  std::vector<std::string> warnings = {};  ///< Each says what was assumed, and why.

  /// Returns all of this for a person to read, with a line for each matter. Empty if there is
  /// nothing.
  [[nodiscard]] std::string text() const;
};

}  // namespace hearth::data
