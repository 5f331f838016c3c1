#include <fmt/format.h>
#include <hearth/bench/performance_tracker.hpp>
#include <hearth/detail/atomic_file.hpp>

#include <fstream>

#include "io/json.hpp"

namespace hearth {
namespace {

using c10::str;
using detail::Json;

constexpr const char* kBaselineKey = "hearth.baseline";
constexpr int kVersion = 1;
constexpr uintmax_t kLargestFile = uintmax_t{16} << 20;

bool is_valid(const Figure& f) {
  return f.low >= 0 && f.low <= f.value && f.value <= f.high && std::isfinite(f.high);
}

Figure read_figure(const Json& fields, const std::string& where) {
  const auto number = [&](const char* key) {
    return fields.contains(key) && fields[key].is_number() ? fields[key].get<double>() : NAN;
  };
  const Figure figure{number("value"), number("low"), number("high")};
  TORCH_CHECK(is_valid(figure), where, " needs the numbers 0 <= low <= value <= high");
  return figure;
}

Verdict judge(const Figure& before, const Figure& now, double threshold) {
  if (now.value > before.value * (1 + threshold) && now.low > before.high)
    return Verdict::Regression;
  if (now.value * (1 + threshold) < before.value && now.high < before.low)
    return Verdict::Improvement;
  return Verdict::Same;
}

}  // namespace

Baseline read_baseline(const std::filesystem::path& path) {
  const std::string file = path.string();
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  std::ifstream in;
  if (!error) in.open(path, std::ios::binary);
  TORCH_CHECK(in.is_open(), file, ": cannot open this file");
  TORCH_CHECK(size <= kLargestFile, file,
              ": the file is beyond the limit of 16 MiB for a baseline");
  const Json root = detail::parse_json_object(std::string(std::istreambuf_iterator<char>(in), {}),
                                              file + ": the file");
  TORCH_CHECK(root.contains(kBaselineKey) && root[kBaselineKey].is_number(), file,
              ": not a Hearth baseline");
  TORCH_CHECK(root[kBaselineKey] == kVersion, file, ": the baseline has format version ",
              root[kBaselineKey].dump(), ", and this Hearth reads up to version ", kVersion);
  for (const char* key : {"hardware", "figures"}) {
    TORCH_CHECK(root.contains(key) && root[key].is_object(), file, ": the baseline has no ", key);
  }
  TORCH_CHECK(std::ranges::all_of(root["hardware"], &Json::is_string), file,
              ": the hardware is not a map of strings");
  Baseline baseline;
  root["hardware"].get_to(baseline.hardware);
  for (const auto& [name, fields] : root["figures"].items()) {
    baseline.figures[name] = read_figure(fields, str(file, ": the figure ", Json(name).dump()));
  }
  return baseline;
}

std::string_view to_string(Verdict verdict) {
  constexpr std::array kNames{"same", "regression", "improvement"};
  return kNames.at(static_cast<size_t>(verdict));
}

int BaselineComparison::exit_code() const {
  return std::ranges::count(changes, Verdict::Regression, &FigureChange::verdict) > 0 ? 1 : 0;
}

std::string BaselineComparison::report() const {
  std::string out;
  for (const std::string& warning : warnings) out += fmt::format("Warning: {}\n", warning);
  for (const FigureChange& change : changes) {
    out += fmt::format("{:13}{}: {:.4g} against {:.4g}\n", to_string(change.verdict), change.name,
                       change.current, change.baseline);
  }
  return out;
}

PerformanceTracker::PerformanceTracker(const HardwareManager& hardware) {
  const HardwareInfo& machine = hardware.hardware();
  const auto card =
      std::ranges::find(machine.accelerators, hardware.device(), &AcceleratorInfo::device);
  current_.hardware = {{"cpu", machine.cpu.model},
                       {"instruction_sets", c10::Join(" ", machine.cpu.instruction_sets)},
                       {"device", card != machine.accelerators.end() ? card->name : "cpu"},
                       {"threads", std::to_string(hardware.settings().threads.value)},
                       {"precision", std::string(to_string(hardware.precision()))},
                       {"libtorch", machine.libtorch.version}};
}

void PerformanceTracker::record(const std::string& name, const Statistics& statistics) {
  const Figure figure{statistics.median,
                      std::min(statistics.interval_low, statistics.percentile(25)),
                      std::max(statistics.interval_high, statistics.percentile(75))};
  TORCH_CHECK(is_valid(figure), "PerformanceTracker: ", name, " is negative");
  current_.figures[name] = figure;
}

void PerformanceTracker::record(const std::string& name, double value) {
  record(name, Statistics({value}));
}

void PerformanceTracker::save(const std::filesystem::path& path) const {
  nlohmann::ordered_json root{
      {kBaselineKey, kVersion}, {"hardware", current_.hardware}, {"figures", Json::object()}};
  for (const auto& [name, f] : current_.figures) {
    root["figures"][name] = {{"value", f.value}, {"low", f.low}, {"high", f.high}};
  }
  detail::AtomicFile file(path);
  file.write(root.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  file.commit();
}

BaselineComparison PerformanceTracker::compare(const Baseline& baseline, double threshold) const {
  TORCH_CHECK(threshold >= 0, "PerformanceTracker: the threshold is ", threshold,
              "; expected 0 or more");
  BaselineComparison result;
  for (const auto& [key, now] : current_.hardware) {
    const auto then = baseline.hardware.find(key);
    if (then == baseline.hardware.end() || then->second == now) continue;
    result.warnings.push_back(
        str("the hardware differs: ", key, " was ", then->second, ", and is ", now));
  }
  for (const auto& [name, now] : current_.figures) {
    if (const auto then = baseline.figures.find(name); then != baseline.figures.end()) {
      result.changes.push_back(
          {name, then->second.value, now.value, judge(then->second, now, threshold)});
    } else {
      result.warnings.push_back("the baseline lacks " + name);
    }
  }
  TORCH_CHECK(!result.changes.empty(),
              "the baseline has none of this run's figures, so nothing was compared",
              current_.figures.empty() || baseline.figures.empty()
                  ? ""
                  : c10::str(": it has ", baseline.figures.begin()->first, " where this run has ",
                             current_.figures.begin()->first));
  return result;
}

}  // namespace hearth
