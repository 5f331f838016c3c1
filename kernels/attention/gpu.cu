// The table of the attention kernels. params.hpp has the mathematics.
#include "attention/gpu_launch.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

const attention::Kernels& attention_kernels() {
  static const attention::Kernels table{[](const attention::Problem& p, bool backward) {
                                          return backward ? attention::backward_scratch_size(p)
                                                          : attention::forward_scratch_size(p);
                                        },
                                        attention::forward, attention::backward};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
