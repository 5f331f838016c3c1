// LibTorch's default generators.
#pragma once

#include <ATen/Context.h>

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

/// The CPU, and the current accelerator if the process has used it. Starts no device.
inline std::vector<c10::Device> devices_in_use() {
  std::vector<c10::Device> devices{c10::kCPU};
  if (at::Context::hasCUDA()) {
    const auto& cuda = at::detail::getCUDAHooks();
    const c10::DeviceIndex index = cuda.getCurrentDevice();
    if (cuda.hasPrimaryContext(index)) devices.emplace_back(c10::kCUDA, index);
  } else if (at::Context::hasMPS()) {
    devices.emplace_back(c10::kMPS, 0);
  }
  return devices;
}

}  // namespace hearth::detail
