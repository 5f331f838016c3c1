// Steps an optimizer that may want to evaluate the loss itself, as LBFGS does.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>

namespace torch::optim {
class Optimizer;
}

namespace hearth::detail {

/// False for LibTorch's and Hearth's first-order optimizers.
bool may_use_closure(torch::optim::Optimizer& optimizer);

/// Whether the optimizer is known to evaluate the loss several times in a step.
bool is_lbfgs(const torch::optim::Optimizer& optimizer);

class ClosureStep {
 public:
  /// The gradients of `present()` are in place. `evaluate()` makes them anew for the present
  /// weights, and gives no loss if they hold Inf or NaN. Then, or if it throws, the weights and the
  /// optimizer's state are put back. Returns whether the step was taken.
  bool run(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& present,
           const std::function<std::optional<at::Tensor>()>& evaluate);

 private:
  /// Only an optimizer that was seen to evaluate pays for the copy that undoes a step.
  bool evaluates_ = false;
};

}  // namespace hearth::detail
