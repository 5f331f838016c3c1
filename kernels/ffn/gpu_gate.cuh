// The FFN's gate on the GPU, for use between two of the vendor's GEMMs. params.hpp has the
// mathematics. A thread takes `N` columns: 16 bytes' worth, or 1 where the rows are not aligned.
#pragma once

#include "ffn/activation.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::ffn {

using namespace kernels::ffn;

struct ScalarMath {
  HEARTH_DEVICE static float exp(float x) { return fast_exp(x); }
};

template <class T, int N>
struct ApplyGate : FlatKernel {
  Gate p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block) * N;
    const int64_t row = index / p.hidden;
    if (row >= p.rows) return;
    const int64_t at = index + row * p.hidden;  // A row of `pre` is twice as long as one of h.
    T* out = static_cast<T*>(p.out) + index;
    Pack<float, N> gate = load_floats<N>(static_cast<const T*>(p.pre) + at);
    Pack<float, N> up = load_floats<N>(static_cast<const T*>(p.pre) + at + p.hidden);
    Pack<float, N> h = p.grad_pre != nullptr ? load_floats<N>(out) : Pack<float, N>{};
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      const auto activated = activate<ScalarMath>(p.activation, gate[i]);
      const float g = h[i];
      h[i] = activated.value * up[i];
      gate[i] = g * up[i] * activated.slope;
      up[i] = g * activated.value;
    }
    store_floats(out, h);
    if (p.grad_pre == nullptr) return;
    store_floats(static_cast<T*>(p.grad_pre) + at, gate);
    store_floats(static_cast<T*>(p.grad_pre) + at + p.hidden, up);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::ffn
