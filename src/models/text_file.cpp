#include <fmt/format.h>
#include <hearth/models/text_file.hpp>
#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include "models/files.hpp"

namespace hearth::models {
namespace {

/// Drops the byte order mark from `bytes`, and gives the encoding that it names.
const char* take_byte_order_mark(std::string_view& bytes) {
  constexpr size_t kLongestMark = 4;
  UErrorCode status = U_ZERO_ERROR;
  int32_t length = 0;
  const std::string start(bytes.substr(0, kLongestMark));
  const char* encoding = ucnv_detectUnicodeSignature(
      start.data(), static_cast<int32_t>(start.size()), &length, &status);
  // ICU also knows the marks of UTF-7 and others, which can be the start of ordinary text.
  const std::string_view name = encoding == nullptr ? "" : encoding;
  if (!name.starts_with("UTF-") || name == "UTF-7") return "UTF-8";
  bytes.remove_prefix(length);
  return encoding;
}

std::string convert_to_utf8(std::string_view bytes, const char* encoding, const std::string& file) {
  TORCH_CHECK(bytes.size() <= INT32_MAX, file, ": the file is beyond the limit of 2 GiB");
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer from(ucnv_open(encoding, &status));
  const icu::LocalUConverterPointer to(ucnv_open("UTF-8", &status));
  ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  TORCH_CHECK(U_SUCCESS(status), file, ": ICU cannot read ", encoding, ": ", u_errorName(status));

  // Only UTF-16 grows: two of its bytes become at most three.
  const bool grows = std::string_view(encoding).starts_with("UTF-16");
  std::string text(grows ? bytes.size() / 2 * 3 + 1 : bytes.size() + 1, '\0');
  char* written = text.data();
  const char* read = bytes.data();
  ucnv_convertEx(to.getAlias(), from.getAlias(), &written, text.data() + text.size(), &read,
                 bytes.data() + bytes.size(), nullptr, nullptr, nullptr, nullptr, /*reset=*/true,
                 /*flush=*/true, &status);
  text.resize(written - text.data());
  if (U_SUCCESS(status)) return text;

  std::array<char, U8_MAX_LENGTH> invalid{};
  auto count = static_cast<int8_t>(invalid.size());
  UErrorCode ignored = U_ZERO_ERROR;
  ucnv_getInvalidChars(from.getAlias(), invalid.data(), &count, &ignored);
  TORCH_CHECK(count > 0, file, ": ICU cannot read it as ", encoding, ": ", u_errorName(status));
  // `text` may lack the last lines before the error, which ICU had yet to write.
  const std::string consumed(bytes.begin(), bytes.begin() + (read - bytes.data()));
  const icu::UnicodeString before(consumed.data(), static_cast<int32_t>(consumed.size()), encoding);
  const auto line = std::count(before.getBuffer(), before.getBuffer() + before.length(), u'\n') + 1;
  TORCH_CHECK(false, fmt::format("{}:{}: the byte 0x{:02X} begins no character of {}; save the "
                                 "file as UTF-8",
                                 file, line, static_cast<uint8_t>(invalid[0]), encoding));
}

void turn_crlf_into_lf(std::string& text) {
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
}

}  // namespace

std::string read_text(const std::filesystem::path& path, const ReadTextOptions& options) {
  const std::string content = detail::read_file(path);
  std::string_view bytes = content;
  TORCH_CHECK(!bytes.starts_with("\x1F\x8B"), path.string(),
              ": this file is compressed with gzip; unpack it, or pipe it through zcat");
  const char* encoding = take_byte_order_mark(bytes);
  std::string text = convert_to_utf8(bytes, encoding, path.string());
  // English in UTF-16 is also valid UTF-8, with a NUL beside each letter.
  TORCH_CHECK(text.substr(0, 2).find('\0') == std::string::npos, path.string(),
              ":1: a NUL byte at the start, as in UTF-16 without a byte order mark; save the file "
              "as UTF-8");
  if (!options.keep_crlf) turn_crlf_into_lf(text);
  return text;
}

}  // namespace hearth::models
