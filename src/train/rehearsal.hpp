// Real steps that leave no trace.
#pragma once

#include <c10/util/ScopeExit.h>
#include <hearth/train/training_state.hpp>

#include "train/step_access.hpp"

namespace hearth::detail {

/// Calls `trial` with the step cut off from other ranks and from a validator, and then restores
/// everything. It is told the bytes that the copies for that take on the device.
inline void rehearse(TrainStep& step, const std::function<void(uint64_t)>& trial) {
  const uint64_t before = step.hardware().memory_stats().allocated;
  TrainingState(step).preserve([&] {
    Replicas* const replicas = std::exchange(StepAccess::replicas(step), nullptr);
    const auto observer = std::exchange(StepAccess::observer(step), nullptr);
    const int64_t window = step.options().accumulation_steps;
    const auto reconnect = c10::make_scope_exit([&] {
      StepAccess::replicas(step) = replicas;
      StepAccess::observer(step) = observer;
      StepAccess::drop_window(step);
      step.set_accumulation_steps(window);
    });
    // A high scale would skip the first steps, and with them the optimizer's work and state.
    step.scaler().set_state({.scale = step.scaler().options().min_scale});
    trial(std::max(step.hardware().memory_stats().allocated, before) - before);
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
