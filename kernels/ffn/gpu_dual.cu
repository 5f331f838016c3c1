// Launches the dual GEMM.
#include "ffn/gpu_dual.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::ffn {

void dual_gemm(const DualProduct& p, void* stream) {
  with_type(p.gate.dtype, [&]<class T>(T) {
    constexpr int64_t kSide = DualGemm<T>::kSide;
    launch(DualGemm<T>{p}, ceil_div(p.gate.rows, kSide) * ceil_div(p.gate.hidden, kSide), stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU::ffn
