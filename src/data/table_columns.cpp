// How a table finds its start, and the column of each role.
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <tuple>

#include "data/numbers.hpp"
#include "data/table.hpp"

namespace hearth::data::detail {
namespace {

using c10::str;

constexpr int64_t kMaxPreambleLines = 1000;

/// Greater for a record that is more like a header, in any language.
auto likeness_to_header(const Records& record) {
  const Fields& fields = record.fields();
  Records below = record;
  const bool heads_rows =
      fields.size() > 1 && below.next_data() && below.fields().size() == fields.size();
  const auto words = std::ranges::count_if(fields, [](const auto& f) { return !has_digit(f); });
  return std::tuple(heads_rows, fields.size() > 1 && record.delimiter() != kBlanks, words > 1);
}

}  // namespace

Table::Table(TextFile& file, TableShape shape, const ColumnChoices& choices, DecimalMark mark)
    : file_(&file), shape_(std::move(shape)), mark_(mark) {
  for (const Role& role : shape_.roles) {
    if (const auto choice = choices.find(role.name); choice != choices.end())
      choices_.insert(*choice);
  }
  if (!Records(file, kBlanks).next())
    file.fail(0, "the file is empty; expected " + shape_.description);
  if (shape_.first_row_tests.empty()) shape_.first_row_tests.emplace_back();
  std::optional<Records> likeliest;
  for (const RowTest& test : shape_.first_row_tests) {
    if (find_start(test, likeliest)) return;
  }
  fail_without_table(likeliest.value_or(records_));
}

/// The fields up to the last required column, or 0 if the record is no header.
size_t Table::required_width(const Records& record) const {
  const Header header(record.fields());
  size_t width = 0;
  bool named = false;
  for (const Role& role : shape_.roles) {
    if (!role.required) continue;
    const auto position = chosen_position(choices_, role.name);
    const auto columns =
        is_chosen(role) && !position ? header.chosen(choices_.at(role.name)) : header.usual(role);
    if (columns.empty() && !position) return 0;
    named = named || !columns.empty();
    width = std::max(width, 1 + (position ? *position : columns[0]));
  }
  return named ? width : 0;
}

/// Cut at its blanks, a title or a comment can hold the right words too. A title has the real
/// header below it, or is too wide for the first row of numbers.
bool Table::is_prose(Records record) const {
  if (record.delimiter() != kBlanks) return false;
  if (record.is_comment()) return true;
  const size_t width = required_width(record);
  while (record.next_data() && record.line() <= kMaxPreambleLines) {
    const Fields& fields = record.fields();
    const auto numbers = std::ranges::count_if(fields, has_digit);
    if (2 * numbers > std::ssize(fields)) return fields.size() < width;
    if (required_width(record) > 0) return true;
  }
  return false;
}

/// The first line that makes sense under any delimiter decides.
bool Table::find_start(const RowTest& is_first_row, std::optional<Records>& likeliest) {
  std::vector<Records> readings;
  for (const char delimiter : {'\t', ';', ',', '|', kBlanks}) {
    if (Records records(*file_, delimiter); records.next()) readings.push_back(std::move(records));
  }
  std::optional<decltype(likeness_to_header(records_))> best;
  while (!readings.empty()) {
    const auto record = std::ranges::min_element(readings, {}, &Records::line);
    const bool is_header = required_width(*record) > 0 && !is_prose(*record);
    if (is_header || (is_first_row && !record->is_comment() && is_first_row(*record))) {
      start_at(*record, is_header);
      return true;
    }
    if (const auto likeness = likeness_to_header(*record); likeness > best) {
      best = likeness;
      likeliest = *record;
    }
    if (record->line() > kMaxPreambleLines || !record->next()) readings.erase(record);
  }
  return false;
}

void Table::fail_without_table(const Records& likeliest) {
  start_at(likeliest, /*is_header=*/true);
  for (const Role& role : shape_.roles) {
    if (is_chosen(role)) claim(role);  // A mistyped name is the likelier cause.
  }
  std::vector<std::string> wanted;
  for (const Role& role : shape_.roles) {
    if (role.required && !is_chosen(role) && header_.usual(role).empty())
      wanted.push_back(role.name + "=NAME");
  }
  const std::string cause =
      "found no table in the first 1,000 lines; expected " + shape_.description;
  if (wanted.empty()) file_->fail(0, cause);
  ask_for_columns(cause, c10::Join(",", wanted));
}

void Table::start_at(const Records& record, bool is_header) {
  start_ = records_ = record;
  starts_with_row_ = !is_header;
  width_ = record.fields().size();
  while (record.fields()[width_ - 1].empty()) --width_;
  for (Records top(*file_, record.delimiter()); top.next() && top.line() < record.line();) {
    ignore(top);
    if (!top.is_comment()) above_ = top;
  }
  use_header(is_header ? record.fields() : Fields());
  // R's header has no field for the numbers of the rows.
  const auto is_one_longer = [&](const Records& row) {
    return row.fields().size() == record.fields().size() + 1 && !row.fields().back().empty() &&
           !row.fields().back().starts_with('#');
  };
  if (is_header && all_rows(is_one_longer) && counts_rows(0)) {
    Fields names = record.fields();
    names.insert(names.begin(), "");
    ++width_;
    use_header(names);
  }
}

std::vector<Records> Table::all_above() const {
  std::vector<Records> records;
  for (Records top(*file_, start_.delimiter()); top.next_data() && top.line() < start_.line();)
    records.push_back(top);
  return records;
}

void Table::promote_first_row() {
  starts_with_row_ = false;
  use_header(start_.fields());
}

void Table::adopt_header() {
  --ignored_rows_;
  use_header(above_.value().fields());
}

void Table::use_header(Fields names) {
  header_ = Header(std::move(names));
  roles_.assign(std::max(width_, header_.names().size()), {});
  chosen_.assign(roles_.size(), false);
  for (const auto& choice : choices_) {
    for (const size_t column : header_.chosen(choice.second)) {
      if (column < chosen_.size()) chosen_[column] = true;
    }
  }
}

std::optional<size_t> Table::claim(const Role& role, std::optional<size_t> otherwise) {
  std::vector<size_t> columns = header_.usual(role, chosen_);
  if (is_chosen(role)) {
    const std::string& choice = choices_.at(role.name);
    columns = header_.chosen(choice);
    if (!choice.empty() && (columns.empty() || columns[0] >= roles_.size()))
      ask_for_columns(str("there is no column ", excerpt(choice)), role.name + "=NAME");
  } else if (columns.empty() && otherwise && is_free(*otherwise)) {
    columns = {*otherwise};
  }
  if (columns.empty()) return std::nullopt;
  const size_t first = columns[0];
  for (const size_t other : columns) {
    const auto agree = [&](const Records& row) {
      return row.field(first) == row.field(other) ||
             (role.same != nullptr && role.same(row.field(first), row.field(other)));
    };
    if (other == first || all_rows(agree)) continue;
    const bool twins = header_.names()[first] == header_.names()[other];
    ask_for_columns(twins ? str("several columns are named ", excerpt(header_.names()[first]),
                                ", as in tables that were saved side by side")
                          : str(name_of(first), " and ", name_of(other), " could both be the ",
                                role.name, ", and they differ"),
                    str(role.name, '=', first + 1, " or ", role.name, '=', other + 1));
  }
  if (!roles_[first].empty()) {
    ask_for_columns(
        str(name_of(first), " cannot be both the ", roles_[first], " and the ", role.name),
        role.name + "=NAME");
  }
  roles_[first] = role.name;
  return first;
}

size_t Table::require(const Role& role, std::optional<size_t> otherwise) {
  const auto column = claim(role, otherwise);
  if (!column) ask_for_columns(str("there is no ", role.name, " column"), role.name + "=NAME");
  return *column;
}

std::string Table::name_of(size_t column) const {
  const Fields& names = header_.names();
  return column < names.size() && !names[column].empty() ? "column " + excerpt(names[column])
                                                         : str("field ", column + 1);
}

void Table::ask_for_columns(const std::string& cause, const std::string& example) const {
  constexpr size_t kShown = 40;
  const Records& top =
      starts_with_row_ && above_ && above_->fields().size() >= width_ ? *above_ : start_;
  std::vector<std::string> shown;
  for (const std::string& name : top.fields()) {
    if (shown.size() < kShown) shown.push_back(excerpt(name));
  }
  top.fail(str(cause, ". The columns are ", c10::Join(", ", shown),
               top.fields().size() > kShown ? " and more" : "",
               ". Choose by name or by position with the columns option, as in --columns ",
               example));
}

}  // namespace hearth::data::detail
