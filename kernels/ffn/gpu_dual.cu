// Launches the dual GEMM.
#include "ffn/gpu_dual.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace ffn {
namespace {

void dual_forward(const DualGemmProblem& p, void* stream) {
  if (p.width >= kMaxStagedStride)
    throw std::runtime_error("the FFN's input is too wide for the GPU kernel");
  with_tile_type(p.gate.dtype, p.tf32, [&]<class T>(T) {
    using Kernel = DualGemm<T>;
    const Architecture card = architecture();
    launch(Kernel{p},
           ceil_div<int64_t>(p.gate.rows, Kernel::rows(card)) *
               ceil_div<int64_t>(p.gate.hidden, Kernel::kColumns),
           Kernel::shared_bytes(card), stream);
  });
}

}  // namespace
}  // namespace ffn

const dual_gemm::Kernels& dual_gemm_kernels() {
  static const dual_gemm::Kernels table{ffn::dual_forward};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
