#include "train/metric_lines.hpp"

#include <chrono>
#include <cmath>
#include <limits>

#include "io/json.hpp"

namespace hearth::detail {
namespace {

constexpr const char* kMetricsKey = "hearth.metrics";
constexpr int kMetricsVersion = 1;

/// JSON has no numbers for these, so they are the strings that Python and JavaScript convert.
nlohmann::ordered_json json_of(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  return value;
}

double number_in(const Json& value) {
  using Limits = std::numeric_limits<double>;
  if (value == "NaN") return Limits::quiet_NaN();
  if (value == "Infinity") return Limits::infinity();
  if (value == "-Infinity") return -Limits::infinity();
  return value.get<double>();
}

}  // namespace

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void check_metric_tag(const std::string& tag) {
  TORCH_CHECK(!tag.empty(), "Metrics: the tag is empty; expected a name");
  try {
    (void)Json(tag).dump();
  } catch (const Json::type_error&) {
    TORCH_CHECK(false, "Metrics: the tag ",
                Json(tag).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace),
                " is not valid UTF-8");
  }
}

std::string metric_line(const MetricValue& metric) {
  const nlohmann::ordered_json object{{"step", metric.step},
                                      {"tag", metric.tag},
                                      {"value", json_of(metric.value)},
                                      {"time", metric.time},
                                      {kMetricsKey, kMetricsVersion}};
  // In ASCII, since some readers split lines at Unicode's own line breaks too.
  return object.dump(-1, ' ', /*ensure_ascii=*/true) + '\n';
}

std::optional<MetricValue> parse_metric_line(const std::string& line, const std::string& file) {
  Json object;
  try {
    object = parse_json_object(line, file);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  const auto version = object.find(kMetricsKey);
  TORCH_CHECK(version != object.end(), file, ": a line has no \"", kMetricsKey,
              "\", so this is another program's file; choose another folder");
  TORCH_CHECK(*version == kMetricsVersion, file, ": its format has version ", version->dump(),
              ", and this Hearth knows version ", kMetricsVersion);
  try {
    const Json& step = object.at("step");
    if (!step.is_number_integer()) return std::nullopt;
    return MetricValue{step.get<int64_t>(), object.at("tag").get<std::string>(),
                       number_in(object.at("value")), object.at("time").get<double>()};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace hearth::detail
