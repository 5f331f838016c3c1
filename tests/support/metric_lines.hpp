// Reads what Metrics wrote, with none of its code.
#pragma once

#include <nlohmann/json.hpp>

#include <map>

#include "support/common.hpp"

namespace hearth::testing {

using Series = std::map<int64_t, double>;  // by step

/// By tag. A value that is there twice fails the test.
inline std::map<std::string, Series> read_metrics(const std::filesystem::path& folder,
                                                  const char* name = "metrics.jsonl") {
  std::map<std::string, Series> all;
  std::ifstream file(folder / name);
  for (std::string line; std::getline(file, line);) {
    const auto object = nlohmann::json::parse(line);
    const auto& value = object.at("value");
    const double number =
        value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
    Series& series = all[object.at("tag").get<std::string>()];
    EXPECT_TRUE(series.emplace(object.at("step").get<int64_t>(), number).second) << line;
  }
  return all;
}

inline std::vector<int64_t> steps_of(const Series& series) {
  std::vector<int64_t> steps;
  for (const auto& entry : series) steps.push_back(entry.first);
  return steps;
}

}  // namespace hearth::testing
