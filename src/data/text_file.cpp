#include "data/text_file.hpp"

#include <c10/util/Exception.h>
#include <unicode/utf8.h>

#include <algorithm>

namespace hearth::data::detail {
namespace {

constexpr size_t kMaxFields = 1 << 16;
constexpr size_t kMaxRowBytes = 16 << 20;
constexpr size_t kHeldBytes = 1 << 20;  // A file up to this size is never read twice.

bool ends_line(char c) { return c == '\n' || c == '\r' || c == TextFile::kEnd; }

/// Blanks, DOS's end-of-file mark, and the byte order marks that joining files leaves behind.
void trim(std::string& field) {
  const auto is_graphic = [](char c) { return c > ' ' && c <= '~'; };
  if (field.empty() || (is_graphic(field.front()) && is_graphic(field.back()))) return;
  std::string_view text = field;
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view padding : {" ", "\t", "\x1a", "\u00a0", "\ufeff"}) {
      if (text.starts_with(padding)) text.remove_prefix(padding.size());
      if (text.ends_with(padding)) text.remove_suffix(padding.size());
    }
  }
  field = std::string(text);
}

}  // namespace

TextFile::TextFile(std::filesystem::path path, std::string encoding)
    : path_(std::move(path)), encoding_(std::move(encoding)), rereadable_(is_regular_file(path_)) {}

char TextFile::fetch(size_t position) {
  if (position < begin_) {
    stream_ = TextStream(path_, encoding_, LegacyText::Guess);
    text_.clear();
    begin_ = 0;
  }
  while (position >= begin_ + text_.size()) {
    if (rereadable_ && text_.size() > kHeldBytes && held_from_ > begin_) {
      const size_t dropped = std::min(held_from_ - begin_, text_.size());
      text_.erase(0, dropped);
      begin_ += dropped;
    }
    const size_t held = text_.size();
    if (!stream_.read(text_)) return kEnd;
    TORCH_CHECK(text_.find('\0', held) == std::string::npos, place(),
                ": the file holds binary data, as a workbook or an archive does; expected text");
  }
  return text_[position - begin_];
}

std::string TextFile::place(int64_t line) const {
  return line > 0 ? c10::str(path_.string(), ':', line) : path_.string();
}

void TextFile::fail(int64_t line, const std::string& message) const {
  TORCH_CHECK(false, place(line), ": ", message, encoding_doubt().empty() ? "" : ". In this file, ",
              encoding_doubt());
}

bool Records::ends_field(char c) const {
  return c == delimiter_ || ends_line(c) || (c == '\t' && delimiter_ == kBlanks);
}

/// Returns false if the quote is just text, since no other one closes the field.
bool Records::take_quoted(std::string& field) {
  size_t at = position_ + 1;
  for (;; ++at) {
    const char c = file_->at(at);
    if (c == '"') {
      ++at;
      if (file_->at(at) != '"') break;  // Two quotes stand for one.
    }
    if (c == TextFile::kEnd || field.size() > kMaxRowBytes) return false;
    if (c != '\r' || file_->at(at + 1) != '\n') field += c == '\r' ? '\n' : c;
  }
  while (delimiter_ != kBlanks && file_->at(at) == ' ') ++at;
  if (!ends_field(file_->at(at))) return false;
  next_line_ += std::ranges::count(field, '\n');
  position_ = at;
  return true;
}

std::string Records::take_field(size_t row_start) {
  while (file_->at(position_) == ' ') ++position_;
  std::string field;
  if (file_->at(position_) != '"' || !take_quoted(field)) {
    field.clear();
    const bool to_line_end =
        fields_.size() == 2 && file_->at(position_) == '{' && file_->at(position_ + 1) == '\'';
    for (char c = file_->at(position_); to_line_end ? !ends_line(c) : !ends_field(c);
         c = file_->at(++position_)) {
      if (position_ - row_start > kMaxRowBytes) fail("the row is beyond the limit of 16 MiB");
      field += c;
    }
  }
  trim(field);
  return field;
}

bool Records::next() {
  for (file_->hold_from(position_); file_->at(position_) != TextFile::kEnd;
       file_->hold_from(position_)) {
    fields_.clear();
    line_ = next_line_++;
    const size_t row_start = position_;
    char stop = delimiter_;
    while (!ends_line(stop)) {
      std::string field = take_field(row_start);
      if (delimiter_ != kBlanks || !field.empty()) fields_.push_back(std::move(field));
      if (fields_.size() > kMaxFields) fail("the line has more than the limit of 65,536 fields");
      stop = file_->at(position_++);
    }
    if (stop == '\r' && file_->at(position_) == '\n') ++position_;
    unfinished_ = stop == TextFile::kEnd;
    if (!std::ranges::all_of(fields_, &std::string::empty)) return true;
  }
  return false;
}

bool Records::next_data() {
  while (next()) {
    if (!is_comment()) return true;
  }
  return false;
}

bool Records::is_comment() const {
  if (!fields_[0].starts_with('#')) return fields_[0].starts_with('%');
  const bool is_heading = delimiter_ == kBlanks && fields_[0].ends_with('#');
  return is_heading || field(1).empty() || !is_spreadsheet_error(fields_[0]);
}

bool is_spreadsheet_error(std::string_view text) {
  const auto is_foreign = [](char c) { return c == ' ' || (c >= 'a' && c <= 'z'); };
  if (text.starts_with("#N/A")) return true;
  if (text.size() < 3 || text[0] != '#' || std::ranges::any_of(text, is_foreign)) return false;
  const bool not_available = text == "#NV" || (text.find('/') != std::string_view::npos &&
                                               (text[1] < '0' || text[1] > '9'));
  return not_available || text.ends_with('!') || text.ends_with('?') || text.ends_with("###");
}

std::string excerpt(std::string_view text) {
  size_t size = std::min<size_t>(text.size(), 40);
  while (size > 0 && size < text.size() && U8_IS_TRAIL(text[size])) --size;
  std::string shown(text.substr(0, size));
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
