#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace hearth::detail {

/// The CRC-32 of zlib and PNG, eight bytes at a time, continuing from `crc`.
inline uint32_t crc32(std::string_view bytes, uint32_t crc = 0) {
  // Table k gives the effect of a byte that k zero bytes follow.
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ ((value & 1) * 0xedb88320U);
        table[byte] = value;
      }
    }
    return tables;
  }();
  crc = ~crc;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 0xff];
  }
  for (const char byte : bytes) crc = (crc >> 8) ^ kTables[0][(crc ^ byte) & 0xff];
  return ~crc;
}

}  // namespace hearth::detail
