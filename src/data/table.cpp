// How a table steps through its rows and reads their values.
#include "data/table.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/numbers.hpp"
#include "data/reading.hpp"

namespace hearth::data::detail {
namespace {

bool is_whole(std::optional<double> value) {
  return value && std::abs(*value) <= 0x1p53 && *value == std::floor(*value);
}

}  // namespace

bool Table::is_row(const Records& record) const {
  const Fields& fields = record.fields();
  const bool named =
      names_first_ && fields.size() == width_ && fields[0].size() > 1 && fields[0][1] != ' ';
  return (named || !record.is_comment()) && fields != header_.names();
}

void Table::ignore(const Records& record) {
  if (ignored_rows_++ == 0) first_ignored_line_ = record.line();
}

bool Table::next() {
  while ((!std::exchange(moved_, true) && starts_with_row_) || records_.next()) {
    if (!is_row(records_)) {
      ignore_row();
      continue;
    }
    const Fields& fields = records_.fields();
    for (size_t extra = width_; extra < fields.size(); ++extra) {
      if (fields[extra].starts_with('#')) break;
      if (fields[extra].empty()) continue;
      if (extra >= header_.names().size()) {
        fail(c10::str("the row has ", fields.size(), " fields; expected ", width_, ", as in line ",
                      start_.line()));
      }
      width_ = extra + 1;  // The header left this column without a name.
    }
    return true;
  }
  return false;
}

bool Table::all_rows(const RowTest& test, int64_t limit) const {
  Records row = start_;
  for (bool more = starts_with_row_ || row.next(); more && limit > 0; more = row.next()) {
    if (!is_row(row)) continue;
    if (!test(row)) return false;
    --limit;
  }
  return true;
}

int64_t Table::row_count() const {
  int64_t rows = 0;
  all_rows([&](const Records& /*row*/) { return ++rows > 0; });
  return rows;
}

bool Table::counts_rows(size_t column) const {
  constexpr int64_t kFewestRows = 3;
  int64_t rows = 0;
  std::optional<int32_t> first;
  const bool counts = all_rows([&](const Records& row) {
    const auto value = plain_number<int32_t>(row.field(column));
    if (!first) first = value;
    return value && *value == *first + rows++;
  });
  return counts && rows >= kFewestRows;
}

void Table::account(ReadReport& report) const {
  const Fields& names = header_.names();
  for (size_t column = 0; column < width_; ++column) {
    if (!roles_[column].empty()) continue;
    const bool named = column < names.size() && !names[column].empty();
    add_once(report.ignored_columns, named ? names[column] : c10::str("column ", column + 1));
  }
  if (report.ignored_rows == 0 && ignored_rows_ > 0)
    report.first_ignored_row = file_->place(first_ignored_line_);
  report.ignored_rows += ignored_rows_;
  if (!file_->encoding_doubt().empty())
    report.warnings.push_back(file_->place() + ": " + file_->encoding_doubt());
}

void Table::reject(size_t column, const std::string& expected) const {
  fail(c10::str(name_of(column), " is ", text(column).empty() ? "empty" : excerpt(text(column)),
                "; expected ", expected));
}

/// Looks through the table for a number that only one convention can read.
void Table::settle_decimal_mark(size_t column, bool whole) {
  const auto leaves_it_open = [&](const Records& row) {
    for (size_t i = 0; i < row.fields().size(); ++i) {
      const auto point = written_number(row.field(i), DecimalMark::Point);
      const auto comma = written_number(row.field(i), DecimalMark::Comma);
      const bool counts = whole && i == column;
      const bool as_point = counts ? is_whole(point) : point.has_value();
      if (as_point == (counts ? is_whole(comma) : comma.has_value())) continue;
      mark_ = as_point ? DecimalMark::Point : DecimalMark::Comma;
      return false;
    }
    return true;
  };
  if (!all_rows(leaves_it_open)) return;
  // Programs write points, and commas between fields go with them.
  const bool has_comma = text(column).find(',') != std::string::npos;
  if (records_.delimiter() != ',' && (records_.delimiter() == ';' || has_comma)) {
    reject(column,
           "something in the file to show whether its mark is for decimals or thousands; "
           "set the decimal mark option (--decimal-mark) to point or comma");
  }
  mark_ = DecimalMark::Point;
}

std::optional<double> Table::read_number(size_t column, bool whole, size_t suffix) {
  const std::string_view field = text(column).substr(0, text(column).size() - suffix);
  if (mark_ == DecimalMark::Auto) {
    const auto point = written_number(field, DecimalMark::Point);
    const auto comma = written_number(field, DecimalMark::Comma);
    if (point == comma) return point;
    if (point && comma) {
      settle_decimal_mark(column, whole);
    } else {
      mark_ = point ? DecimalMark::Point : DecimalMark::Comma;
    }
  }
  return written_number(field, mark_);
}

double Table::number(size_t column) {
  const auto value = read_number(column, /*whole=*/false);
  if (!value) reject(column, "a finite number");
  return *value;
}

double Table::count(size_t column) {
  const size_t thousands =
      text(column).empty() ? std::string::npos : std::string_view("KMB").find(text(column).back());
  if (thousands == std::string::npos) return number(column);
  const double value = read_number(column, /*whole=*/false, /*suffix=*/1).value_or(NAN) *
                       std::pow(1000, thousands + 1);
  if (!std::isfinite(value)) reject(column, "a finite number");
  return std::round(value * 1000) / 1000;
}

int64_t Table::integer(size_t column, std::string_view advice) {
  if (const auto plain = plain_number<int64_t>(text(column))) return *plain;
  const auto value = read_number(column, /*whole=*/true);
  if (!value || !is_whole(value)) reject(column, c10::str("a whole number", advice));
  return static_cast<int64_t>(*value);
}

}  // namespace hearth::data::detail
