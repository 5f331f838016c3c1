// A text file in memory as UTF-8, and the records in it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace hearth::data::detail {

inline constexpr uint64_t kMaxTextBytes = uint64_t{16} << 30;
inline constexpr size_t kMaxFields = 1 << 16;

/// Stands for any run of spaces and tabs, as a delimiter.
inline constexpr char kBlanks = ' ';

class TextFile {
 public:
  /// Decodes UTF-16, drops a byte-order mark and turns every line ending into '\n'.
  explicit TextFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view text() const { return text_; }

  /// Throws "FILE:LINE: message", or without the line where it is 0.
  [[noreturn]] void fail(int64_t line, const std::string& message) const;

 private:
  std::string name_;
  std::string text_;
};

/// Steps through the records of a file. Fields come trimmed and without their quotes.
class Records {
 public:
  Records(const TextFile& file, char delimiter) : file_(&file), delimiter_(delimiter) {}

  /// Moves to the next record that has any text. Returns false at the end.
  bool next();

  [[nodiscard]] const std::vector<std::string_view>& fields() const { return fields_; }
  [[nodiscard]] char delimiter() const { return delimiter_; }
  [[nodiscard]] int64_t line() const { return line_; }

  [[nodiscard]] bool is_unfinished() const { return position_ > file_->text().size(); }

  /// Whether the record starts with # or %.
  [[nodiscard]] bool is_comment() const {
    return fields_[0].starts_with('#') || fields_[0].starts_with('%');
  }

  [[noreturn]] void fail(const std::string& message) const { file_->fail(line_, message); }

 private:
  std::string_view take_field();

  const TextFile* file_;
  char delimiter_;
  size_t position_ = 0;
  int64_t line_ = 0;
  int64_t next_line_ = 1;
  std::vector<std::string_view> fields_;
};

/// `text` in quotes for a message: short, and on one line.
std::string excerpt(std::string_view text);

/// Lower-case letters and digits alone, so that "Node ID", "<node_id>" and "# NodeId" are the same.
std::string normalized(std::string_view text);

}  // namespace hearth::data::detail
