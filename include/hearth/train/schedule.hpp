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

struct WarmupCosineOptions {
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;  ///< With the warm-up. Must be set.
  double final_ratio = 0;   ///< The last learning rate, as a share of the peak.
};

using LinearDecayOptions = WarmupCosineOptions;

struct StepDecayOptions {
  int64_t warmup_steps = 0;
  int64_t step_size = 0;  ///< The steps between two falls, counted from step 0. Must be set.
  double gamma = 0.1;     ///< The factor of each fall.
};

struct WarmupStableDecayOptions {
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;  ///< With the warm-up and the decay. Must be set.
  int64_t decay_steps = 0;  ///< The last ones. Must be set.
  double final_ratio = 0;
};

/// The learning rate of each step, from 0, as a share of the peak. The built-in ones start with a
/// linear warm-up, whose step `s` has (s + 1) / (warmup_steps + 1), and are constant past their
/// end.
class HEARTH_API Schedule {
 public:
  static Schedule constant(int64_t warmup_steps = 0);
  static Schedule linear(const LinearDecayOptions& options);
  static Schedule cosine(const WarmupCosineOptions& options);
  static Schedule step(const StepDecayOptions& options);
  /// The decay is linear.
  static Schedule warmup_stable_decay(const WarmupStableDecayOptions& options);

  /// Your own function of the step. It runs on the host, which must wait to learn of a skipped
  /// step.
  template <class F>
    requires(!std::same_as<F, Schedule> && std::is_invocable_r_v<double, F&, int64_t>)
  Schedule(F share_at)  // NOLINT(google-explicit-constructor)
      : description_("a function"), on_host_(std::move(share_at)) {}

  [[nodiscard]] double operator()(int64_t step) const;

  /// For a step that is one floating-point number on any device. A built-in schedule stays there.
  [[nodiscard]] at::Tensor share_at(const at::Tensor& step) const;
  [[nodiscard]] bool is_built_in() const { return !on_host_; }

  /// Its kind and options.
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

  /// The steps taken and not skipped. Waits for the device.
  [[nodiscard]] int64_t position() const { return steps_.item<int64_t>(); }
  /// The rate of the next step. Waits for the device.
  [[nodiscard]] double learning_rate(size_t group = 0) const;
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  [[nodiscard]] TensorMap state_dict() const;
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
  WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options)
      : Scheduler(optimizer, Schedule::cosine(options)) {}
};

}  // namespace hearth
