// Which column of a table plays which role.
#pragma once

#include <hearth/data/text_options.hpp>

#include <array>

#include "data/text_file.hpp"

namespace hearth::data::detail {

struct Role {
  std::string name;  ///< As the columns option spells it.
  /// Normalised names in groups, of which the first with a match counts. A * at either end stands
  /// for any text.
  std::vector<std::vector<std::string_view>> names;
  bool required = false;
  /// Whether two spellings mean the same, for a role that two columns claim.
  bool (*same)(std::string_view, std::string_view) = nullptr;
};

/// Throws unless each choice is for one of these roles.
void check_roles(const ColumnChoices& choices, const std::vector<Role>& roles);

/// The position, from 0, of a column that was chosen by its number.
std::optional<size_t> chosen_position(const ColumnChoices& choices, const std::string& role);

class Header {
 public:
  Header() = default;
  explicit Header(Fields names);

  [[nodiscard]] const Fields& names() const { return names_; }
  /// The columns that a user means by `choice`.
  [[nodiscard]] std::vector<size_t> chosen(const std::string& choice) const;
  /// The columns with the best of the role's usual names, apart from those that are `taken`.
  [[nodiscard]] std::vector<size_t> usual(const Role& role,
                                          const std::vector<bool>& taken = {}) const;

 private:
  Fields names_;
  /// Normalised: whole, and then without an ordinal or a unit, as in "4a. close (USD)".
  std::array<Fields, 2> keys_;
};

}  // namespace hearth::data::detail
