// The one idea of which tensors are trained: those of the module and those that the optimizer
// holds, each once. It is asked anew each time, so it follows added groups, freezing and
// unfreezing.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace hearth::detail {

/// Keeps the first mention of each tensor.
std::vector<at::Tensor> without_repeats(std::vector<at::Tensor> tensors);

/// The tensors of all parameter groups, frozen ones too.
std::vector<at::Tensor> held_by(const torch::optim::Optimizer& optimizer);

/// Those of `tensors` that are not among `others`.
std::vector<at::Tensor> outside_of(const std::vector<at::Tensor>& others,
                                   std::vector<at::Tensor> tensors);

/// Leaves each tensor in the first place where the optimizer lists it. `parameters()` lists a tied
/// weight under each of its names, and LibTorch's optimizers would step it that often.
void drop_repeats(torch::optim::Optimizer& optimizer);

/// Warns if the optimizer would step half-precision weights without a float32 copy of them.
void check_precision(torch::optim::Optimizer& optimizer);

}  // namespace hearth::detail
