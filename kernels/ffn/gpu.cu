// Launches the FFN's kernels. params.hpp has the mathematics.
#include "ffn/gpu_norm_backward.cuh"
#include "ffn/gpu_rows.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace ffn {

/// Defined in gpu_dual.cu.
void dual_gemm(const kernels::ffn::DualProduct& p, void* stream);

namespace {

void norm_forward(const Norm& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.width / N);
    launch_threads(NormForward<T, N>{{}, p, width}, p.rows * width, stream);
  });
}

void norm_backward(const Norm& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    using Kernel = NormBackward<T, N>;
    launch(Kernel{p, Kernel::team_width_for(p.width)}, ceil_div<int64_t>(p.rows, kNormRows),
           stream);
  });
}

void gate(const Gate& p, void* stream) {
  with_packs(p.dtype, p.hidden, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(ApplyGate<T, N>{{}, p}, p.rows * p.hidden / N, stream);
  });
}

}  // namespace
}  // namespace ffn

const kernels::ffn::Kernels& ffn_kernels() {
  static const kernels::ffn::Kernels table{ffn::norm_forward, ffn::norm_backward, ffn::gate,
                                           ffn::dual_gemm};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
