#include "data/header.hpp"

#include <c10/util/Exception.h>
#include <unicode/stringoptions.h>
#include <unicode/unistr.h>

#include <algorithm>

#include "data/numbers.hpp"

namespace hearth::data::detail {
namespace {

std::string_view without_ornaments(std::string_view name) {
  const size_t dot = name.find(". ");
  if (dot != std::string_view::npos && has_digit(name.substr(0, 1))) name.remove_prefix(dot);
  return name.substr(0, name.find_first_of("(["));
}

bool matches(std::string_view key, std::string_view pattern) {
  const bool any_start = pattern.starts_with('*');
  const bool any_end = pattern.ends_with('*');
  pattern.remove_prefix(any_start ? 1 : 0);
  pattern.remove_suffix(any_end ? 1 : 0);
  if (any_start)
    return any_end ? key.find(pattern) != std::string_view::npos : key.ends_with(pattern);
  return any_end ? key.starts_with(pattern) : key == pattern;
}

template <class Test>
std::vector<size_t> columns_where(size_t count, const Test& test) {
  std::vector<size_t> columns;
  for (size_t column = 0; column < count; ++column) {
    if (test(column)) columns.push_back(column);
  }
  return columns;
}

}  // namespace

void check_roles(const ColumnChoices& choices, const std::vector<Role>& roles) {
  std::vector<std::string> names;
  for (const Role& role : roles) {
    if (std::ranges::count(names, role.name) == 0) names.push_back(role.name);
  }
  for (const auto& [name, column] : choices) {
    const auto role = std::ranges::find(roles, name, &Role::name);
    TORCH_CHECK(role != roles.end(), "the columns option (--columns) has the role ", excerpt(name),
                "; expected one of ", c10::Join(", ", names));
    TORCH_CHECK(!column.empty() || !role->required, "the columns option (--columns) gives ", name,
                " no column, but it needs one");
    TORCH_CHECK(plain_number<size_t>(column) != size_t{0}, "the columns option (--columns) gives ",
                name, " the position 0; the first column is 1");
  }
}

std::optional<size_t> chosen_position(const ColumnChoices& choices, const std::string& role) {
  const auto choice = choices.find(role);
  const auto number = choice == choices.end() ? std::nullopt : plain_number<size_t>(choice->second);
  return number ? std::optional(*number - 1) : std::nullopt;
}

Header::Header(Fields names) : names_(std::move(names)) {
  for (const std::string& name : names_) {
    keys_[0].push_back(normalized(name));
    keys_[1].push_back(normalized(without_ornaments(name)));
  }
}

std::vector<size_t> Header::chosen(const std::string& choice) const {
  if (choice.empty()) return {};
  if (const auto number = plain_number<size_t>(choice)) return {*number - 1};
  auto exact = columns_where(names_.size(), [&](size_t i) { return names_[i] == choice; });
  if (!exact.empty()) return exact;
  const auto wanted = icu::UnicodeString::fromUTF8(choice).trim();
  return columns_where(names_.size(), [&](size_t i) {
    return icu::UnicodeString::fromUTF8(names_[i]).caseCompare(wanted, U_FOLD_CASE_DEFAULT) == 0;
  });
}

std::vector<size_t> Header::usual(const Role& role, const std::vector<bool>& taken) const {
  for (const auto& group : role.names) {
    for (const Fields& keys : keys_) {
      auto found = columns_where(keys.size(), [&](size_t i) {
        return (taken.empty() || !taken[i]) &&
               std::ranges::any_of(group, [&](auto name) { return matches(keys[i], name); });
      });
      if (!found.empty()) return found;
    }
  }
  return {};
}

}  // namespace hearth::data::detail
