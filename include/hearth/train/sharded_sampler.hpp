#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth {

/// The options of `ShardedSampler`. All but `rank` must be the same on all ranks.
struct ShardedSamplerOptions {
  int64_t global_batch_size = 1;  ///< The samples of one step, on all ranks together.
  bool shuffle = true;            ///< Whether each epoch has a new random order.
  uint64_t seed = 0;              ///< It decides the order of every epoch.
  bool drop_last = false;         ///< Leaves out an epoch's last batch if it is short.
  int rank = 0;                   ///< The rank whose share is wanted, from 0 to `world_size - 1`.
  int world_size = 1;             ///< The number of ranks that share each batch.
};

/// Says which samples each step trains on. That follows from the step's number alone, so the number
/// is the whole data position, and a run can resume on any number of ranks. It takes no memory.
///
/// An epoch holds every sample once. All ranks get the same number of batches, and their shares of
/// one differ by at most one sample. A share can be empty; `TrainStep` takes that as weight 0.
class HEARTH_API ShardedSampler {
 public:
  /// Samples the indices from 0 to `samples - 1`. Throws if an option is out of range, or if there
  /// would be no batch.
  ShardedSampler(int64_t samples, const ShardedSamplerOptions& options);

  /// Returns the number of batches in an epoch. A short last one counts, unless `drop_last` is on.
  [[nodiscard]] int64_t steps_per_epoch() const;

  /// Returns this rank's samples for a step, counted from 0 across epochs: int64, on the CPU.
  [[nodiscard]] at::Tensor indices(int64_t step) const;

 private:
  int64_t samples_;
  ShardedSamplerOptions options_;
};

}  // namespace hearth
