#include "data/table.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/numbers.hpp"

namespace hearth::data::detail {
namespace {

constexpr int64_t kMaxPreambleLines = 1000;

bool is_whole(std::optional<double> value) {
  return value && std::abs(*value) <= 0x1p53 && *value == std::floor(*value);
}

std::vector<std::string> names_in(const Records& record) {
  std::vector<std::string> names;
  for (const std::string_view field : record.fields()) names.push_back(normalized(field));
  return names;
}

std::optional<size_t> place_in(const std::vector<std::string>& header, const ColumnNames& names) {
  for (const std::string_view name : names) {
    const auto found = std::ranges::find(header, name);
    if (found != header.end()) return found - header.begin();
  }
  return std::nullopt;
}

/// The fields up to the last required column, or 0 if the record lacks one.
size_t required_width(const TableShape& shape, const Records& record) {
  const std::vector<std::string> names = names_in(record);
  size_t width = 0;
  for (const ColumnNames& required : shape.required) {
    const auto place = place_in(names, required);
    if (!place) return 0;
    width = std::max(width, *place + 1);
  }
  return width;
}

/// Cut at its blanks, a title or a comment can hold the right words too. A title has the real
/// header below it, or is too wide for the first row of numbers.
bool is_prose(const TableShape& shape, Records record) {
  if (record.delimiter() != kBlanks) return false;
  if (record.is_comment()) return true;
  const size_t width = required_width(shape, record);
  while (record.next() && record.line() <= kMaxPreambleLines) {
    if (record.is_comment()) continue;
    const auto& fields = record.fields();
    const auto numbers = std::ranges::count_if(fields, has_digit);
    if (2 * numbers > std::ssize(fields)) return fields.size() < width;
    if (required_width(shape, record) > 0) return true;
  }
  return false;
}

}  // namespace

Table::Table(const std::filesystem::path& path, const TableShape& shape, DecimalMark mark)
    : file_(path), mark_(mark) {
  std::vector<Records> readings;
  for (const char delimiter : {'\t', ';', ',', '|', kBlanks}) {
    if (Records records(file_, delimiter); records.next()) readings.push_back(std::move(records));
  }
  if (readings.empty()) file_.fail(0, "the file is empty; expected " + shape.description);
  // The first line that makes sense under any delimiter decides.
  while (!readings.empty()) {
    const auto earliest = std::ranges::min_element(readings, {}, &Records::line);
    if (try_start(shape, *earliest)) return;
    if (earliest->line() > kMaxPreambleLines || !earliest->next()) readings.erase(earliest);
  }
  file_.fail(0, "found no table; expected " + shape.description);
}

bool Table::try_start(const TableShape& shape, const Records& candidate) {
  if (required_width(shape, candidate) > 0 && !is_prose(shape, candidate)) {
    header_ = candidate.fields();
    names_ = names_in(candidate);
  } else if (shape.is_first_row && !candidate.is_comment() &&
             shape.is_first_row(candidate.fields())) {
    on_first_row_ = true;
  } else {
    return false;
  }
  start_ = records_ = candidate;
  width_ = candidate.fields().size();
  while (candidate.fields()[width_ - 1].empty()) --width_;
  return true;
}

std::optional<size_t> Table::find(const ColumnNames& names) const {
  return place_in(names_, names);
}

std::optional<size_t> Table::find_starting(std::string_view prefix) const {
  const auto found =
      std::ranges::find_if(names_, [&](const auto& name) { return name.starts_with(prefix); });
  return found != names_.end() ? std::optional<size_t>(found - names_.begin()) : std::nullopt;
}

size_t Table::column(const ColumnNames& names) const {
  const size_t place = find(names).value();
  if (std::ranges::count(names_, names_[place]) > 1) {
    start_.fail("several columns are named " + excerpt(header_[place]) +
                "; save each table, or each symbol, in a file of its own");
  }
  return place;
}

std::optional<Records> Table::above() const {
  std::optional<Records> last;
  for (Records top(file_, start_.delimiter()); top.next() && top.line() < start_.line();) {
    if (!top.is_comment()) last = top;
  }
  return last;
}

bool Table::is_total() const {
  const std::string word =
      normalized(*std::ranges::find(records_.fields(), false, &std::string_view::empty));
  return word.starts_with("total") || word == "grandtotal" || word == "sum" || word == "average";
}

bool Table::next(bool names_first) {
  while (std::exchange(on_first_row_, false) || records_.next()) {
    const auto& fields = records_.fields();
    const bool named = names_first && fields.size() == width_ && !fields[0].starts_with("# ");
    if ((records_.is_comment() && !named) || fields == header_) continue;
    for (size_t extra = std::max(width_, header_.size()); extra < fields.size(); ++extra) {
      if (fields[extra].starts_with('#')) break;
      if (fields[extra].empty()) continue;
      fail(c10::str("the row has ", fields.size(), " fields; expected ", width_, ", as in line ",
                    start_.line()));
    }
    return true;
  }
  return false;
}

std::string_view Table::text(size_t column) const {
  return column < records_.fields().size() ? records_.fields()[column] : std::string_view();
}

void Table::reject(size_t column, const std::string& expected) const {
  const std::string name = column < header_.size() ? "column " + excerpt(header_[column])
                                                   : c10::str("field ", column + 1);
  fail(c10::str(name, " is ", text(column).empty() ? "empty" : excerpt(text(column)), "; expected ",
                expected));
}

/// Looks through the table for a number that only one convention can read.
void Table::settle_decimal_mark(size_t column, bool whole) {
  Records scan = start_;
  do {
    for (size_t i = 0; i < scan.fields().size(); ++i) {
      const auto point = written_number(scan.fields()[i], DecimalMark::Point);
      const auto comma = written_number(scan.fields()[i], DecimalMark::Comma);
      const bool counts = whole && i == column;
      const bool as_point = counts ? is_whole(point) : point.has_value();
      if (as_point == (counts ? is_whole(comma) : comma.has_value())) continue;
      mark_ = as_point ? DecimalMark::Point : DecimalMark::Comma;
      return;
    }
  } while (scan.next());
  // Programs write points, and commas between fields go with them.
  const bool has_comma = text(column).find(',') != std::string::npos;
  if (records_.delimiter() != ',' && (records_.delimiter() == ';' || has_comma)) {
    reject(column,
           "something in the file to show whether its mark is for decimals or thousands; "
           "set the decimal mark option to point or comma");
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

int64_t Table::integer(size_t column) {
  if (const auto plain = plain_number<int64_t>(text(column))) return *plain;
  const auto value = read_number(column, /*whole=*/true);
  if (!value || !is_whole(value)) reject(column, "a whole number");
  return static_cast<int64_t>(*value);
}

}  // namespace hearth::data::detail
