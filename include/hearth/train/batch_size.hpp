// Finds a batch size by trying.
#pragma once

#include <hearth/train/training_state.hpp>

namespace hearth {

enum class BatchGoal : std::uint8_t {
  Largest,     ///< The largest that fits.
  Throughput,  ///< The smallest within 3% of the most samples a second.
};

struct BatchSizeOptions {
  BatchGoal goal = BatchGoal::Largest;
  int64_t start = 1;
  int64_t max = 65536;
  /// The share to stay below the largest size that fit, if a larger one ran out of memory.
  double margin = 0.1;
};

struct BatchTrial {
  int64_t batch_size = 0;
  bool fits = false;
  double samples_per_second = 0;
};

/// A batch as `accumulation_steps` calls of at most `micro_batch` samples.
struct BatchSplit {
  int64_t micro_batch = 0;
  int64_t accumulation_steps = 0;
};

struct BatchSizeResult {
  int64_t batch_size = 0;  ///< It was really run. With several ranks, the smallest of theirs.
  std::vector<BatchTrial> trials = {};  ///< This rank's, in order.

  /// The fewest calls that make up `wanted` samples, as even as can be. Where the last is shorter,
  /// pass each call's size to `TrainStep` as its weight.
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
/// On the CPU the limit is the manager's budget, or the memory that the system has free if that is
/// less. With several ranks all call it, and each searches alone.
HEARTH_API BatchSizeResult find_batch_size(TrainStep& step,
                                           const std::function<at::Tensor(int64_t)>& compute_loss,
                                           const BatchSizeOptions& options = {});

/// The same for your own loop: `train(size)` takes one whole step, and `state` is what it changes.
/// Ranks search at their own pace, so `train` must exchange nothing: call `loss.backward()`.
HEARTH_API BatchSizeResult find_batch_size(HardwareManager& hardware, TrainingState& state,
                                           const std::function<void(int64_t)>& train,
                                           const BatchSizeOptions& options = {});

/// Whether CUDA, HIP, MPS, their libraries or the CPU ran out of memory.
HEARTH_API bool is_out_of_memory(const std::exception& error);

}  // namespace hearth
