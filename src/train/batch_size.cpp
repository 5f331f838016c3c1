#include <c10/util/ScopeExit.h>
#include <hearth/train/batch_size.hpp>

#include <chrono>
#include <fstream>

#include "runtime/memory.hpp"
#include "train/rehearsal.hpp"
#include "train/state_part.hpp"

#ifdef __APPLE__
#include <mach/mach.h>
#endif

namespace hearth {
namespace {

/// Takes a step, and returns the batches that it held.
using Step = std::function<int64_t(int64_t)>;

/// Throughputs within 3% of each other count as equal.
constexpr double kNearlyAsFast = 0.97;
constexpr double kClearlyFaster = 1.03;

std::optional<uint64_t> proc_bytes(const char* file, const std::string& field) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(field)) return std::stoull(line.substr(field.size())) * 1024;
  }
  return std::nullopt;
}

/// What the system can hand out without swapping.
std::optional<uint64_t> available_memory() {
#ifdef __APPLE__
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  const auto into = reinterpret_cast<host_info64_t>(&pages);
  if (host_statistics64(mach_host_self(), HOST_VM_INFO64, into, &count) != KERN_SUCCESS)
    return std::nullopt;
  return (uint64_t{pages.free_count} + pages.inactive_count) * vm_kernel_page_size;
#else
  return proc_bytes("/proc/meminfo", "MemAvailable:");
#endif
}

/// The system kills a process that takes too much, so the allocator has to refuse first.
uint64_t safe_cpu_limit(const HardwareManager& hardware) {
  hardware.clear_cache();
  const MemoryStats now = hardware.memory_stats();
  uint64_t free = available_memory().value_or(now.limit);
  if (const auto limit = hardware.hardware().cpu.cgroup_memory_limit) {
    const uint64_t in_use = proc_bytes("/proc/self/status", "VmRSS:").value_or(0);
    free = std::min(free, *limit - std::min(*limit, in_use));
  }
  const uint64_t usable = free / 10 * 8;  // A fifth stays with the system.
  return std::min(now.limit, now.allocated + usable / hardware.hardware().ranks.count);
}

class Search {
 public:
  Search(HardwareManager& hardware, Step step, const BatchSizeOptions& options)
      : hardware_(hardware), step_(std::move(step)), options_(options) {}

  /// 0 if nothing fits.
  int64_t run() {
    const int64_t limit = largest();
    int64_t size = limit;
    if (options_.goal == BatchGoal::Throughput) {
      const double best = best_rate(limit);
      for (const BatchTrial& trial : trials) {
        if (trial.fits && trial.samples_per_second >= kNearlyAsFast * best)
          size = std::min(size, trial.batch_size);
      }
    }
    return size;
  }

  /// Runs the size unless it has run.
  bool fits(int64_t size) {
    const auto known = std::ranges::find(trials, size, &BatchTrial::batch_size);
    if (known != trials.end()) return known->fits;
    BatchTrial trial{size};
    try {
      step_(size);  // After it, the optimizer has its state.
      trial = {size, true, rate(size)};
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
      last_error = error.what();
    }
    hardware_.clear_cache();
    trials.push_back(trial);
    return trial.fits;
  }

  std::vector<BatchTrial> trials;
  std::string last_error;

 private:
  double rate(int64_t size) {
    using Clock = std::chrono::steady_clock;
    const int repeats = options_.goal == BatchGoal::Throughput ? 5 : 1;
    double fastest = 0;
    for (int i = 0; i < repeats; ++i) {
      hardware_.synchronize();
      const auto start = Clock::now();
      const auto samples = static_cast<double>(step_(size) * size);
      hardware_.synchronize();
      fastest =
          std::max(fastest, samples / std::chrono::duration<double>(Clock::now() - start).count());
    }
    return fastest;
  }

  [[nodiscard]] double best_rate(int64_t up_to) const {
    double best = 0;
    for (const BatchTrial& trial : trials) {
      if (trial.batch_size <= up_to) best = std::max(best, trial.samples_per_second);
    }
    return best;
  }

  /// The largest size worth having, less the margin.
  int64_t largest() {
    int64_t good = 0;
    int64_t size = std::min(options_.start, options_.max);
    while (fits(size)) {
      good = size;
      // Three doublings have gained nothing.
      const bool has_levelled_off = options_.goal == BatchGoal::Throughput &&
                                    size / 8 >= options_.start &&
                                    best_rate(size) < kClearlyFaster * best_rate(size / 8);
      if (size == options_.max || has_levelled_off) return good;
      size = size > options_.max / 2 ? options_.max : 2 * size;
    }
    for (int64_t bad = size; bad - good > 1;) {
      const int64_t middle = good + (bad - good) / 2;
      if (fits(middle)) {
        good = middle;
      } else {
        bad = middle;
      }
    }
    return good == 0 ? 0 : with_margin(good, size);
  }

