#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth::detail {

/// An optimizer that takes its orders as tensors, so that the host need not wait for them.
class HEARTH_API DeviceOptimizer {
 public:
  virtual ~DeviceOptimizer() = default;

  /// Steps unless `overflow`, a float32 number, is 1. An undefined one counts as 0.
  virtual void step_unless(const at::Tensor& overflow) = 0;

  /// From now on every learning rate is multiplied by what this number then holds.
  virtual void follow(const at::Tensor& lr_factor) = 0;
  /// Undefined before any `follow`.
  [[nodiscard]] virtual at::Tensor followed() const = 0;

  /// The addresses and options that a step uses. A recorded step holds while they stay the same.
  [[nodiscard]] virtual size_t fingerprint() const = 0;
};

}  // namespace hearth::detail
