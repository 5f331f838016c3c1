#include "io/crc32.hpp"

#include <zlib.h>

namespace hearth::detail {

uint32_t crc32(std::string_view bytes, uint32_t crc) {
  if (bytes.empty()) return crc;  // zlib takes a null pointer as a request to start again.
  return crc32_z(crc, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

uint32_t crc32_joined(uint32_t first, uint32_t second, int64_t second_length) {
  return crc32_combine(first, second, second_length);
}

}  // namespace hearth::detail
