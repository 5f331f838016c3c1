// Finds a batch size by trying.
#pragma once

#include <hearth/train/training_state.hpp>

namespace hearth {

/// Which batch size `find_batch_size` looks for.
enum class BatchGoal : std::uint8_t {
  Largest,     ///< The largest that fits.
  Throughput,  ///< The smallest within 3% of the most samples a second.
};

/// The goal and the bounds of `find_batch_size`.
struct BatchSizeOptions {
  /// `Throughput` times five steps of each size, and so takes longer.
  BatchGoal goal = BatchGoal::Largest;
  int64_t start = 1;    ///< The first size to try. If it does not fit, smaller ones are tried.
  int64_t max = 65536;  ///< No larger size is tried.
  /// The share to stay below the largest size that fit, if a larger one ran out of memory.
  double margin = 0.1;
};

/// One size that the search ran.
struct BatchTrial {
  int64_t batch_size = 0;  ///< The size that your function was called with.
  bool fits = false;       ///< It is false if memory ran out.
  /// The rate of the fastest timed step, or 0 if the size did not fit.
  double samples_per_second = 0;
};

/// A batch as `accumulation_steps` calls of at most `micro_batch` samples.
struct BatchSplit {
  int64_t micro_batch = 0;  ///< Each call takes this many samples, but the last may take fewer.
  int64_t accumulation_steps = 0;  ///< Pass it to `TrainStep` as the option of the same name.
};

/// What `find_batch_size` chose, and what it tried on the way.
struct BatchSizeResult {
  /// This size was really run. With several ranks, it is the smallest of theirs.
  int64_t batch_size = 0;
  std::vector<BatchTrial> trials = {};  ///< This rank's trials, in the order in which they ran.

  /// Returns the fewest calls that make up `wanted` samples, as even as can be. Where the last is
  /// shorter, pass each call's size to `TrainStep` as its weight.
  [[nodiscard]] BatchSplit split(int64_t wanted) const {
    TORCH_CHECK(wanted >= 1 && batch_size >= 1, "split: the wanted batch is ", wanted,
                " and the batch size ", batch_size, "; expected at least 1 each");
    const int64_t calls = (wanted - 1) / batch_size + 1;
    return {(wanted - 1) / calls + 1, calls};
  }
};

/// Doubles the size until memory runs out, then bisects. Each trial takes whole steps on
/// `compute_loss(size)`, so the optimizer's state counts. Afterwards everything that
/// `TrainingState(step)` holds is as before. Throws if not even one sample fits.
///
/// On the CPU a trial may add 80% of the memory that is free in the system, or in the cgroup if
/// that has less. The ranks on a host split that evenly, and the manager's budget holds too. With
/// several ranks all call it, and each searches alone.
HEARTH_API BatchSizeResult find_batch_size(TrainStep& step,
                                           const std::function<at::Tensor(int64_t)>& compute_loss,
                                           const BatchSizeOptions& options = {});

/// Does the same for your own loop: `train(size)` takes one whole step, and `state` is what it
/// changes. Ranks search at their own pace, so `train` must exchange nothing: call
/// `loss.backward()`.
HEARTH_API BatchSizeResult find_batch_size(HardwareManager& hardware, TrainingState& state,
                                           const std::function<void(int64_t)>& train,
                                           const BatchSizeOptions& options = {});

/// Returns whether `error` says that CUDA, HIP, MPS, their libraries or the CPU ran out of memory.
HEARTH_API bool is_out_of_memory(const std::exception& error);

}  // namespace hearth
