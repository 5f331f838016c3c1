// The head of a DBN file.
#pragma once

#include <hearth/data/dbn.hpp>

#include <bit>
#include <cstring>
#include <map>

#include "data/byte_stream.hpp"

namespace hearth::data::detail {

static_assert(std::endian::native == std::endian::little);

/// Records are not aligned before version 3.
template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

/// Text that is padded with zeros. What is not printable ASCII becomes '?'.
std::string padded_text(std::string_view field);

struct SymbolSpan {
  uint32_t end = 0;  ///< YYYYMMDD, the first day after it.
  std::string symbol;
};

struct DbnHead {
  DbnMetadata metadata;
  size_t bytes = 0;
  size_t symbol_length = 0;
  /// By instrument and first day.
  std::map<std::pair<uint32_t, uint32_t>, SymbolSpan> spans;
};

DbnHead read_dbn_head(ByteStream& stream);

}  // namespace hearth::data::detail
