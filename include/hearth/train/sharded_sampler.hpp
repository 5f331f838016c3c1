#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth {

struct ShardedSamplerOptions {
  int64_t global_batch_size = 1;  ///< Of all ranks together.
  bool shuffle = true;            ///< Anew in each epoch.
  uint64_t seed = 0;              ///< The same on all ranks.
  bool drop_last = false;         ///< Leaves out an epoch's last batch if it is short.
  int rank = 0;
  int world_size = 1;
};

/// Says which samples each step trains on. That follows from the step's number alone, so the number
/// is the whole data position, and a run can resume on any number of ranks. It takes no memory.
///
/// An epoch holds every sample once. All ranks get the same number of batches, and their shares of
/// one differ by at most one sample. A share can be empty; `TrainStep` takes that as weight 0.
class HEARTH_API ShardedSampler {
 public:
  ShardedSampler(int64_t samples, const ShardedSamplerOptions& options);

  [[nodiscard]] int64_t steps_per_epoch() const;

  /// This rank's samples for a step, counted from 0 across epochs: int64, on the CPU.
  [[nodiscard]] at::Tensor indices(int64_t step) const;

 private:
  int64_t samples_;
  ShardedSamplerOptions options_;
};

}  // namespace hearth
