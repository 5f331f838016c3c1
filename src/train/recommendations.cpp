#include <ATen/Parallel.h>
#include <hearth/ops/path.hpp>
#include <hearth/train/batch_size.hpp>
#include <hearth/train/recommendations.hpp>

#include <set>

#include "device/text.hpp"
#include "train/rehearsal.hpp"

namespace hearth {
namespace {

using c10::str;
using detail::format_bytes;

struct Measured {
  bool out_of_memory = false;
  uint64_t peak = 0;
  std::vector<PathReport> paths;
};

Measured measure(TrainStep& step, const std::function<at::Tensor()>& compute_loss) {
  const HardwareManager& hardware = step.hardware();
  Measured measured;
  detail::rehearse(step, [&](uint64_t copies) {
    const PathRecorder recorder;
    hardware.reset_peak_memory();
    try {
      for (int i = 0; i < 2; ++i) detail::short_window(step, compute_loss);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
      measured.out_of_memory = true;
    }
    measured.peak = hardware.memory_stats().peak - copies;
    measured.paths = recorder.reports();
  });
  return measured;
}

void check_memory(const HardwareManager& hardware, const Measured& measured,
                  std::vector<Recommendation>& found) {
  const uint64_t limit = hardware.memory_stats().limit;
  if (!measured.out_of_memory && measured.peak < limit / 100 * 85) return;
  found.push_back(
      {"memory",
       measured.out_of_memory
           ? "a step does not fit in " + format_bytes(limit)
           : str("a step takes ", format_bytes(measured.peak), " of ", format_bytes(limit)),
       str(hardware.settings().gradient_checkpointing.value ? ""
                                                            : "turn on gradient_checkpointing, or ",
           "split the batch with accumulation_steps")});
}

void check_threads(const HardwareInfo& machine, std::vector<Recommendation>& found) {
  const int cpus = detail::usable_cpus(machine);
  if (at::get_num_threads() <= cpus) return;
  found.push_back({"threads",
                   str(at::get_num_threads(), " threads share ", cpus, " usable processor(s)"),
                   "leave threads unset, so that the manager chooses"});
}

void check_precision(const HardwareManager& hardware, std::vector<Recommendation>& found) {
  NativePrecisions native = native_precisions(hardware.hardware().cpu);
  for (const AcceleratorInfo& card : hardware.hardware().accelerators) {
    if (card.device() == hardware.device()) native = native_precisions(card);
  }
  if (detail::is_native(hardware.precision(), native)) return;
  found.push_back({"precision",
                   str(to_string(hardware.precision()), " is emulated on ", hardware.device()),
                   "use Precision::Auto"});
}

void check_paths(const std::vector<PathReport>& paths, std::vector<Recommendation>& found) {
  std::set<std::string> seen;
  for (const PathReport& report : paths) {
    const std::string fact = report.op + " ran on its composite path: " + report.detail;
    if (report.path == Path::Composite && seen.insert(fact).second) {
      found.push_back({"slow path", fact, "remove that cause, so that the fused kernel runs"});
    }
  }
}

}  // namespace

std::vector<Recommendation> recommend(TrainStep& step,
                                      const std::function<at::Tensor()>& compute_loss) {
  const Measured measured = measure(step, compute_loss);
  std::vector<Recommendation> found;
  check_memory(step.hardware(), measured, found);
  check_threads(step.hardware().hardware(), found);
  check_precision(step.hardware(), found);
  check_paths(measured.paths, found);
  return found;
}

}  // namespace hearth
