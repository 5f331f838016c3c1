#pragma once

#include <hearth/runtime/hardware_manager.hpp>

#include <concepts>
#include <functional>
#include <optional>

namespace hearth {

struct TrainStepOptions {
  /// The largest joint 2-norm of the gradients, after unscaling. 0 clips nothing.
  double clip_norm = 0.0;
  /// Calls in one window. The optimizer steps at its end, on the mean of their gradients.
  int64_t accumulation_steps = 1;
  /// Whether a gradient with Inf or NaN skips the step when there is no loss scaling, which always
  /// does so. The check waits for the device, so by default only the CPU makes it.
  std::optional<bool> skip_nonfinite = {};
  /// Applies under fp16. Its `patience` also bounds the steps in a row that `skip_nonfinite` skips.
  GradScalerOptions scaler = {};
};

/// Reading a tensor's value waits for the device, so read only what you need.
struct StepResult {
  at::Tensor loss;       ///< Detached and unscaled. Undefined for `flush`.
  at::Tensor grad_norm;  ///< Before clipping. Defined at a window's end, with `clip_norm` set.
  bool window_ended = false;
  at::Tensor overflow;  ///< 1 if the gradients held Inf or NaN. Undefined where none was checked.

  /// Whether an overflow left the weights as they were.
  [[nodiscard]] bool skipped() const { return overflow.defined() && overflow.item<float>() != 0; }
  /// Whether the optimizer stepped.
  [[nodiscard]] bool stepped() const { return window_ended && !skipped(); }
};

/// One training step: autocast, backward, loss scaling, accumulation, clipping, the optimizer's
/// step and the zeroing of gradients. The manager, the model and the optimizer must outlive it.
class HEARTH_API TrainStep {
 public:
  /// Throws if the model is not on the manager's device.
  TrainStep(HardwareManager& hardware, torch::nn::Module& model, torch::optim::Optimizer& optimizer,
            const TrainStepOptions& options = {});

  /// Calls `compute_loss` under autocast, and trains on the number that it returns.
  ///
  /// `weight` is this call's share of its window: pass the number of samples where micro-batches
  /// differ in size. If backward or the optimizer throws, the window's gradients are dropped.
  template <std::invocable F>
  StepResult operator()(F&& compute_loss, double weight = 1.0) {
    if (calls_ == 0) drop_window();  // Gradients from before are no part of this window.
    at::Tensor loss;
    {
      const AutocastGuard autocast = hardware_.autocast();
      loss = std::invoke(std::forward<F>(compute_loss));
    }
    return train_on(loss, weight);
  }

  /// Ends a partial window, as if it had been meant to have that length. Otherwise does nothing.
  StepResult flush();

  /// Calls so far in the open window.
  [[nodiscard]] int64_t pending() const { return calls_; }
  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  [[nodiscard]] const TrainStepOptions& options() const { return options_; }

 private:
  StepResult train_on(const at::Tensor& loss, double weight);
  StepResult apply_gradients();
  void drop_window();

  HardwareManager& hardware_;
  torch::optim::Optimizer& optimizer_;
  TrainStepOptions options_;
  GradScaler scaler_;
  int64_t calls_ = 0;
  double first_weight_ = 1;
  double total_weight_ = 0;  // in units of the first weight
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace hearth
