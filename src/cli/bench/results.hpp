// What `hearth bench` found, and its three forms.
#pragma once

#include <hearth/bench/performance_tracker.hpp>
#include <hearth/bench/stability.hpp>

#include "cli/workloads/workload.hpp"

namespace hearth::cli {

struct WorkloadResult {
  std::string name;
  int64_t batch = 0;
  int64_t parameters = 0;
  Statistics step_ms = {};
  std::vector<double> losses = {};  ///< Of the timed steps, like the next.
  std::vector<double> peak_bytes = {};
  uint64_t peak_memory_bytes = 0;
  double growth_bytes_per_step = 0;
  bool stable = true;
  LossTrend trend = LossTrend::Unknown;
  std::vector<StabilityFinding> findings = {};
  std::optional<workloads::Score> score = {};

  /// By the mean, since some workloads do more in every few steps.
  [[nodiscard]] double samples_per_second() const {
    return 1000 * static_cast<double>(batch) / step_ms.mean;
  }
};

struct BenchResults {
  const HardwareManager& hardware;
  std::string data = {};  ///< For people to read.
  bool generated_data = true;
  std::vector<WorkloadResult> workloads = {};
  std::optional<BaselineComparison> comparison = {};
};

/// The cells of the summary, with the header first.
std::vector<std::vector<std::string>> summary_cells(const BenchResults& results);

/// Sentences on a workload's score and its troubles.
std::vector<std::string> remarks(const WorkloadResult& result);

std::string as_text(const BenchResults& results);
std::string as_json(const BenchResults& results);
std::string as_html(const BenchResults& results);

}  // namespace hearth::cli
