// Real steps that leave no trace.
#pragma once

#include <c10/util/ScopeExit.h>
#include <hearth/train/training_state.hpp>

#include "train/step_access.hpp"

namespace hearth::detail {

/// Calls `trial` with the step cut off from other ranks, and then restores everything.
inline void rehearse(TrainStep& step, const std::function<void()>& trial) {
  TrainingState(step).preserve([&] {
    Replicas* const replicas = std::exchange(StepAccess::replicas(step), nullptr);
    const auto reconnect = c10::make_scope_exit([&] { StepAccess::replicas(step) = replicas; });
    // A high scale would skip the first steps, and with them the optimizer's work and state.
    step.scaler().set_state({.scale = step.scaler().options().min_scale});
    trial();
  });
}

/// One step of the optimizer. With accumulation it takes two calls, since the second holds the
/// first one's gradients. Returns the number of calls.
inline int64_t short_window(TrainStep& step, const std::function<at::Tensor()>& compute_loss) {
  StepAccess::drop_window(step);
  const int64_t calls = std::min<int64_t>(step.options().accumulation_steps, 2);
  for (int64_t i = 0; i < calls; ++i) step(compute_loss);
  step.flush();
  return calls;
}

}  // namespace hearth::detail
