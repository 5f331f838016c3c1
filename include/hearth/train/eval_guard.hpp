#pragma once

#include <hearth/train/train_step.hpp>

#include <memory>

namespace hearth {

/// The options of `EvalGuard`.
struct EvalOptions {
  /// The precision of autocast within the scope. `Auto` takes the manager's.
  Precision precision = Precision::Auto;
  /// Whether LibTorch's default generators go back to where they were at the scope's start. Then
  /// training draws the same numbers however often you evaluate, and so do two scopes in a row.
  bool restore_random = true;
};

/// Evaluation, for a scope on this thread:
///
///     const hearth::EvalGuard evaluating(step);
///     const torch::Tensor loss = torch::mse_loss(model(x), y);
///
/// The model is in eval mode, no gradients are recorded, and the manager's autocast applies. At the
/// end, also by an exception, each module within the model gets its own mode back. An open
/// accumulation window and a compiled step go on as if nothing had happened. Guards nest.
class HEARTH_API EvalGuard {
 public:
  /// Evaluates the step's model, under the autocast of the step's manager.
  [[nodiscard]] explicit EvalGuard(const TrainStep& step, const EvalOptions& options = {})
      : EvalGuard(step.hardware(), step.model(), options) {}
  /// The model and its modules must outlive this.
  [[nodiscard]] EvalGuard(const HardwareManager& hardware, torch::nn::Module& model,
                          const EvalOptions& options = {});
  ~EvalGuard();
  EvalGuard(const EvalGuard&) = delete;
  EvalGuard& operator=(const EvalGuard&) = delete;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hearth
