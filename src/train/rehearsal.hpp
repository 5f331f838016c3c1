// Helps to measure real steps that leave no trace.
#pragma once

#include <hearth/train/train_step.hpp>

namespace hearth::detail {

/// `step.rehearse`, whose trial is told the bytes that the copies for it take on the device.
inline void rehearse(TrainStep& step, const std::function<void(uint64_t)>& trial) {
  const uint64_t before = step.hardware().memory_stats().allocated;
  step.rehearse([&] {
    // A high scale would skip the first steps, and with them the optimizer's work and state.
    step.scaler().set_state({.scale = step.scaler().options().min_scale});
    trial(std::max(step.hardware().memory_stats().allocated, before) - before);
  });
}

/// One step of the optimizer. With accumulation it takes two calls, since the second holds the
/// first one's gradients. Returns the number of calls.
inline int64_t short_window(TrainStep& step, const std::function<at::Tensor()>& compute_loss) {
  step.discard_window();
  const int64_t calls = std::min<int64_t>(step.options().accumulation_steps, 2);
  for (int64_t i = 0; i < calls; ++i) step(compute_loss);
  step.flush();
  return calls;
}

}  // namespace hearth::detail
