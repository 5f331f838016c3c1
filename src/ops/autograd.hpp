// What the ops' autograd functions share.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/support.hpp"

namespace hearth::detail {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The `Count` tensors that forward saved, for a structured binding to name.
template <size_t Count>
std::array<Tensor, Count> saved_tensors(AutogradContext* context) {
  std::array<Tensor, Count> tensors;
  std::ranges::move(context->get_saved_variables(), tensors.begin());
  return tensors;
}

/// The gradients of `composite(inputs)`, as a graph that can be differentiated again. The kernels'
/// own backward cannot be, so this serves `create_graph`. Undefined entries are passed over.
template <class F>
variable_list differentiable_gradients(variable_list inputs, const variable_list& grad_outputs,
                                       const F& composite) {
  variable_list wanted;
  for (Tensor& input : inputs) {
    // An alias of its own, or an input computed from another would be counted in both.
    if (needs_grad(input)) wanted.push_back(input = input.alias());
  }
  const variable_list all_outputs = composite(inputs);
  variable_list outputs;
  variable_list grads;
  for (size_t i = 0; i < all_outputs.size(); ++i) {
    if (!needs_grad(all_outputs[i]) || !grad_outputs[i].defined()) continue;
    outputs.push_back(all_outputs[i]);
    grads.push_back(grad_outputs[i]);
  }
  variable_list result(inputs.size());
  if (outputs.empty()) return result;
  const variable_list found = torch::autograd::grad(outputs, wanted, grads, /*retain_graph=*/true,
                                                    /*create_graph=*/true, /*allow_unused=*/true);
  auto next = found.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (needs_grad(inputs[i])) result[i] = *next++;
  }
  return result;
}

}  // namespace hearth::detail
