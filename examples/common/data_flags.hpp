#pragma once

#include <CLI/CLI.hpp>
#include <hearth/data/graph_files.hpp>
#include <hearth/data/market_files.hpp>

namespace example {

template <class Enum>
void add_choice(CLI::App& app, const char* flag, Enum& value,
                const std::map<std::string, Enum>& choices, const char* description) {
  app.add_option_function<std::string>(
         flag, [&value, choices](const std::string& name) { value = choices.at(name); },
         description)
      ->check(CLI::IsMember(choices));
}

inline void add_encoding_flag(CLI::App& app, std::string& encoding) {
  app.add_option("--encoding", encoding,
                 "Of text files that are not Unicode, such as windows-1252");
}

/// From the pieces between the commas of "open=Erster,close=Schluss". A name may hold commas too.
inline hearth::data::ColumnChoices to_column_choices(const std::vector<std::string>& pieces) {
  hearth::data::ColumnChoices choices;
  std::string* name = nullptr;
  for (const std::string& piece : pieces) {
    const size_t equals = piece.find('=');
    if (equals == std::string::npos) {
      if (name == nullptr)
        throw CLI::ValidationError("--columns", "expected ROLE=NAME, not " + piece);
      *name += ',' + piece;
      continue;
    }
    const size_t start = piece.find_first_not_of(' ');
    const std::string role = piece.substr(start, equals - start);
    if (choices.contains(role)) throw CLI::ValidationError("--columns", role + " is given twice");
    name = &(choices[role] = piece.substr(equals + 1));
  }
  return choices;
}

/// For `MarketOptions` and `NodeDatasetOptions`.
template <class Options>
void add_table_flags(CLI::App& app, Options& options, const std::string& roles) {
  app.add_option_function<std::vector<std::string>>(
         "--columns",
         [&options](const auto& pieces) { options.columns = to_column_choices(pieces); },
         "Which column plays a role, by its name or its position from 1. The roles are " + roles)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("ROLE=NAME,...");
  add_encoding_flag(app, options.encoding);
  using enum hearth::data::DecimalMark;
  add_choice(app, "--decimal-mark", options.decimal_mark,
             {{"auto", Auto}, {"point", Point}, {"comma", Comma}},
             "For files whose numbers do not show it");
}

inline constexpr const char* kBarRoles = "date, time, open, high, low, close, volume and symbol";
inline constexpr const char* kGraphRoles =
    "source, target, weight, direction, id, label, split and feature-id";

inline void add_bar_flags(CLI::App& app, hearth::data::MarketOptions& options) {
  using enum hearth::data::DateOrder;
  add_choice(app, "--date-order", options.date_order,
             {{"auto", Auto}, {"dmy", DayFirst}, {"mdy", MonthFirst}, {"ymd", YearFirst}},
             "For files whose dates do not show it");
  app.add_option("--symbol-name", options.symbol, "The symbol of all bars in tables");
  app.add_option("--symbol-pattern", options.symbol_pattern,
                 "A regular expression that finds the symbol in each table's file name");
}

inline void add_edge_flags(CLI::App& app, hearth::data::NodeDatasetOptions& options) {
  using enum hearth::data::EdgeDirection;
  auto* undirected = app.add_flag_callback(
      "--undirected", [&options] { options.direction = Undirected; },
      "Add each edge's reverse, where it is missing");
  app.add_flag_callback(
         "--directed", [&options] { options.direction = Directed; },
         "Add none, even if the file says that it is undirected")
      ->excludes(undirected);
  app.add_flag("--text-ids", options.text_ids, "Take node ids as text, even if most are numbers");
}

inline void add_market_flags(CLI::App& app, hearth::data::MarketOptions& options) {
  add_table_flags(app, options, kBarRoles);
  add_bar_flags(app, options);
}

inline void add_graph_flags(CLI::App& app, hearth::data::NodeDatasetOptions& options) {
  add_table_flags(app, options, kGraphRoles);
  add_edge_flags(app, options);
}

}  // namespace example
