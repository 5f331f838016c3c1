// Launches the attention kernels. params.hpp has the mathematics.
#include "attention/gpu_backward.cuh"
#include "attention/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

/// Calls `body(T{}, width)` with the narrowest build that holds a head.
template <class F>
void with_variant(const attention::Problem& p, const F& body) {
  constexpr int kWidest = attention::kMaxGpuHeadSize;
  if (p.width > kWidest) throw std::runtime_error("the head size is too large for the GPU kernel");
  with_type(p.dtype, [&](auto type) {
    if (p.width <= kWidest / 2) return body(type, std::integral_constant<int, kWidest / 2>{});
    body(type, std::integral_constant<int, kWidest>{});
  });
}

int64_t scratch_size(const attention::Problem& p, bool backward) {
  return backward ? p.batch * p.heads * p.queries * int64_t{sizeof(QueryRecord) / sizeof(float)}
                  : 0;
}

void forward(const attention::Problem& p, const attention::Forward& f, void* stream) {
  with_variant(p, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    launch(Attend<T, Width>{{}, p, f}, p.batch * p.heads * p.query_blocks(), stream);
  });
}

void backward(const attention::Problem& p, const attention::Backward& g, void* stream) {
  with_variant(p, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    using Records = WriteQueryRecords<T>;
    using Queries = Differentiate<T, Width, false>;
    using Keys = Differentiate<T, Width, true>;
    launch_threads(Records{{}, p, g}, p.batch * p.heads * p.queries * Records::kGroup, stream);
    launch(Queries{{}, p, g}, p.batch * p.heads * Queries::blocks_per_head(p), stream);
    launch(Keys{{}, p, g}, p.batch * p.key_heads * Keys::blocks_per_head(p), stream);
  });
}

}  // namespace

const attention::Kernels& attention_kernels() {
  static const attention::Kernels kernels{scratch_size, forward, backward};
  return kernels;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
