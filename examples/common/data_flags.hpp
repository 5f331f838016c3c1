#pragma once

#include <CLI/CLI.hpp>
#include <hearth/data/text_options.hpp>

namespace example {

template <class Enum>
void add_choice(CLI::App& app, const char* flag, Enum& value,
                const std::map<std::string, Enum>& choices, const char* description) {
  app.add_option_function<std::string>(
         flag, [&value, choices](const std::string& name) { value = choices.at(name); },
         description)
      ->check(CLI::IsMember(choices));
}

inline void add_decimal_mark_flag(CLI::App& app, hearth::data::DecimalMark& mark) {
  using enum hearth::data::DecimalMark;
  add_choice(app, "--decimal-mark", mark, {{"auto", Auto}, {"point", Point}, {"comma", Comma}},
             "For files whose numbers do not show it");
}

inline void add_date_order_flag(CLI::App& app, hearth::data::DateOrder& order) {
  using enum hearth::data::DateOrder;
  add_choice(app, "--date-order", order,
             {{"auto", Auto}, {"dmy", DayFirst}, {"mdy", MonthFirst}, {"ymd", YearFirst}},
             "For files whose dates do not show it");
}

}  // namespace example
