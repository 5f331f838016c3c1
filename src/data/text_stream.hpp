// From a file's bytes to UTF-8, on ICU.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>

#include "data/byte_stream.hpp"

struct UConverter;

namespace hearth::data::detail {

/// What becomes of text that is no form of Unicode, if the caller names no encoding.
enum class LegacyText : uint8_t { Guess, KeepBytes, Refuse };

class HEARTH_API TextStream {
 public:
  /// `encoding` is a name that ICU knows, or empty for ICU to detect it.
  TextStream(const std::filesystem::path& path, const std::string& encoding, LegacyText legacy);

  /// Appends the next piece to `text`, without a byte order mark. Returns false at the end.
  bool read(std::string& text);

  /// Why the text so far may not be what the file means. Empty if there is no such doubt.
  [[nodiscard]] const std::string& doubt() const { return doubt_; }

 private:
  void take_block(std::string& bytes);
  void detect(std::string_view sample);
  void use(const std::string& encoding);
  void convert(std::string_view bytes, std::string& text);

  ByteStream bytes_;
  LegacyText legacy_;
  std::string encoding_;  // Empty while all is ASCII, which the encodings agree on.
  std::shared_ptr<UConverter> converter_;
  std::string doubt_;
  int64_t lines_ = 0;
  bool begun_ = false;
  bool ended_ = false;
};

}  // namespace hearth::data::detail
