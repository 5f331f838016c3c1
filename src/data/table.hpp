// A delimited table as people save them: any delimiter, column order and letter case, with title
// rows, comments and blank rows, and numbers in either decimal convention.
#pragma once

#include <hearth/data/read_report.hpp>

#include <functional>

#include "data/header.hpp"

namespace hearth::data::detail {

using RowTest = std::function<bool(const Records&)>;

struct TableShape {
  std::vector<Role> roles;  ///< The header is the first record that has all the required ones.
  /// For a table that may come without a header: whether a record is its first row. Each test gets
  /// a search of its own, if the one before found nothing.
  std::vector<RowTest> first_row_tests = {};
  std::string description;  ///< Completes "expected ...".
};

class Table {
 public:
  /// Choices for roles of other tables are passed over.
  Table(TextFile& file, TableShape shape, const ColumnChoices& choices, DecimalMark mark);

  [[nodiscard]] bool has_header() const { return !header_.names().empty(); }
  [[nodiscard]] const Header& header() const { return header_; }
  /// The fields in the header, or in the first row.
  [[nodiscard]] size_t width() const { return width_; }
  /// Without a header: the last record before the table that is no comment.
  [[nodiscard]] const std::optional<Records>& above() const { return above_; }
  /// All such records.
  [[nodiscard]] std::vector<Records> all_above() const;
  /// Takes that record as the header.
  void adopt_header();
  /// Takes the first row as the header.
  void promote_first_row();

  /// The column that the user chose for the role, or else the one with a usual name, or else
  /// `otherwise`. Fails if two that differ claim the role, or if the column has another role.
  std::optional<size_t> claim(const Role& role, std::optional<size_t> otherwise = {});
  /// The same for a role that must have a column.
  size_t require(const Role& role, std::optional<size_t> otherwise = {});
  /// Gives back a column whose values do not suit its role.
  void release(size_t column) { roles_[column].clear(); }
  [[nodiscard]] bool is_free(size_t column) const {
    return column < width_ && roles_[column].empty() && !chosen_[column];
  }
  [[nodiscard]] bool is_chosen(const Role& role) const { return choices_.contains(role.name); }

  /// From now on a whole row is no comment for starting with a name such as "#AAPL".
  void expect_names_first(bool names_first) { names_first_ = names_first; }
  /// Moves to the next row, past comments and repeats of the header. Returns false at the end.
  bool next();
  /// Counts this row as a note, and not as data.
  void ignore_row() { ignore(records_); }
  /// Whether the test holds for each row, or each of the first `limit`. The table does not move.
  bool all_rows(const RowTest& test, int64_t limit = INT64_MAX) const;
  [[nodiscard]] int64_t row_count() const;
  /// Whether a column goes up by one from each row to the next, as pandas' index does.
  [[nodiscard]] bool counts_rows(size_t column) const;

  [[nodiscard]] const Records& row() const { return records_; }
  [[nodiscard]] std::string_view text(size_t column) const { return records_.field(column); }
  [[nodiscard]] double number(size_t column);
  /// `advice` ends the error for a value that is not whole.
  [[nodiscard]] int64_t integer(size_t column, std::string_view advice = {});
  /// A number that may end in K, M or B.
  [[nodiscard]] double count(size_t column);

  /// Adds the columns and rows that were not used.
  void account(ReadReport& report) const;

  [[nodiscard]] const TextFile& file() const { return *file_; }
  /// Such as `column "Close"`, or `field 5` where it has no name.
  [[nodiscard]] std::string name_of(size_t column) const;
  [[noreturn]] void fail(const std::string& message) const { records_.fail(message); }
  /// Fails with the column's name and its value in this row.
  [[noreturn]] void reject(size_t column, const std::string& expected) const;
  /// Fails with the cause, the columns that there are, and `example` of the option that settles it.
  [[noreturn]] void ask_for_columns(const std::string& cause, const std::string& example) const;

 private:
  [[nodiscard]] size_t required_width(const Records& record) const;
  [[nodiscard]] bool is_prose(Records record) const;
  [[nodiscard]] bool is_row(const Records& record) const;
  bool find_start(const RowTest& is_first_row, std::optional<Records>& likeliest);
  void start_at(const Records& record, bool is_header);
  [[noreturn]] void fail_without_table(const Records& likeliest);
  void use_header(Fields names);
  void ignore(const Records& record);
  std::optional<double> read_number(size_t column, bool whole, size_t suffix = 0);
  void settle_decimal_mark(size_t column, bool whole);

  TextFile* file_;
  TableShape shape_;
  ColumnChoices choices_;
  DecimalMark mark_;
  Records records_{*file_, ','};
  Records start_ = records_;
  std::optional<Records> above_;
  Header header_;
  size_t width_ = 0;
  std::vector<std::string> roles_;  // of each column
  std::vector<bool> chosen_;        // whether the user gave the column a role
  bool starts_with_row_ = false;
  bool moved_ = false;
  bool names_first_ = false;
  int64_t ignored_rows_ = 0;
  int64_t first_ignored_line_ = 0;
};

}  // namespace hearth::data::detail
