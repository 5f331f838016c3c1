// Launches the RMSNorm kernels. params.hpp has the mathematics.
#include "norm/gpu_backward.cuh"
#include "norm/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace norm {
namespace {

void forward(const Problem& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.width / N);
    launch_threads(NormForward<T, N>{{}, p, width}, p.rows * width, stream);
  });
}

void backward(const Problem& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    using Kernel = NormBackward<T, N>;
    launch(Kernel{p, Kernel::team_width_for(p.width)}, ceil_div<int64_t>(p.rows, kRowsPerPart),
           stream);
  });
}

}  // namespace
}  // namespace norm

const kernels::norm::Kernels& norm_kernels() {
  static const kernels::norm::Kernels table{norm::forward, norm::backward};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
