// Collects the GPU kernels of one back end.
#include "kernel_set.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

void probe_tile(DType dtype, bool tf32, const void* operands, float* out, void* stream);
const kernels::gat::Kernels& gat_kernels();
const kernels::attention::Kernels& attention_kernels();
const kernels::ffn::Kernels& ffn_kernels();
namespace planning {
const kernels::planning::Kernels& kernel_table();
}

const KernelSet& kernel_set() {
  static const KernelSet set{.name = kBackendName,
                             .gat = &gat_kernels(),
                             .attention = &attention_kernels(),
                             .ffn = &ffn_kernels(),
                             .is_capturing = is_capturing,
                             .probe_tile = probe_tile,
                             .planning = &planning::kernel_table()};
  return set;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
