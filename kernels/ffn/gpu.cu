// Launches the FFN's gate. params.hpp has the mathematics.
#include "ffn/gpu_gate.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace ffn {
namespace {

void gate(const Gate& p, void* stream) {
  with_packs(p.dtype, p.hidden, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(ApplyGate<T, N>{{}, p}, p.rows * p.hidden / N, stream);
  });
}

}  // namespace
}  // namespace ffn

const kernels::ffn::Kernels& ffn_kernels() {
  static const kernels::ffn::Kernels table{ffn::gate};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
