#include <ATen/autocast_mode.h>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/optim/optimizer.h>

#include "runtime/trained.hpp"

namespace hearth::detail {

Gradients::Gradients(torch::optim::Optimizer& optimizer) {
  for (const at::Tensor& parameter : held_by(optimizer)) {
    at::Tensor& grad = parameter.mutable_grad();
    if (!grad.defined()) continue;
    if (grad.is_sparse()) grad = grad.coalesce();
    at::Tensor values = grad.is_sparse() ? grad._values() : grad;
    if (values.is_complex()) values = at::view_as_real(values);
    auto group = std::ranges::find_if(groups_, [&](const std::vector<at::Tensor>& members) {
      return members[0].device() == values.device() && members[0].dtype() == values.dtype();
    });
    if (group == groups_.end()) group = groups_.emplace(group);
    group->push_back(std::move(values));
  }
}

at::Tensor Gradients::multiply_and_check(const at::Tensor& factor) const {
  const at::NoGradGuard no_grad;
  at::Tensor found = at::zeros_like(factor);
  for (const auto& group : groups_) {
    const c10::Device device = group[0].device();
    if (group[0].scalar_type() == at::kBFloat16) {  // The fused op lacks it on GPUs.
      const at::Tensor norms = at::stack(at::_foreach_norm(group, 2, at::kFloat));
      found = found.maximum(norms.isfinite().all().logical_not().to(found));
      at::_foreach_mul_(group, factor.to(device));
      continue;
    }
    at::Tensor found_here = found.to(device);
    at::_amp_foreach_non_finite_check_and_unscale_(group, found_here, factor.to(device));
    found = found_here.to(factor.device());
  }
  return found;
}

void Gradients::multiply(double factor) const {
  const at::NoGradGuard no_grad;
  for (const auto& group : groups_) at::_foreach_mul_(group, factor);
}

at::Tensor Gradients::norm() const {
  const at::NoGradGuard no_grad;
  if (empty()) return at::zeros({});
  const c10::Device device = groups_[0][0].device();
  std::vector<at::Tensor> norms;
  for (const auto& group : groups_) {
    const auto type = group[0].scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    norms.push_back(at::stack(at::_foreach_norm(group, 2, type)).to(device));
  }
  return at::linalg_vector_norm(at::cat(norms));
}

void Gradients::clip(const at::Tensor& norm, double max_norm) const {
  const at::NoGradGuard no_grad;
  const at::Tensor factor = (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
  if (norm.is_cpu() && factor.item<double>() == 1) return;
  for (const auto& group : groups_) at::_foreach_mul_(group, factor.to(group[0].device()));
}

void check_loss(const at::Tensor& loss) {
  TORCH_CHECK(loss.defined(), "the loss is undefined");
  TORCH_CHECK(loss.numel() == 1, "the loss has shape ", loss.sizes(),
              "; reduce it to one number, for example with mean()");
  TORCH_CHECK(loss.requires_grad(),
              "the loss has no gradient: it was detached, or computed under a NoGradGuard");
}

void backward(const at::Tensor& loss) {
  check_loss(loss);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  loss.backward();
}

void step_unless(const at::Tensor& overflow, torch::optim::Optimizer& optimizer) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  drop_repeats(optimizer);
  if (DeviceOptimizer* fused = as_device_optimizer(optimizer)) {
    fused->step_unless(overflow);
  } else if (!overflow.defined() || overflow.item<float>() == 0) {
    optimizer.step();
  }
  at::autocast::clear_cache();
}

DeviceOptimizer* as_device_optimizer(torch::optim::Optimizer& optimizer) {
  return dynamic_cast<DeviceOptimizer*>(&optimizer);
}

c10::Device device_of(const torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) return group.params()[0].device();
  }
  return c10::kCPU;
}

}  // namespace hearth::detail
