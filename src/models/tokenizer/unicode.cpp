#include "models/tokenizer/unicode.hpp"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uniset.h>
#include <unicode/utf8.h>

namespace hearth::detail {
namespace {

/// `tokenizers` normalises with the tables of Unicode 9, so later characters stay as they are.
class Nfc {
 public:
  Nfc() : known_(u"[:Age=9.0:]", status_), current_(icu::Normalizer2::getNFCInstance(status_)) {
    TORCH_CHECK(U_SUCCESS(status_), "ICU cannot normalise: ", u_errorName(status_));
    known_.freeze();
  }

  std::string operator()(icu::StringPiece text) const {
    std::string result;
    icu::StringByteSink<std::string> sink(&result, text.length());
    UErrorCode status = U_ZERO_ERROR;
    icu::FilteredNormalizer2(*current_, known_).normalizeUTF8(0, text, sink, nullptr, status);
    TORCH_CHECK(U_SUCCESS(status), "ICU cannot normalise: ", u_errorName(status));
    return result;
  }

 private:
  UErrorCode status_ = U_ZERO_ERROR;
  icu::UnicodeSet known_;
  const icu::Normalizer2* current_;
};

icu::StringPiece as_piece(std::string_view text) {
  TORCH_CHECK(text.size() <= INT32_MAX, "a text of ", text.size(),
              " bytes is beyond the limit of 2 GiB; pass it in parts");
  return {text.data(), static_cast<int32_t>(text.size())};
}

const uint8_t* as_bytes(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

}  // namespace

void check_utf8(std::string_view text) {
  const uint8_t* bytes = as_bytes(text);
  const int32_t size = as_piece(text).length();
  for (int32_t next = 0; next < size;) {
    const int32_t start = next;
    UChar32 character = 0;
    U8_NEXT(bytes, next, size, character);  // NOLINT(bugprone-inc-dec-in-conditions)
    TORCH_CHECK(character >= 0,
                fmt::format("the text is not UTF-8: the byte 0x{:02X} at offset {} begins no "
                            "complete character",
                            bytes[start], start));
  }
}

icu::UnicodeString to_utf16(std::string_view text) {
  icu::UnicodeString result = icu::UnicodeString::fromUTF8(as_piece(text));
  TORCH_CHECK(!result.isBogus(), "ICU cannot hold a text of ", text.size(), " bytes");
  return result;
}

UChar32 first_character(std::string_view text) {
  const uint8_t* bytes = as_bytes(text);
  size_t position = 0;
  UChar32 character = 0;
  U8_NEXT_UNSAFE(bytes, position, character);
  return character;
}

UChar32 last_character(std::string_view text) {
  const uint8_t* bytes = as_bytes(text);
  size_t position = text.size();
  U8_BACK_1_UNSAFE(bytes, position);
  return first_character(text.substr(position));
}

std::string to_nfc(std::string_view text) {
  static const Nfc nfc;
  return nfc(as_piece(text));
}

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  to_utf16(bytes).toUTF8String(text);
  return text;
}

size_t unfinished_utf8(std::string_view bytes) {
  const uint8_t* data = as_bytes(bytes);
  int32_t finished = as_piece(bytes).length();
  U8_TRUNCATE_IF_INCOMPLETE(data, 0, finished);
  return bytes.size() - finished;
}

}  // namespace hearth::detail
