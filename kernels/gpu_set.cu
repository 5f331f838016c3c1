// Collects the GPU kernels of one back end.
#include "kernel_set.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

void probe_tile(DType dtype, bool tf32, const void* operands, float* out, void* stream);

#define HEARTH_DECLARE(family) const kernels::family::Kernels& family##_kernels();
HEARTH_GPU_FAMILIES(HEARTH_DECLARE)

const KernelSet& kernel_set() {
  static const KernelSet all = [] {
    KernelSet set{.name = kBackendName, .is_capturing = is_capturing, .probe_tile = probe_tile};
#define HEARTH_FILL(family) set.family = &family##_kernels();
    HEARTH_GPU_FAMILIES(HEARTH_FILL)
    return set;
  }();
  return all;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
