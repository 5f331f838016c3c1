#include "cli/bench/results.hpp"

#include <fmt/format.h>
#include <hearth/device/report.hpp>
#include <nlohmann/json.hpp>

#include <ranges>

#include "device/text.hpp"

namespace hearth::cli {
namespace {

using c10::str;
using Json = nlohmann::ordered_json;

Json workload_json(const WorkloadResult& r) {
  const Statistics& ms = r.step_ms;
  Json result{{"workload", r.name},
              {"batch", r.batch},
              {"parameters", r.parameters},
              {"steps", ms.samples.size()},
              {"step_ms",
               {{"median", ms.median},
                {"mean", ms.mean},
                {"stddev", ms.stddev},
                {"p5", ms.percentile(5)},
                {"p95", ms.percentile(95)},
                {"interval", {ms.interval_low, ms.interval_high}},
                {"outliers", ms.outliers}}},
              {"samples_per_second", r.samples_per_second()},
              {"peak_memory_bytes", r.peak_memory_bytes},
              {"growth_bytes_per_step", r.growth_bytes_per_step},
              {"final_loss", r.losses.back()},
              {"stable", r.stable},
              {"trend", to_string(r.trend)},
              {"findings", Json::array()}};
  for (const StabilityFinding& f : r.findings) {
    result["findings"].push_back({{"kind", to_string(f.kind)},
                                  {"parameter", f.parameter},
                                  {"step", f.step},
                                  {"value", f.value}});
  }
  if (r.score) {
    result["test"] = {{"name", r.score->name},
                      {"value", r.score->value},
                      {"rule", r.score->rule},
                      {"rule_value", r.score->rule_value}};
  }
  return result;
}

}  // namespace

std::vector<std::vector<std::string>> summary_cells(const BenchResults& results) {
  std::vector<std::vector<std::string>> rows{{"workload", "batch", "step ms", "95% interval",
                                              "samples/s", "peak memory", "stable", "loss"}};
  for (const WorkloadResult& r : results.workloads) {
    const Statistics& ms = r.step_ms;
    rows.push_back({r.name, str(r.batch), fmt::format("{:.2f}", ms.median),
                    fmt::format("{:.2f} to {:.2f}", ms.interval_low, ms.interval_high),
                    fmt::format("{:.0f}", r.samples_per_second()),
                    detail::format_bytes(r.peak_memory_bytes), r.stable ? "yes" : "NO",
                    std::string(to_string(r.trend))});
  }
  return rows;
}

std::vector<std::string> remarks(const WorkloadResult& r) {
  constexpr size_t kShown = 3;
  std::vector<std::string> lines;
  if (r.score) {
    lines.push_back(fmt::format("test {} {:.4f}, against {:.4f} for {}", r.score->name,
                                r.score->value, r.score->rule_value, r.score->rule));
  }
  for (const StabilityFinding& f : r.findings | std::views::take(kShown)) {
    lines.push_back(str("step ", f.step, ": ", to_string(f.kind), f.parameter.empty() ? "" : " in ",
                        f.parameter));
  }
  if (r.findings.size() > kShown)
    lines.push_back(str(r.findings.size() - kShown, " more findings"));
  return lines;
}

std::string as_text(const BenchResults& results) {
  const auto rows = summary_cells(results);
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  constexpr size_t kGap = 2;
  std::string out;
  for (const auto& row : rows) {
    out += fmt::format("{:<{}}", row[0], widths[0] + kGap);
    for (size_t i = 1; i < row.size(); ++i) out += fmt::format("{:>{}}", row[i], widths[i] + kGap);
    out += '\n';
  }
  for (const WorkloadResult& r : results.workloads) {
    for (const std::string& line : remarks(r)) out += fmt::format("{}: {}\n", r.name, line);
  }
  if (results.comparison) out += results.comparison->report();
  return out;
}

std::string as_json(const BenchResults& results) {
  // One workload's keys also stand at the top.
  Json root = results.workloads.size() == 1 ? workload_json(results.workloads[0]) : Json::object();
  root["stable"] = std::ranges::all_of(results.workloads, &WorkloadResult::stable);
  root["data"] = results.data;
  root["generated_data"] = results.generated_data;
  for (const WorkloadResult& r : results.workloads) root["workloads"][r.name] = workload_json(r);
  if (results.comparison) {
    root["baseline"] = {{"regression", results.comparison->exit_code() != 0},
                        {"warnings", results.comparison->warnings}};
    for (const FigureChange& c : results.comparison->changes) {
      root["baseline"]["changes"][c.name] = {
          {"baseline", c.baseline}, {"current", c.current}, {"verdict", to_string(c.verdict)}};
    }
  }
  root["hardware"] =
      Json::parse(hardware_report_json(results.hardware.hardware(), results.hardware.settings()));
  return root.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace hearth::cli
