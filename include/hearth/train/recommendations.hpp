#pragma once

#include <hearth/train/train_step.hpp>

namespace hearth {

struct Recommendation {
  std::string topic;   ///< "memory", "threads", "precision" or "slow path"; more may come.
  std::string fact;    ///< What was measured or probed.
  std::string advice;  ///< What to change.
};

/// What holds this model back on this machine; empty if nothing was found. It takes two real steps,
/// restores everything that `TrainingState(step)` holds, and resets the peak memory.
HEARTH_API std::vector<Recommendation> recommend(TrainStep& step,
                                                 const std::function<at::Tensor()>& compute_loss);

}  // namespace hearth
