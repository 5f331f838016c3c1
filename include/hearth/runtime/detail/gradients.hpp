// Whole-model operations on gradients, in a few launches and with no wait on the device.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/runtime/detail/device_optimizer.hpp>

#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace hearth::detail {

/// The defined gradients of an optimizer's parameters, each once. A sparse one is coalesced, and
/// stands here as its values.
class HEARTH_API Gradients {
 public:
  explicit Gradients(torch::optim::Optimizer& optimizer);

  [[nodiscard]] bool empty() const { return groups_.empty(); }

  /// Multiplies by the one-element float `factor`. Returns 1 if any was Inf or NaN before, else 0,
  /// as a float on the factor's device.
  [[nodiscard]] at::Tensor multiply_and_check(const at::Tensor& factor) const;

  void multiply(double factor) const;

  /// The joint 2-norm.
  [[nodiscard]] at::Tensor norm() const;
  /// Scales gradients of that `norm` down to at most `max_norm`.
  void clip(const at::Tensor& norm, double max_norm) const;

 private:
  std::vector<std::vector<at::Tensor>> groups_;  // by device and type
};

/// `loss.backward()` with autocast off, after checking that it is one differentiable number.
HEARTH_API void backward(const at::Tensor& loss);

/// Throws unless `loss` is one differentiable number.
HEARTH_API void check_loss(const at::Tensor& loss);

/// `optimizer.step()` unless `overflow` is defined and 1, and the end of autocast's copies of the
/// old weights. It waits for the device unless the optimizer is a `DeviceOptimizer`.
HEARTH_API void step_unless(const at::Tensor& overflow, torch::optim::Optimizer& optimizer);

/// Null for any other optimizer.
HEARTH_API DeviceOptimizer* as_device_optimizer(torch::optim::Optimizer& optimizer);

/// Of its first parameter.
HEARTH_API c10::Device device_of(const torch::optim::Optimizer& optimizer);

}  // namespace hearth::detail
