// The records of a text file, in constant memory.
#pragma once

#include <optional>

#include "data/text_stream.hpp"

namespace hearth::data::detail {

/// Stands for any run of spaces and tabs, as a delimiter.
inline constexpr char kBlanks = ' ';

/// A file's UTF-8 by position. It holds a stretch of it, and reads the file again to go back. A
/// pipe cannot be read again, so it is held whole.
class TextFile {
 public:
  static constexpr char kEnd = '\0';

  TextFile(std::filesystem::path path, std::string encoding);

  [[nodiscard]] char at(size_t position) {
    return position - begin_ < text_.size() ? text_[position - begin_] : fetch(position);
  }

  /// Says that the text before `position` will not be needed soon.
  void hold_from(size_t position) { held_from_ = position; }

  /// "FILE:LINE", or without the line where it is 0.
  [[nodiscard]] std::string place(int64_t line = 0) const;
  [[nodiscard]] const std::string& encoding_doubt() const { return stream_.doubt(); }
  [[noreturn]] void fail(int64_t line, const std::string& message) const;

 private:
  char fetch(size_t position);

  std::filesystem::path path_;
  std::string encoding_;
  TextStream stream_{path_, encoding_, LegacyText::Guess};
  bool rereadable_;
  std::string text_;
  size_t begin_ = 0;
  size_t held_from_ = 0;
};

using Fields = std::vector<std::string>;

/// Steps through the records of a file. Fields come trimmed and without their quotes. A copy goes
/// on from the same place by itself.
class Records {
 public:
  Records(TextFile& file, char delimiter) : file_(&file), delimiter_(delimiter) {}

  /// Moves to the next record that has any text. Returns false at the end.
  bool next();
  /// The same, past comments.
  bool next_data();

  [[nodiscard]] const Fields& fields() const { return fields_; }
  /// Empty for a missing field.
  [[nodiscard]] std::string_view field(size_t i) const {
    return i < fields_.size() ? fields_[i] : std::string_view();
  }
  [[nodiscard]] char delimiter() const { return delimiter_; }
  [[nodiscard]] int64_t line() const { return line_; }

  /// Whether the file ends in this record, without a line ending.
  [[nodiscard]] bool is_unfinished() const { return unfinished_; }

  /// Whether the record starts with # or %, and not with a spreadsheet's error.
  [[nodiscard]] bool is_comment() const;

  [[noreturn]] void fail(const std::string& message) const { file_->fail(line_, message); }

 private:
  [[nodiscard]] bool ends_field(char c) const;
  bool take_quoted(std::string& field);
  std::string take_field(size_t row_start);

  TextFile* file_;
  char delimiter_;
  size_t position_ = 0;
  int64_t line_ = 0;
  int64_t next_line_ = 1;
  bool unfinished_ = false;
  Fields fields_;
};

/// Such as #N/A, #VALUE! or ######, in any language.
bool is_spreadsheet_error(std::string_view text);

/// A Python dict, which NetworkX writes after an edge's ids. It is one field, to the line's end.
inline bool is_attributes(std::string_view text) { return text.starts_with("{'") || text == "{}"; }

/// `text` in quotes for a message: short, and on one line.
std::string excerpt(std::string_view text);

/// Lower-case letters and digits alone, so that "Node ID", "<node_id>" and "# NodeId" are the same.
std::string normalized(std::string_view text);

/// What R, pandas and databases write for a value that is not there.
inline bool is_missing(std::string_view text) {
  const std::string word = normalized(text);
  return text.empty() || word == "none" || word == "na" || word == "nan" || word == "null";
}

}  // namespace hearth::data::detail
