// What a TrainStep offers to the code around it: hooks, rehearsals, and recording for a graph.
#include <c10/util/ScopeExit.h>
#include <hearth/train/training_state.hpp>

#include "runtime/window.hpp"

namespace hearth {

Hook TrainStep::on_gradients(std::function<void(const at::Tensor&)> hook) {
  return gradient_hooks_.add(std::move(hook));
}

Hook TrainStep::on_step(std::function<void(const StepResult&)> hook) {
  return step_hooks_.add(std::move(hook));
}

void TrainStep::rehearse(const std::function<void()>& trial) {
  const detail::Alone alone;
  TrainingState(*this).preserve([&] {
    const auto reconnect = c10::make_scope_exit(
        [this, wrapper = std::exchange(wrapper_, nullptr), calls = options_.accumulation_steps,
         gradient_hooks = std::exchange(gradient_hooks_, {}),
         step_hooks = std::exchange(step_hooks_, {}), skipped = skipped_.length()] {
          drop_gradients();
          window_->close({});
          window_->release();
          window_->rehearsing = false;
          wrapper_ = wrapper;
          options_.accumulation_steps = calls;
          gradient_hooks_ = gradient_hooks;
          step_hooks_ = step_hooks;
          skipped_.set_length(skipped);
        });
    window_->rehearsing = true;
    trial();
  });
}

std::string TrainStep::obstacle_to_replay() const {
  if (detail::as_device_optimizer(optimizer_) == nullptr)
    return "this optimizer counts its steps on the host; use FusedAdam or FusedAdamW";
  if (options_.accumulation_steps > 1) return "the calls of an accumulation window differ";
  if (ranks() != nullptr) return "the ranks' communication runs on the host";
  if (!gradient_hooks_.empty())
    return "a StabilityValidator or another hook reads each step's gradients on the host";
  if (lr_scheduler_ != nullptr || (scheduler_ && !scheduler_->schedule().is_built_in()))
    return "the learning rate is computed on the host; use a built-in Schedule";
  return {};
}

StepResult TrainStep::record(const std::function<at::Tensor()>& compute_loss) {
  const std::string obstacle = obstacle_to_replay();
  TORCH_CHECK(obstacle.empty(), "TrainStep: the step cannot be recorded, since ", obstacle);
  window_->recording = true;
  const auto end = c10::make_scope_exit([&] { window_->recording = false; });
  return accumulate(compute_loss, 1);
}

}  // namespace hearth
