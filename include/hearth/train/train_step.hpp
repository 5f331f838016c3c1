#pragma once

#include <hearth/runtime/detail/replicas.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <hearth/train/hook.hpp>
#include <hearth/train/schedule.hpp>

#include <concepts>
#include <functional>
#include <optional>

namespace torch::optim {
class LRScheduler;
}

namespace hearth {

namespace detail {
class ClosureStep;
struct StepEvents;
class Window;
}  // namespace detail

/// The options of `TrainStep`. By default it steps on each call, without clipping or a schedule.
struct TrainStepOptions {
  /// The largest joint 2-norm of the gradients, after unscaling. 0 clips nothing.
  double clip_norm = 0.0;
  /// The number of calls in one window. The optimizer steps at its end, on the mean of their
  /// gradients.
  int64_t accumulation_steps = 1;
  /// Whether a gradient with Inf or NaN skips the step when there is no loss scaling, which always
  /// does so. By default only the CPU checks: on a GPU most optimizers would have to wait for it.
  std::optional<bool> skip_nonfinite = {};
  /// The options of loss scaling, which applies under fp16. Its `patience` also bounds the steps in
  /// a row that `skip_nonfinite` skips.
  GradScalerOptions scaler = {};
  /// Short for an `lr_schedule` of `Schedule::cosine`.
  std::optional<WarmupCosineOptions> schedule = {};
  /// A built-in `Schedule`, or your own function. It advances with each step that is not skipped.
  std::optional<Schedule> lr_schedule = {};
};

/// What one call of a `TrainStep` did. Reading a tensor's value waits for the device, so read only
/// what you need.
struct StepResult {
  /// This rank's loss, detached and unscaled. It is undefined for `flush` and for weight 0.
  at::Tensor loss = {};
  /// The gradients' joint 2-norm before clipping. It is defined at a window's end, with `clip_norm`
  /// set.
  at::Tensor grad_norm = {};
  bool window_ended = false;  ///< Whether this call ended a window, even if the step was skipped.
  /// It is 1 if the gradients held Inf or NaN, and undefined without a check.
  at::Tensor overflow = {};

  /// Returns whether an overflow left the weights as they were.
  [[nodiscard]] bool skipped() const { return !StepOutcome{overflow}; }
  /// Returns whether the optimizer stepped.
  [[nodiscard]] bool stepped() const { return window_ended && !skipped(); }
};

/// One training step: autocast, backward, loss scaling, accumulation, clipping, the optimizer's
/// step and the zeroing of gradients. The manager, the model and the optimizer must outlive it.
///
/// It trains what the optimizer holds, and leaves a tensor that is listed twice in its first place.
/// A step that is skipped or throws is undone in the model's buffers too.
class HEARTH_API TrainStep {
 public:
  /// Throws if the model is not on the manager's device. While a `DistributedDataParallel` holds
  /// any of the optimizer's tensors, the step averages through it.
  TrainStep(HardwareManager& hardware, torch::nn::Module& model, torch::optim::Optimizer& optimizer,
            const TrainStepOptions& options = {});

  /// Trains a `DistributedDataParallel`. The gradients are averaged once a window, by the weights
  /// of all ranks' calls. All ranks make this together, and get rank 0's values for the tensors
  /// that only the optimizer holds.
  TrainStep(HardwareManager& hardware, Replicas& model, torch::optim::Optimizer& optimizer,
            const TrainStepOptions& options = {});

  ~TrainStep();
  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;

  /// Calls `compute_loss` under autocast, and trains on the number that it returns.
  ///
  /// `weight` is this call's share of its window: pass the number of samples where micro-batches
  /// differ in size. With 0, `compute_loss` is not called, and an optimizer such as LBFGS
  /// has it called several times. If it throws, this call does not count. If backward or the
  /// optimizer throws, the whole window is discarded. With several ranks, an exception on one ends
  /// the job.
  template <std::invocable F>
  StepResult operator()(F&& compute_loss, double weight = 1.0) {
    return train([&]() -> at::Tensor { return std::invoke(compute_loss); }, weight);
  }

  /// Ends a partial window, as if it had been meant to have that length. With several ranks, all
  /// must call it, and it takes part in the others' steps until they have.
  StepResult flush();

  /// Drops the gradients of the open window, and puts back the buffers as they were before it.
  void discard_window();

  /// Undoes skipped and failed steps in this module's buffers too, such as a loss's. It must
  /// outlive this.
  void protect_buffers(const torch::nn::Module& module) { with_buffers_.push_back(&module); }

  /// Steps one of LibTorch's schedulers after each step that is not skipped. It must outlive this.
  /// Call it before you make a `TrainingState`, which then saves the scheduler too.
  void set_lr_scheduler(torch::optim::LRScheduler& scheduler);

  /// Calls `hook` with this rank's last loss, which may be undefined, at the end of each window.
  /// The gradients are then averaged and unscaled, and not yet clipped. If it throws, so does the
  /// step.
  Hook on_gradients(std::function<void(const at::Tensor& loss)> hook);
  /// Calls `hook` after each window, skipped or not. It may save a `TrainingState`.
  Hook on_step(std::function<void(const StepResult& result)> hook);

