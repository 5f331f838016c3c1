// Keeps a mask or a bias that `expand` made, and the bias's gradient, as small as their source.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd.hpp"

namespace hearth::detail {

/// A view of `tensor` with size 1 wherever it has stride 0.
inline Tensor unexpanded(Tensor tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !holds_data(tensor)) return tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

/// The same, unless autograd would then give the gradient of one copy only.
inline Tensor unexpanded_if_constant(const Tensor& bias) {
  return at::GradMode::is_enabled() && needs_grad(bias) ? bias : unexpanded(bias);
}

inline bool comes_from_expand(const Tensor& bias) {
  return needs_grad(bias) && holds_data(bias) && bias.grad_fn() != nullptr &&
         bias.grad_fn()->name() == "ExpandBackward0";
}

/// An empty tensor whose gradient goes to what `bias` was expanded from. As a further input of an
/// autograd function, it lets backward pass over the gradient of the expanded shape.
inline Tensor link_to_source(const Tensor& bias) {
  if (!at::GradMode::is_enabled() || !comes_from_expand(bias)) return {};
  Tensor link = at::empty({0}, bias.options());
  torch::autograd::impl::set_gradient_edge(link, bias.grad_fn()->next_edge(0));
  return link;
}

/// During backward: the values that `bias` was expanded from, as a new leaf. Undefined if a hook,
/// `retain_grad` or the caller of `grad` wants the gradient of the expanded tensor itself.
inline Tensor source_if_unwatched(const Tensor& bias) {
  if (!comes_from_expand(bias) || bias.numel() == 0) return {};
  auto& node = *bias.grad_fn();
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
      !node.pre_hooks().empty() || !node.post_hooks().empty())
    return {};
  if (const auto* tasks = torch::autograd::get_current_graph_task_exec_info(); tasks != nullptr) {
    const auto found = tasks->find(&node);
    if (found != tasks->end() && found->second.captures_ != nullptr) return {};
  }
  const torch::autograd::Edge& edge = node.next_edge(0);
  const c10::SymIntArrayRef sizes =
      edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
  Tensor source = bias.detach();
  while (source.dim() > std::ssize(sizes)) source = source.select(0, 0);
  for (int64_t dim = 0; dim < source.dim(); ++dim)
    source = source.narrow_symint(dim, 0, sizes[dim]);
  return source.detach().requires_grad_();
}

}  // namespace hearth::detail
