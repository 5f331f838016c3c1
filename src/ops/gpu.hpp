// The two things that depend on whether a GPU back end is built.
#pragma once

#include <c10/core/Device.h>

#include "kernel_set.hpp"

namespace hearth::detail {

/// Null in a build for the CPU alone.
const kernels::KernelSet* built_gpu_kernels();

/// LibTorch's current stream on a GPU, as the vendor's handle.
void* current_native_stream(c10::Device device);

}  // namespace hearth::detail
