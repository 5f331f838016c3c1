// A delimited table as people save them: any delimiter, column order and letter case, with title
// rows, comments and blank rows, and numbers in either decimal convention.
#pragma once

#include <hearth/data/text_options.hpp>

#include <functional>
#include <optional>

#include "data/text_file.hpp"

namespace hearth::data::detail {

/// The normalised names under which a column may appear, the preferred one first.
using ColumnNames = std::vector<std::string_view>;

struct TableShape {
  std::vector<ColumnNames> required;  ///< The header is the first record that has them all.
  /// For a table that may come without a header: whether a record is its first row.
  std::function<bool(const std::vector<std::string_view>&)> is_first_row = {};
  std::string description;  ///< Completes "expected ...".
};

class Table {
 public:
  Table(const std::filesystem::path& path, const TableShape& shape, DecimalMark mark);
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() = default;

  [[nodiscard]] bool has_header() const { return !names_.empty(); }
  /// The fields in the header, or in the first row.
  [[nodiscard]] size_t width() const { return width_; }
  [[nodiscard]] std::optional<size_t> find(const ColumnNames& names) const;
  [[nodiscard]] std::optional<size_t> find_starting(std::string_view prefix) const;
  /// As `find`, for a required column. Fails if two have that name.
  [[nodiscard]] size_t column(const ColumnNames& names) const;
  /// The last record before the table that is no comment.
  [[nodiscard]] std::optional<Records> above() const;

  /// Moves to the next row, past comments and repeats of the header. Returns false at the end.
  /// With `names_first`, a whole row is no comment for starting with a name such as "#AAPL".
  bool next(bool names_first = false);

  /// Empty for a missing field.
  [[nodiscard]] std::string_view text(size_t column) const;
  [[nodiscard]] double number(size_t column);
  [[nodiscard]] int64_t integer(size_t column);
  /// A number that may end in K, M or B.
  [[nodiscard]] double count(size_t column);

  [[nodiscard]] size_t fields() const { return records_.fields().size(); }
  /// Whether the row's first text is a word such as "Total".
  [[nodiscard]] bool is_total() const;
  /// Whether the file ends in this row, without a line ending.
  [[nodiscard]] bool is_unfinished() const { return records_.is_unfinished(); }

  [[nodiscard]] int64_t line() const { return records_.line(); }
  [[nodiscard]] const TextFile& file() const { return file_; }
  [[noreturn]] void fail(const std::string& message) const { records_.fail(message); }
  /// Fails with the column's name and its value in this row.
  [[noreturn]] void reject(size_t column, const std::string& expected) const;

 private:
  bool try_start(const TableShape& shape, const Records& candidate);
  std::optional<double> read_number(size_t column, bool whole, size_t suffix = 0);
  void settle_decimal_mark(size_t column, bool whole);

  TextFile file_;
  Records records_{file_, ','};
  Records start_ = records_;
  std::vector<std::string_view> header_;
  std::vector<std::string> names_;
  size_t width_ = 0;
  bool on_first_row_ = false;
  DecimalMark mark_;
};

}  // namespace hearth::data::detail
