// Node ids and labels, which may be numbers or text.
#pragma once

#include <c10/util/StringUtil.h>

#include <unordered_map>

#include "data/numbers.hpp"
#include "data/table.hpp"

namespace hearth::data::detail {

inline constexpr int64_t kMaxNodes = INT32_MAX;
inline constexpr const char* kTextIdsAdvice = "; the text ids option (--text-ids) takes any ids";

/// Whether the fields from `first` on are 0, 1, 2 and so on, which are pandas' default names.
inline bool counts_columns(const Records& row, size_t first) {
  for (size_t i = first; i < row.fields().size(); ++i) {
    if (plain_number<size_t>(row.field(i)) != i - first) return false;
  }
  return true;
}

/// Numbers texts in the order of their first appearance.
class Names {
 public:
  int64_t add(const Table& table, size_t column) {
    const std::string_view name = table.text(column);
    if (name.empty() || is_spreadsheet_error(name)) table.reject(column, "a name or a number");
    return places_.emplace(name, size()).first->second;
  }

  [[nodiscard]] std::optional<int64_t> find(std::string_view name) const {
    const auto found = places_.find(std::string(name));
    return found == places_.end() ? std::nullopt : std::optional(found->second);
  }

  /// The node that this row names in the column, where these are the ids of the nodes file.
  [[nodiscard]] int64_t node_in(const Table& table, size_t column) const {
    const auto node = find(table.text(column));
    if (!node) table.reject(column, "an id of the nodes file, but it names no node there");
    return *node;
  }

  [[nodiscard]] int64_t size() const { return std::ssize(places_); }

  /// Leaves this empty.
  std::vector<std::string> take() {
    std::vector<std::string> names(places_.size());
    while (!places_.empty()) {
      auto entry = places_.extract(places_.begin());
      names[entry.mapped()] = std::move(entry.key());
    }
    return names;
  }

 private:
  std::unordered_map<std::string, int64_t> places_;
};

/// Whether at least half of the first values in these columns are text. With fewer, a text is more
/// likely a mistake, which must not renumber everything.
inline bool holds_text(const Table& table, const std::vector<size_t>& columns,
                       int64_t rows = 1000) {
  int64_t balance = 0;
  bool any = false;
  table.all_rows(
      [&](const Records& row) {
        for (const size_t column : columns) {
          const std::string_view value = row.field(column);
          if (is_missing(value) || is_spreadsheet_error(value)) continue;
          any = true;
          balance += is_number(value) ? -1 : 1;
        }
        return true;
      },
      rows);
  return any && balance >= 0;
}

inline int64_t id_below(Table& table, size_t column, int64_t limit, std::string_view why,
                        std::string_view advice = {}) {
  const int64_t id = table.integer(column, advice);
  if (id < 0 || id >= limit) table.reject(column, c10::str("0 to ", limit - 1, why));
  return id;
}

}  // namespace hearth::data::detail
