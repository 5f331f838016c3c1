#pragma once

#include <cstdint>

namespace hearth::data {

enum class DecimalMark : std::uint8_t {
  Auto,  ///< From the file's own numbers. A number that nothing settles is an error.
  Point,
  Comma,
};

}  // namespace hearth::data
