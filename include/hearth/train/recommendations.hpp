#pragma once

#include <hearth/train/train_step.hpp>

namespace hearth {

/// One thing that holds a model back, as `recommend` found it.
struct Recommendation {
  std::string topic;   ///< It is "memory", "threads", "precision" or "slow path". More may come.
  std::string fact;    ///< What was measured or probed.
  std::string advice;  ///< What to change.
};

/// Returns what holds this model back on this machine, which may be nothing. It takes two real
/// steps, restores everything that `TrainingState(step)` holds, and resets the peak memory.
HEARTH_API std::vector<Recommendation> recommend(TrainStep& step,
                                                 const std::function<at::Tensor()>& compute_loss);

}  // namespace hearth
