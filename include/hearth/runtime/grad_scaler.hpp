#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/runtime/detail/streak.hpp>

#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace hearth {

/// Says whether the optimizer stepped, or an overflow made it skip the step.
struct StepOutcome {
  /// It is 1 if the gradients held Inf or NaN, and undefined without a check.
  at::Tensor overflow = {};

  /// Returns true if the optimizer stepped. After a check for overflow, it waits for the device.
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator bool() const { return !overflow.defined() || overflow.item<float>() == 0; }
};

/// The options of `GradScaler`. The first five are PyTorch's, with its defaults.
struct GradScalerOptions {
  /// The loss is multiplied by this at first. It is at least `min_scale`.
  double init_scale = 65536.0;
  double growth_factor = 2.0;  ///< The scale is multiplied by this when it grows. It is above 1.
  /// An overflow multiplies the scale by this. It is between 0 and 1.
  double backoff_factor = 0.5;
  /// The scale grows after this many steps in a row without an overflow.
  int64_t growth_interval = 2000;
  bool enabled = true;     ///< When false, every call passes through.
  double min_scale = 1.0;  ///< The scale never falls below this positive value.
  /// `update` throws after this many overflows in a row at `min_scale`.
  int64_t patience = 100;
};

/// Loss scaling for fp16, as `torch.amp.GradScaler` does it, on any device:
///
///     scaler.scale(loss).backward();
///     scaler.unscale(optimizer);  // only if you read or clip the gradients
///     scaler.step(optimizer);
///     scaler.update();
///
/// Unlike PyTorch's, its scale has a floor, and a run that stays there is an error.
class HEARTH_API GradScaler {
 public:
  /// Throws if an option is out of range.
  explicit GradScaler(const GradScalerOptions& options = {});
  /// Takes over the other scaler's state. A scaler cannot be copied.
  GradScaler(GradScaler&&) = default;
  /// Replaces this scaler's state and options with the other's.
  GradScaler& operator=(GradScaler&&) = default;

  /// Returns `loss` times the scale, in float32 or wider.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);

  /// Divides the optimizer's gradients by the scale, at most once between two updates.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Returns 1 if `unscale` found Inf or NaN in a gradient, and an undefined tensor when the scaler
  /// is disabled. Throws unless `unscale` or `step` has been called since the last update.
  [[nodiscard]] at::Tensor overflow(const torch::optim::Optimizer& optimizer);

  /// Unscales if that is still to do, and steps unless a gradient is Inf or NaN. It waits
  /// for the device to learn that, except with `FusedAdam` and `FusedAdamW`.
  StepOutcome step(torch::optim::Optimizer& optimizer);

  /// Lowers the scale after an overflow, and raises it after `growth_interval` steps without one.
  /// After it throws, the scaler is still usable.
  void update();

  /// The half of `update` that runs on the device and changes the scale. A CUDA or HIP graph can
  /// record it.
  void update_scale();
  /// The half of `update` that runs on the host. It throws after `patience` overflows in a row at
  /// `min_scale`.
  void check_progress();

  /// Forgets the `unscale` and `step` calls since the last update, after one of them was cut short.
  void abandon_step() { checked_.clear(); }

  /// All that a scaler needs to go on after a restart.
  struct State {
    double scale = 0;                ///< The loss is multiplied by this.
    int64_t growth_tracker = 0;      ///< It counts the good steps since the scale last changed.
    int64_t overflows_at_floor = 0;  ///< It counts the latest overflows in a row at `min_scale`.
  };

  /// Returns a copy of the state, for which it waits for the device.
  [[nodiscard]] State state() const;
  /// Restores a state. Throws unless its scale is finite and at least `min_scale`.
  void set_state(const State& state);

  /// Returns the factor on the loss, which is 1 when disabled. It waits for the device.
  [[nodiscard]] double get_scale() const { return is_enabled() ? state().scale : 1; }
  /// Returns false if every call passes through, as with the option `enabled` off.
  [[nodiscard]] bool is_enabled() const { return options_.enabled; }
  /// Returns the options that the scaler was made with.
  [[nodiscard]] const GradScalerOptions& options() const { return options_; }

 private:
  struct Checked {
    const torch::optim::Optimizer* optimizer;
    at::Tensor found_inf;
    bool stepped = false;
  };

  Checked* find(const torch::optim::Optimizer& optimizer);

  GradScalerOptions options_;
  at::Tensor scale_;  // Both move to the loss's device on first use.
  at::Tensor growth_tracker_;
  detail::Streak overflows_at_floor_;
  std::vector<Checked> checked_;
  bool has_stepped_ = false;
};

}  // namespace hearth
