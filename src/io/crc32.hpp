// zlib's CRC-32.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <string_view>

namespace hearth::detail {

/// Continues from `crc`.
HEARTH_API uint32_t crc32(std::string_view bytes, uint32_t crc = 0);

/// Of two runs of bytes, one after the other, from the CRC of each.
HEARTH_API uint32_t crc32_joined(uint32_t first, uint32_t second, int64_t second_length);

}  // namespace hearth::detail
