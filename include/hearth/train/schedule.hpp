// Learning-rate schedules.
#pragma once

#include <hearth/runtime/detail/gradients.hpp>
#include <hearth/train/tensor_map.hpp>

#include <concepts>
#include <functional>
#include <memory>

namespace hearth {

namespace detail {
struct AppliedRates;
}

/// The options of `Schedule::cosine` and of `WarmupCosine`.
struct WarmupCosineOptions {
  int64_t warmup_steps = 0;  ///< The rate rises linearly during this many first steps.
  int64_t total_steps = 0;   ///< The step at which the decay ends, counted from 0. It must be set.
  double final_ratio = 0;    ///< The last learning rate, as a share of the peak.
};

/// The options of `Schedule::linear`.
struct LinearDecayOptions {
  int64_t warmup_steps = 0;  ///< The rate rises linearly during this many first steps.
  int64_t total_steps = 0;   ///< The step at which the decay ends, counted from 0. It must be set.
  double final_ratio = 0;    ///< The last learning rate, as a share of the peak.
};

/// The options of `Schedule::step_decay`.
struct StepDecayOptions {
  int64_t warmup_steps = 0;  ///< The rate rises linearly during this many first steps.
  int64_t step_size = 0;     ///< The steps between two falls, counted from step 0. Must be set.
  double gamma = 0.1;  ///< Each fall multiplies the rate by this, which is above 0 and up to 1.
};

/// The options of `Schedule::warmup_stable_decay`.
struct WarmupStableDecayOptions {
  int64_t warmup_steps = 0;  ///< The rate rises linearly during this many first steps.
  int64_t total_steps = 0;   ///< All steps, with the warm-up and the decay. It must be set.
  int64_t decay_steps = 0;   ///< The rate falls during this many last steps. It must be set.
  double final_ratio = 0;    ///< The last learning rate, as a share of the peak.
};

/// The learning rate of each step, from 0, as a share of the peak. The built-in ones start with a
/// linear warm-up, whose step `s` has (s + 1) / (warmup_steps + 1), and are constant past
/// `total_steps`. They throw if an option is out of range.
class HEARTH_API Schedule {
 public:
  /// Stays at the peak after the warm-up.
  static Schedule constant(int64_t warmup_steps = 0);
  /// Falls in a straight line after the warm-up, to `final_ratio` at `total_steps`.
  static Schedule linear(const LinearDecayOptions& options);
  /// Falls along half a cosine wave after the warm-up, to `final_ratio` at `total_steps`.
  static Schedule cosine(const WarmupCosineOptions& options);
  /// Multiplies the rate by `gamma` every `step_size` steps, without end.
  static Schedule step_decay(const StepDecayOptions& options);
  /// Stays at the peak after the warm-up, and then falls in a straight line to `final_ratio`.
  static Schedule warmup_stable_decay(const WarmupStableDecayOptions& options);

  /// Takes your own function of the step. It runs on the host, which must wait to learn of a
  /// skipped step.
  template <class F>
    requires(!std::same_as<F, Schedule> && std::is_invocable_r_v<double, F&, int64_t>)
  Schedule(F share_at)  // NOLINT(google-explicit-constructor)
      : description_("a function"), on_host_(std::move(share_at)) {}

  /// Returns the share of the peak for `step`. Throws if your function gives a negative share, or
  /// one that is not finite.
  [[nodiscard]] double operator()(int64_t step) const;

  /// Does the same for a step that is one floating-point number on any device. A built-in schedule
  /// computes it there, without waiting.
  [[nodiscard]] at::Tensor share_at(const at::Tensor& step) const;
  /// Returns false for your own function, which only the host can evaluate.
  [[nodiscard]] bool is_built_in() const { return !on_host_; }

  /// Returns the schedule's kind and options as text, or "a function" for your own.
  [[nodiscard]] const std::string& description() const { return description_; }

 private:
  using Formula = std::function<at::Tensor(const at::Tensor& step)>;

  Schedule(std::string description, int64_t warmup_steps, Formula decay);

  std::string description_;
  std::function<double(int64_t)> on_host_;
  int64_t warmup_steps_ = 0;
  Formula decay_;
};

/// Applies a `Schedule` to an optimizer, which must outlive it. Each group's peak is its present
/// learning rate or, where an earlier `Scheduler` set that, the peak that it had.
///
/// For `FusedAdam` and `FusedAdamW` it is computed on the device, and their options keep showing
/// the peak, which applies again once this is gone. For other optimizers it sets the options.
class HEARTH_API Scheduler {
 public:
  /// Applies the rate of step 0 at once. It warns if every group's learning rate is 0.
  Scheduler(torch::optim::Optimizer& optimizer, Schedule schedule);
  virtual ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  /// `TrainStep` calls this before the optimizer's step. It takes in new parameter groups, and
  /// throws now if `step` would.
  void prepare();

  /// Call it after the optimizer's step. It stays where it is if `overflow`, one number as in
  /// `StepOutcome`, is 1.
  void step(const at::Tensor& overflow = {});

  /// Returns the number of steps taken and not skipped. Waits for the device.
  [[nodiscard]] int64_t position() const { return steps_.item<int64_t>(); }
  /// Returns a parameter group's rate for the next step. It waits for the device.
  [[nodiscard]] double learning_rate(size_t group = 0) const;
  /// Returns the scheduler's own copy of the schedule that it was given.
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  /// Returns the position as "steps" and each group's peak as "peaks", for a checkpoint.
  [[nodiscard]] TensorMap state_dict() const;
  /// Restores both, and applies the rates. Throws if the number of parameter groups differs.
  void load_state_dict(const TensorMap& state);

 private:
  void update();
  [[nodiscard]] std::vector<double> peaks() const;

  torch::optim::Optimizer& optimizer_;
  Schedule schedule_;
  std::vector<double> peaks_;  // unless the options show them
  std::shared_ptr<detail::AppliedRates> applied_;
  at::Tensor steps_;
  at::Tensor factor_;
};

/// A `Scheduler` of `Schedule::cosine`.
class HEARTH_API WarmupCosine : public Scheduler {
 public:
  /// Applies the rate of step 0 at once. Throws if an option is out of range.
  WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options)
      : Scheduler(optimizer, Schedule::cosine(options)) {}
};

}  // namespace hearth
