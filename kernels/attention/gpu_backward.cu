// Launches the backward pass.
#include "attention/gpu_backward.cuh"
#include "attention/gpu_launch.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {
namespace {

template <class Kernel>
void launch_pass(const Problem& p, const Backward& g, int64_t heads, int64_t length, void* stream) {
  const Architecture card = architecture();
  const AttentionShape shape = Kernel::shape(card);
  const int slices = ceil_div(static_cast<int>(p.width), shape.columns);
  const int row_blocks = ceil_div(static_cast<int>(length), shape.rows());
  launch(Kernel{{}, p, g, Factors::of(p), slices, row_blocks},
         p.batch * heads * row_blocks * slices, Kernel::shared_bytes(card), stream);
}

}  // namespace

int64_t backward_scratch_size(const Problem& p) {
  return p.batch * p.heads * p.queries * kRecordWords;
}

void backward(const Problem& p, const Backward& g, void* stream) {
  with_variant(p, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    using Records = BackwardRecords<Stored<T>>;
    launch_threads(Records{{}, p, g}, p.batch * p.heads * p.queries * Records::kGroup, stream);
    launch_pass<BackwardPass<T, Width, false>>(p, g, p.heads, p.queries, stream);
    launch_pass<BackwardPass<T, Width, true>>(p, g, p.key_heads, p.keys, stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
