// What the tokenizer needs of UTF-8 and of normalisation, on ICU.
#pragma once

#include <unicode/unistr.h>

#include <span>
#include <string>
#include <string_view>

namespace hearth::detail {

/// Throws, naming the byte, unless the text is UTF-8. The other functions assume that it is.
void check_utf8(std::string_view text);

icu::UnicodeString to_utf16(std::string_view text);

/// A string that reads `text` in place.
inline icu::UnicodeString alias_of(std::span<const char16_t> text) {
  return {/*isTerminated=*/false, text.data(), static_cast<int32_t>(text.size())};
}

/// The first and the last character of a text that is not empty.
UChar32 first_character(std::string_view text);
UChar32 last_character(std::string_view text);

std::string to_nfc(std::string_view text);

/// Takes any bytes, and puts U+FFFD for each run that forms no character.
std::string replace_invalid_utf8(std::string_view bytes);

/// How many of the last bytes begin a character that more bytes could finish.
size_t unfinished_utf8(std::string_view bytes);

}  // namespace hearth::detail