  /// `fitting` less the margin, and below `too_large`. Memory need not rise steadily with the size,
  /// so the answer is tried too, and reduced again until it fits. 0 if not even 1 does.
  int64_t with_margin(int64_t fitting, int64_t too_large) {
    for (int64_t size = fitting;; too_large = size) {
      const auto reduced = static_cast<int64_t>(static_cast<double>(size) * (1 - options_.margin));
      size = std::min(reduced, too_large - 1);
      if (size <= 1) return fits(1) ? 1 : 0;
      if (fits(size)) return size;
    }
  }

  HardwareManager& hardware_;
  Step step_;
  BatchSizeOptions options_;
};

BatchSizeResult search(HardwareManager& hardware, Step step, const BatchSizeOptions& options,
                       Ranks* ranks) {
  TORCH_CHECK(options.start >= 1 && options.max >= 1, "find_batch_size: start is ", options.start,
              " and max is ", options.max, "; expected at least 1 each");
  TORCH_CHECK(options.margin >= 0 && options.margin < 1, "find_batch_size: margin is ",
              options.margin, "; expected a value from 0 up to, but not, 1");
  const bool on_cpu = hardware.device().is_cpu();
  const uint64_t budget = hardware.memory_stats().limit;
  const auto restore = c10::make_scope_exit([&] {
    if (on_cpu) detail::cpu_memory()->set_limit(budget, budget);
  });
  if (on_cpu) detail::cpu_memory()->set_limit(safe_cpu_limit(hardware), budget);

  Search search(hardware, std::move(step), options);
  int64_t size = search.run();
  if (ranks != nullptr) {
    for (const std::string& other : ranks->gather(std::to_string(size))) {
      size = std::min<int64_t>(size, std::stoll(other));
    }
  }
  TORCH_CHECK_WITH(OutOfMemoryError, size > 0, "find_batch_size: not even one sample fits",
                   ranks != nullptr ? " on every rank" : "", ". ",
                   search.last_error.substr(0, search.last_error.find('\n')));
  return {size, std::move(search.trials)};
}

}  // namespace

BatchSizeResult find_batch_size(TrainStep& step,
                                const std::function<at::Tensor(int64_t)>& compute_loss,
                                const BatchSizeOptions& options) {
  BatchSizeResult result;
  Ranks* const ranks = step.ranks();
  const auto window = [&](int64_t size) {
    return detail::short_window(step, [&] { return compute_loss(size); });
  };
  detail::rehearse(
      step, [&](uint64_t /*copies*/) { result = search(step.hardware(), window, options, ranks); });
  return result;
}

BatchSizeResult find_batch_size(HardwareManager& hardware, TrainingState& state,
                                const std::function<void(int64_t)>& train,
                                const BatchSizeOptions& options) {
  BatchSizeResult result;
  const auto once = [&](int64_t size) {
    train(size);
    return 1;
  };
  Ranks* const ranks = state.ranks();
  const detail::Alone alone;
  state.preserve([&] { result = search(hardware, once, options, ranks); });
  return result;
}

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) return true;
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return true;
  const std::string message = detail::message_of(error);
  constexpr std::array kSigns{
      "CUDA out of memory",
      "HIP out of memory",
      "CUDA error: out of memory",
      "HIP error: out of memory",
      "CUDA driver error: out of memory",   // with expandable segments
      "NVML_SUCCESS == r INTERNAL ASSERT",  // On MIG, the allocator fails while it words its error.
      "MPS backend out of memory",
      "_STATUS_ALLOC_FAILED",  // cuBLAS, cuDNN, cuSPARSE and their ROCm counterparts
      "ALLOCATION_FAILED",     // cuDNN 9
      "miopenStatusAllocFailed",
      "DefaultCPUAllocator: can't allocate memory",
      "DefaultCPUAllocator: not enough memory"};
  const auto says = [&](const char* sign) { return message.find(sign) != std::string_view::npos; };
  // The allocator asks NVML only to word that error, so its other NVML assertions mean the same.
  return std::ranges::any_of(kSigns, says) ||
         (says("NVML_SUCCESS ==") && says("CUDACachingAllocator"));
}

}  // namespace hearth