  /// Calls `trial`, in which this step has no hooks and no other ranks. Then it puts back
  /// everything that a `TrainingState` of the step holds.
  void rehearse(const std::function<void()>& trial);

  /// Returns why a CUDA or HIP graph cannot record the step, or an empty string if it can. This and
  /// the next two are for a graph of your own, and `compile_model` uses them.
  [[nodiscard]] std::string obstacle_to_replay() const;
  /// Launches the device's part of one step, and does not count it.
  StepResult record(const std::function<at::Tensor()>& compute_loss);
  /// Does the host's part after each replay of `record`: it counts the step, and calls the
  /// `on_step` hooks.
  void count_step(const StepResult& result);

  /// Changes the length of later windows. Throws while one is open.
  void set_accumulation_steps(int64_t calls);

  /// Returns the number of calls so far in the open window.
  [[nodiscard]] int64_t pending() const { return calls_; }
  /// Returns the number of windows that have ended, even skipped or empty. `TrainingState` saves
  /// and restores it.
  [[nodiscard]] int64_t steps() const { return steps_; }
  /// Sets what `steps` returns. It moves neither the schedule nor the optimizer.
  void set_steps(int64_t steps) { steps_ = steps; }

  /// Returns the manager whose device and precision the step uses.
  [[nodiscard]] HardwareManager& hardware() const { return hardware_; }
  /// Returns the module that is trained, and for a `DistributedDataParallel` the one within it.
  [[nodiscard]] torch::nn::Module& model() const { return model_; }
  /// Returns the optimizer that the constructor was given.
  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return optimizer_; }
  /// Returns the step's own scaler, which is not the manager's. It is enabled under fp16 alone.
  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  /// Returns the scheduler of the option `schedule`, and throws unless that is set.
  [[nodiscard]] WarmupCosine& schedule();
  /// Returns the scheduler of the option `schedule` or `lr_schedule`, or null without either.
  [[nodiscard]] Scheduler* scheduler() const { return scheduler_.get(); }
  /// Returns each group's learning rate when this was made. Empty if the options hold none.
  [[nodiscard]] const std::vector<double>& first_rates() const { return first_rates_; }
  /// Returns what `set_lr_scheduler` was given, or null.
  [[nodiscard]] torch::optim::LRScheduler* lr_scheduler() const { return lr_scheduler_; }
  /// Returns the `ProcessGroup` that the step averages over, or null.
  [[nodiscard]] Ranks* ranks() const;
  /// Returns the options, with any change that `set_accumulation_steps` made.
  [[nodiscard]] const TrainStepOptions& options() const { return options_; }

 private:
  friend struct detail::StepEvents;

  using LossFunction = std::function<at::Tensor()>;

  /// What the ranks bring to the end of a window.
  struct Totals {
    double mean_weight;
    bool more;  ///< Whether any of them is not in `flush`.
  };

  /// A window's last call. It has no loss in `flush` and at weight 0.
  struct LastCall {
    const LossFunction* compute_loss = nullptr;
    at::Tensor loss = {};
    double share = 0;
  };

  StepResult train(const LossFunction& compute_loss, double weight);
  StepResult accumulate(const LossFunction& compute_loss, double weight);
  [[nodiscard]] Replicas* replicas() const;
  [[nodiscard]] std::function<Totals()> start_totals(Totals own) const;
  [[nodiscard]] at::Tensor loss_from(const LossFunction& compute_loss) const;
  [[nodiscard]] at::Tensor share_of(const at::Tensor& loss, double share);
  [[nodiscard]] bool checks_gradients() const;
  StepResult end_window(LastCall last, double weight, Totals totals);
  void finish_gradients(const LastCall& last, StepResult& result, bool with_hooks);
  void agree_on_checks(const StepResult& result) const;
  void step_with_closure(const LastCall& last, StepResult& result);
  void drop_gradients();

  HardwareManager& hardware_;
  torch::nn::Module& model_;
  torch::optim::Optimizer& optimizer_;
  std::vector<const torch::nn::Module*> with_buffers_{&model_};
  Replicas* wrapper_ = nullptr;  // the one that the constructor was given
  TrainStepOptions options_;
  GradScaler scaler_;
  std::vector<double> first_rates_;
  std::unique_ptr<Scheduler> scheduler_;
  torch::optim::LRScheduler* lr_scheduler_ = nullptr;
  std::unique_ptr<detail::Window> window_;
  std::unique_ptr<detail::ClosureStep> closure_step_;
  std::unique_ptr<detail::StepEvents> events_;
  detail::Hooks<at::Tensor> gradient_hooks_;
  detail::Hooks<StepResult> step_hooks_;
  detail::Streak skipped_;
  int64_t steps_ = 0;
  int64_t calls_ = 0;
  double weight_ = 0;         // of the calls so far
  double assumed_total_ = 0;  // what their gradients are divided by; 0 until there are any
};

}  // namespace hearth
