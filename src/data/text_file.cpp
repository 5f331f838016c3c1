#include "data/text_file.hpp"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

namespace hearth::data::detail {
namespace {

void append_utf8(std::string& text, uint32_t code) {
  constexpr std::array<uint32_t, 4> kLead{0, 0xc0, 0xe0, 0xf0};
  const int more = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLead.at(more) | code >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 3 < bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

void unify_line_endings(std::string& text) {
  if (text.find('\r') == std::string::npos) return;
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] == '\n') continue;
    text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    if (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
    if (text.ends_with(' ') || text.ends_with('\t')) text.remove_suffix(1);
    if (text.starts_with(kNoBreakSpace)) text.remove_prefix(2);
    if (text.ends_with(kNoBreakSpace)) text.remove_suffix(2);
  }
  return text;
}

}  // namespace

TextFile::TextFile(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) fail(0, "this is a folder; expected a file");
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(0, std::string("cannot open this file: ") + std::strerror(errno));
  const uint64_t size = std::filesystem::file_size(path, error);  // A pipe has none.
  const auto check_size = [&](uint64_t bytes) {
    if (bytes > kMaxTextBytes) fail(0, "the file is larger than the limit of 16 GiB");
  };
  if (!error) {
    check_size(size);
    text_.reserve(size);
  }
  std::array<char, 1 << 16> block{};
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    check_size(text_.append(block.data(), file.gcount()).size());
  }
  if (file.bad()) fail(0, std::string("cannot read this file: ") + std::strerror(errno));

  for (const char* magic : {"\x1f\x8b", "PK\x03\x04", "\x28\xb5\x2f\xfd"}) {
    if (text_.starts_with(magic))
      fail(0, "the file is compressed or a workbook; expected plain text");
  }
  const bool one_zero = text_.size() >= 2 && (text_[0] == 0) != (text_[1] == 0);
  if (text_.starts_with("\xff\xfe") || text_.starts_with("\xfe\xff") || one_zero) {
    if (text_.size() % 2 != 0) fail(0, "the file ends in the middle of a UTF-16 character");
    text_ = from_utf16(text_, text_[0] == '\xfe' || text_[0] == 0);
  }
  if (text_.starts_with("\xef\xbb\xbf")) text_.erase(0, 3);
  if (text_.ends_with('\x1a')) text_.pop_back();  // DOS's end-of-file mark
  if (text_.find('\0') != std::string::npos) fail(0, "the file holds binary data; expected text");
  unify_line_endings(text_);
}

void TextFile::fail(int64_t line, const std::string& message) const {
  TORCH_CHECK(false, name_, line > 0 ? ":" + std::to_string(line) : "", ": ", message);
}

std::string_view Records::take_field() {
  const std::string_view text = file_->text();
  const auto at = [&](size_t i) { return i < text.size() ? text[i] : '\n'; };
  const auto ends_field = [&](char c) {
    return c == delimiter_ || c == '\n' || (c == '\t' && delimiter_ == kBlanks);
  };
  while (at(position_) == ' ') ++position_;
  const size_t begin = position_;
  if (at(begin) == '"') {
    size_t close = text.find('"', begin + 1);
    while (close != std::string::npos && at(close + 1) == '"') close = text.find('"', close + 2);
    size_t after = close + 1;
    while (close != std::string::npos && delimiter_ != kBlanks && at(after) == ' ') ++after;
    if (close != std::string::npos && ends_field(at(after))) {  // Otherwise the quote is just text.
      const std::string_view inside = text.substr(begin + 1, close - begin - 1);
      next_line_ += std::ranges::count(inside, '\n');
      position_ = after;
      return trim(inside);
    }
  }
  while (!ends_field(at(position_))) ++position_;
  return trim(text.substr(begin, position_ - begin));
}

bool Records::next() {
  const std::string_view text = file_->text();
  while (position_ < text.size()) {
    fields_.clear();
    line_ = next_line_++;
    for (bool more = true; more; ++position_) {
      const std::string_view field = take_field();
      if (delimiter_ != kBlanks || !field.empty()) fields_.push_back(field);
      if (fields_.size() > kMaxFields) fail("the line has more than the limit of 65,536 fields");
      more = position_ < text.size() && text[position_] != '\n';
    }
    if (!std::ranges::all_of(fields_, &std::string_view::empty)) return true;
  }
  return false;
}

std::string excerpt(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' '; }, ' ');
  return '"' + shown + (text.size() > shown.size() ? "...\"" : "\"");
}

std::string normalized(std::string_view text) {
  std::string name;
  for (const char c : text) {
    if (c >= 'A' && c <= 'Z') name += static_cast<char>(c - 'A' + 'a');
    if ((c >= 'a' && c <= 'z') || (c >= '0' && c <= '9')) name += c;
  }
  return name;
}

}  // namespace hearth::data::detail
