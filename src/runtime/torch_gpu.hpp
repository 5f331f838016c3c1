// What needs the headers of a CUDA or ROCm LibTorch.
#pragma once

#include <c10/core/Device.h>
#include <hearth/detail/export.hpp>

#include <functional>

namespace hearth::detail {

void set_gpu_memory_fraction(double fraction, c10::DeviceIndex index);

/// Records the device work of `work` on the current stream, which must not be the default one, and
/// runs none of it. Returns a function that launches it. Throws if it cannot be recorded.
std::function<void()> capture_gpu_graph(const std::function<void()>& work);

}  // namespace hearth::detail
