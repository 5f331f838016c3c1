#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/runtime/detail/streak.hpp>

#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace hearth {

/// True if the optimizer stepped, and false if an overflow skipped it. Asking waits for the device.
struct StepOutcome {
  at::Tensor overflow = {};  ///< 1 if the gradients held Inf or NaN. Undefined without a check.

  // NOLINTNEXTLINE(google-explicit-constructor)
  operator bool() const { return !overflow.defined() || overflow.item<float>() == 0; }
};

/// The first five are PyTorch's, with its defaults.
struct GradScalerOptions {
  double init_scale = 65536.0;
  double growth_factor = 2.0;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  bool enabled = true;  ///< When false, every call passes through.
  double min_scale = 1.0;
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
  explicit GradScaler(const GradScalerOptions& options = {});
  GradScaler(GradScaler&&) = default;
  GradScaler& operator=(GradScaler&&) = default;

  /// `loss` times the scale, in float32 or wider.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);

  /// Divides the optimizer's gradients by the scale, at most once between two updates.
  void unscale(torch::optim::Optimizer& optimizer);

  /// What `unscale` found: 1 if a gradient held Inf or NaN. Undefined when disabled.
  [[nodiscard]] at::Tensor overflow(const torch::optim::Optimizer& optimizer);

  /// Unscales if that is still to do, and steps unless a gradient is Inf or NaN. It waits
  /// for the device to learn that, except with `FusedAdam` and `FusedAdamW`.
  StepOutcome step(torch::optim::Optimizer& optimizer);

  /// Lowers the scale after an overflow, and raises it after `growth_interval` steps without one.
  /// After it throws, the scaler is still usable.
  void update();

  /// The two halves of `update`: the device's, which a graph can record, and the host's, which
  /// throws.
  void update_scale();
  void check_progress();

  /// Forgets the `unscale` and `step` calls since the last update, after one of them was cut short.
  void abandon_step() { checked_.clear(); }

  struct State {
    double scale = 0;
    int64_t growth_tracker = 0;  ///< Good steps since the scale last changed.
    int64_t overflows_at_floor = 0;
  };

  /// Waits for the device.
  [[nodiscard]] State state() const;
  void set_state(const State& state);

  /// 1 when disabled. Waits for the device.
  [[nodiscard]] double get_scale() const { return is_enabled() ? state().scale : 1; }
  [[nodiscard]] bool is_enabled() const { return options_.enabled; }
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
