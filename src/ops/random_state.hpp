// LibTorch's default generators.
#pragma once

#include <ATen/Context.h>
#include <hearth/ops/detail/device_backend.hpp>

#include <mutex>

namespace hearth::detail {

inline at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

inline at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline void set_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace hearth::detail
