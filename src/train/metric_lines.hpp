// The lines of metrics.jsonl. docs/formats.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace hearth::detail {

struct MetricValue {
  int64_t step;
  std::string tag;
  double value;
  double time;  ///< Seconds since 1970.
};

double seconds_since_1970();

/// Throws unless both formats can hold the tag.
void check_metric_tag(const std::string& tag);

/// With its line break.
std::string metric_line(const MetricValue& metric);

/// Empty for a damaged line. Throws for JSON of another kind or version, naming `file`.
std::optional<MetricValue> parse_metric_line(const std::string& line, const std::string& file);

}  // namespace hearth::detail
