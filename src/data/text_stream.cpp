#include "data/text_stream.hpp"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace hearth::data::detail {
namespace {

constexpr size_t kBlockBytes = 1 << 16;
constexpr const char* kAdvice = "name its encoding with the encoding option (--encoding)";

/// ICU rates its matches from 0 to 100. It gives 80 to text that is valid Unicode, and below 25 it
/// has no evidence, as in a table that is all numbers but for a few bytes.
std::string likeliest_encoding(std::string_view sample) {
  constexpr int32_t kValidUnicode = 80;
  constexpr int32_t kSomeEvidence = 25;
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  ucsdet_setText(detector.getAlias(), sample.data(), static_cast<int32_t>(sample.size()), &status);
  int32_t count = 0;
  const UCharsetMatch** matches = ucsdet_detectAll(detector.getAlias(), &count, &status);
  std::string best = "windows-1252";
  for (const UCharsetMatch* match : std::span(matches, count)) {
    std::string name = ucsdet_getName(match, &status);
    const int32_t confidence = ucsdet_getConfidence(match, &status);
    if (name.starts_with("UTF-") && confidence >= kValidUnicode) return name;
    if (match == matches[0] && confidence >= kSomeEvidence) best = name;
  }
  return best;
}

}  // namespace

TextStream::TextStream(const std::filesystem::path& path, const std::string& encoding,
                       LegacyText legacy)
    : bytes_(path), legacy_(encoding.empty() ? legacy : LegacyText::Refuse) {
  if (!encoding.empty()) use(encoding);
}

void TextStream::use(const std::string& encoding) {
  UErrorCode status = U_ZERO_ERROR;
  converter_.reset(ucnv_open(encoding.c_str(), &status), ucnv_close);
  if (U_FAILURE(status)) {
    bytes_.fail("there is no encoding \"" + encoding +
                "\"; expected a name such as utf-8, windows-1252, shift_jis or gb18030");
  }
  ucnv_setToUCallBack(converter_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr,
                      &status);
  encoding_ = encoding;
}

void TextStream::detect(std::string_view sample) {
  encoding_ = likeliest_encoding(sample);
  if (encoding_.starts_with("UTF-16") || encoding_.starts_with("UTF-32")) {
    use(encoding_);
  } else if (legacy_ != LegacyText::KeepBytes) {
    use(legacy_ == LegacyText::Guess ? encoding_ : "UTF-8");
    if (encoding_ != "UTF-8")
      doubt_ = fmt::format("it is read as {}, which is a guess; {}", encoding_, kAdvice);
  }
}

void TextStream::take_block(std::string& bytes) {
  const size_t held = bytes.size();
  bytes.resize(held + kBlockBytes);
  const size_t count = bytes_.read(&bytes[held], kBlockBytes);
  bytes.resize(held + count);
  ended_ = count < kBlockBytes;
}

void TextStream::convert(std::string_view bytes, std::string& text) {
  const size_t start = text.size();
  std::u16string wide(2 * (bytes.size() + U8_MAX_LENGTH), u'\0');  // with a held-over character
  for (const char* from = bytes.data();;) {
    UErrorCode status = U_ZERO_ERROR;
    char16_t* to = wide.data();
    ucnv_toUnicode(converter_.get(), &to, wide.data() + wide.size(), &from,
                   bytes.data() + bytes.size(), nullptr, static_cast<UBool>(ended_), &status);
    icu::UnicodeString(wide.data(), static_cast<int32_t>(to - wide.data())).toUTF8String(text);
    if (U_SUCCESS(status)) return;

    std::array<char, INT8_MAX> invalid{};
    int8_t count = INT8_MAX;
    status = U_ZERO_ERROR;
    ucnv_getInvalidChars(converter_.get(), invalid.data(), &count, &status);
    const std::string cause = fmt::format("the byte 0x{:02X} begins no character of {}; {}",
                                          static_cast<uint8_t>(invalid[0]), encoding_, kAdvice);
    TORCH_CHECK(legacy_ == LegacyText::Guess && count > 0, bytes_.name(), ':',
                lines_ + std::ranges::count(std::string_view(text).substr(start), '\n') + 1, ": ",
                cause);
    doubt_ = cause;
    // Spelled out, such bytes keep different names apart, and are never part of a number.
    for (const char byte : std::span(invalid).first(count))
      text += fmt::format("\\x{:02X}", static_cast<uint8_t>(byte));
  }
}

bool TextStream::read(std::string& text) {
  if (ended_) return false;
  std::string bytes;
  take_block(bytes);
  if (encoding_.empty()) {
    const auto telling = std::ranges::find_if(bytes, [](signed char c) { return c <= 0; });
    if (telling != bytes.end()) {
      // The detector looks mostly at the start of its sample, and must get whole characters.
      constexpr size_t kSampleStep = 1024;
      const size_t from = (telling - bytes.begin()) / kSampleStep * kSampleStep;
      if (!ended_) take_block(bytes);
      detect(std::string_view(bytes).substr(from));
    }
  }
  const size_t start = text.size();
  if (converter_) {
    convert(bytes, text);
  } else {
    text += bytes;
  }
  constexpr std::string_view kByteOrderMark = "\ufeff";
  if (!std::exchange(begun_, true) &&
      std::string_view(text).substr(start).starts_with(kByteOrderMark))
    text.erase(start, kByteOrderMark.size());
  lines_ += std::ranges::count(std::string_view(text).substr(start), '\n');
  return true;
}

}  // namespace hearth::data::detail
