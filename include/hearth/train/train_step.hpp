#pragma once

#include <hearth/runtime/hardware_manager.hpp>
#include <hearth/train/detail/replicas.hpp>
#include <hearth/train/schedule.hpp>

#include <concepts>
#include <functional>
#include <optional>

namespace hearth {

namespace detail {
struct StepAccess;
}

struct TrainStepOptions {
  /// The largest joint 2-norm of the gradients, after unscaling. 0 clips nothing.
  double clip_norm = 0.0;
  /// Calls in one window. The optimizer steps at its end, on the mean of their gradients.
  int64_t accumulation_steps = 1;
  /// Whether a gradient with Inf or NaN skips the step when there is no loss scaling, which always
  /// does so. By default only the CPU checks: on a GPU most optimizers would have to wait for it.
  std::optional<bool> skip_nonfinite = {};
  /// Applies under fp16. Its `patience` also bounds the steps in a row that `skip_nonfinite` skips.
  GradScalerOptions scaler = {};
  /// A learning-rate schedule, which advances with each step that is not skipped.
  std::optional<WarmupCosineOptions> schedule = {};
};

/// Reading a tensor's value waits for the device, so read only what you need.
struct StepResult {
  /// This rank's, detached and unscaled. Undefined for `flush` and weight 0.
  at::Tensor loss = {};
  at::Tensor grad_norm = {};  ///< Before clipping. Defined at a window's end, with `clip_norm` set.
  bool window_ended = false;
  at::Tensor overflow = {};  ///< 1 if the gradients held Inf or NaN. Undefined without a check.

  /// Whether an overflow left the weights as they were.
  [[nodiscard]] bool skipped() const { return !StepOutcome{overflow}; }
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

  /// For a `DistributedDataParallel`. The gradients are averaged once a window, by the weights of
  /// all ranks' calls.
  TrainStep(HardwareManager& hardware, detail::Replicas& model, torch::optim::Optimizer& optimizer,
            const TrainStepOptions& options = {});

  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;

  /// Calls `compute_loss` under autocast, and trains on the number that it returns.
  ///
  /// `weight` is this call's share of its window: pass the number of samples where micro-batches
  /// differ in size. With 0, `compute_loss` is not called. If backward or the optimizer throws, the
  /// window's gradients are dropped. With several ranks, an exception on one ends the job.
  template <std::invocable F>
  StepResult operator()(F&& compute_loss, double weight = 1.0) {
    return train([&]() -> at::Tensor { return std::invoke(compute_loss); }, weight);
  }

  /// Ends a partial window, as if it had been meant to have that length. With several ranks, all
  /// must call it, and it takes part in the others' steps until they have.
  StepResult flush();

  /// Changes the length of later windows. Throws while one is open.
  void set_accumulation_steps(int64_t calls);

  /// Calls so far in the open window.
  [[nodiscard]] int64_t pending() const { return calls_; }
  /// Windows that have ended, even skipped or empty. `TrainingState` saves and restores it.
  [[nodiscard]] int64_t steps() const { return steps_; }

  [[nodiscard]] HardwareManager& hardware() const { return hardware_; }
  [[nodiscard]] torch::nn::Module& model() const { return model_; }
  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  /// Throws if the options asked for none.
  [[nodiscard]] WarmupCosine& schedule();
  [[nodiscard]] const TrainStepOptions& options() const { return options_; }

 private:
  friend struct detail::StepAccess;

  /// What the ranks bring to the end of a window.
  struct Totals {
    double mean_weight;
    bool more;  ///< Whether any of them is not in `flush`.
  };

  StepResult train(const std::function<at::Tensor()>& compute_loss, double weight);
  [[nodiscard]] std::function<Totals()> start_totals(Totals own) const;
  [[nodiscard]] at::Tensor share_of(const at::Tensor& loss, double share);
  StepResult end_window(const at::Tensor& loss, double weight, Totals totals);
  StepResult apply_gradients(const at::Tensor& loss);
  void check_progress();
  void drop_window();

  HardwareManager& hardware_;
  torch::nn::Module& model_;
  torch::optim::Optimizer& optimizer_;
  detail::Replicas* replicas_ = nullptr;
  TrainStepOptions options_;
  GradScaler scaler_;
  std::optional<WarmupCosine> schedule_;
  std::function<void(const at::Tensor& loss)> observer_;  // of the unscaled gradients
  detail::Streak skipped_;
  int64_t steps_ = 0;
  int64_t calls_ = 0;
  double weight_ = 0;         // of the calls so far
  double assumed_total_ = 0;  // what their gradients are divided by; 0 until there are any
};

}  // namespace hearth
