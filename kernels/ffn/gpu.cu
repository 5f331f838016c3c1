// Launches the FFN's kernels. params.hpp has the mathematics.
#include "ffn/gpu_dual.cuh"
#include "ffn/gpu_rows.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

template <bool Backward>
void norm(const ffn::Norm& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.width / N);
    launch_threads(NormRows<T, N, Backward>{{}, p, width}, p.rows * width, stream);
    if (Backward)
      launch_threads(NormWeightParts<T>{{}, p}, ceil_div<int64_t>(p.rows, ffn::kNormRows) * p.width,
                     stream);
  });
}

void gate(const ffn::Gate& p, void* stream) {
  with_packs(p.dtype, p.hidden, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(ApplyGate<T, N>{{}, p}, p.rows * p.hidden / N, stream);
  });
}

void dual_product(const ffn::DualProduct& p, void* stream) {
  with_type(p.gate.dtype, [&]<class T>(T) {
    constexpr int64_t kSide = DualGemm<T>::kSide;
    launch(DualGemm<T>{p}, ceil_div(p.gate.rows, kSide) * ceil_div(p.gate.hidden, kSide), stream);
  });
}

}  // namespace

const ffn::Kernels& ffn_kernels() {
  static const ffn::Kernels kernels{norm<false>, norm<true>, gate, dual_product};
  return kernels;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
