// An event file is a series of TFRecords, each holding one `Event` in protobuf's wire format.
//
// Both encodings are written out here. LibTorch has its own copy of libprotobuf, with which a
// second one, or its Abseil, would clash. zlib has no CRC-32C, and header-only libraries
// (Boost.CRC, protozero) would be two more dependencies for about twenty lines.
#include "io/tensorboard_events.hpp"

#include <bit>
#include <concepts>

namespace hearth::detail {
namespace {

// Field numbers, from TensorBoard's event.proto and summary.proto.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;
constexpr int kSessionLogStatus = 1;

constexpr int kStatusStart = 1;

enum class WireType : std::uint8_t { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };

template <std::unsigned_integral T>
std::string little_endian(T number) {
  std::string bytes;
  for (size_t i = 0; i < sizeof(T); ++i) bytes += static_cast<char>(number >> (8 * i));
  return bytes;
}

/// Seven bits a byte, the lowest first. The top bit says that more follow.
std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string key(int field, WireType type) { return varint(field << 3 | static_cast<int>(type)); }

std::string integer_field(int field, int64_t value) {
  return key(field, WireType::Varint) + varint(value);
}

std::string float_field(int field, float value) {
  return key(field, WireType::Fixed32) + little_endian(std::bit_cast<uint32_t>(value));
}

std::string double_field(int field, double value) {
  return key(field, WireType::Fixed64) + little_endian(std::bit_cast<uint64_t>(value));
}

/// Text, or a nested message.
std::string bytes_field(int field, std::string_view bytes) {
  return key(field, WireType::Bytes) + varint(bytes.size()) + std::string(bytes);
}

uint32_t crc32c(std::string_view bytes) {
  constexpr uint32_t kReflectedPolynomial = 0x82f63b78;
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 == 1 ? kReflectedPolynomial : 0);
  }
  return ~crc;
}

/// A TFRecord stores its checksums rotated and offset, which it calls masked.
std::string masked_crc(std::string_view bytes) {
  constexpr int kRotation = 15;
  constexpr uint32_t kOffset = 0xa282ead8;
  return little_endian<uint32_t>(std::rotr(crc32c(bytes), kRotation) + kOffset);
}

std::string event_record(double time, int64_t step, const std::string& content) {
  const std::string event =
      double_field(kEventWallTime, time) + integer_field(kEventStep, step) + content;
  const std::string length = little_endian<uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

}  // namespace

std::string file_version_event(double time) {
  return event_record(time, 0, bytes_field(kEventFileVersion, "brain.Event:2"));
}

std::string session_start_event(double time, int64_t step) {
  return event_record(
      time, step, bytes_field(kEventSessionLog, integer_field(kSessionLogStatus, kStatusStart)));
}

std::string scalar_event(double time, int64_t step, std::string_view tag, float value) {
  const std::string entry = bytes_field(kValueTag, tag) + float_field(kValueSimpleValue, value);
  return event_record(time, step, bytes_field(kEventSummary, bytes_field(kSummaryValue, entry)));
}

}  // namespace hearth::detail
