// RMSNorm's forward on the GPU. params.hpp has the mathematics. A group of lanes takes a row, and
// each lane moves `N` values at a time: 16 bytes' worth, or 1 where the rows are not aligned.
#pragma once

#include "norm/params.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::norm {

using namespace kernels::norm;

HEARTH_DEVICE float inverse_rms(float squares, const Problem& p) {
  return 1 / __builtin_sqrtf(squares / static_cast<float>(p.width) + static_cast<float>(p.eps));
}

template <class T, int N>
struct NormForward : FlatKernel {
  Problem p;
  int group_width;

  /// The row that is normalised: the sum as it is stored, which backward reads.
  [[nodiscard]] HEARTH_DEVICE Pack<float, N> input(int64_t index) const {
    Pack<float, N> x = load_floats<N>(static_cast<const T*>(p.x) + index);
    if (p.addend == nullptr) return x;
    const Pack<float, N> addend = load_floats<N>(static_cast<const T*>(p.addend) + index);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) x[i] = to_float(from_float<T>(x[i] + addend[i]));
    return x;
  }

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const LaneGroup group{group_width};
    const int64_t row = thread_in(block) / group_width;
    if (row >= p.rows) return;
    const int64_t start = row * p.width;
    float squares = 0;
    for (int64_t c = group.rank() * N; c < p.width; c += group_width * N) {
      const Pack<float, N> x = input(start + c);
      squares += dot(x, x);
    }
    const float r = inverse_rms(group.sum(squares), p);
    for (int64_t c = group.rank() * N; c < p.width; c += group_width * N) {
      const Pack<float, N> x = input(start + c);
      Pack<float, N> out = load_pack<N>(static_cast<const float*>(p.weight) + c);
      if (p.addend != nullptr) store_floats(static_cast<T*>(p.sum) + start + c, x);
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) out[i] *= x[i] * r;
      store_floats(static_cast<T*>(p.out) + start + c, out);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::norm
