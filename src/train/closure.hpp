// Steps an optimizer that may want to evaluate the loss itself, as LBFGS does.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>

namespace torch::optim {
class Optimizer;
}

namespace hearth::detail {

/// Whether the optimizer is known to evaluate the loss several times in a step.
bool is_lbfgs(const torch::optim::Optimizer& optimizer);

class ClosureStep {
 public:
  /// False for LibTorch's and Hearth's first-order optimizers, and any that has stepped without
  /// one.
  [[nodiscard]] bool may_need_closure(torch::optim::Optimizer& optimizer) const;

  /// The gradients of `present()` are in place. `evaluate()` makes them anew for the present
  /// weights, and gives no loss if they hold Inf or NaN. Then, or if it throws, the weights and the
  /// optimizer's state are put back. Returns whether the step was taken.
  ///
  /// An optimizer of an unknown class is first tried without a closure, and gets one if it asks.
  bool run(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& present,
           const std::function<std::optional<at::Tensor>()>& evaluate);

 private:
  std::optional<bool> needs_closure_;
};

}  // namespace hearth::detail
