// The norm's forward and the gate on the GPU, for use around a vendor's GEMM. A lane group takes a
// row of the norm, and a thread takes `N` columns of the gate. `N` is 16 bytes' worth, or 1.
#pragma once

#include "ffn/activation.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::ffn {

using namespace kernels::ffn;

struct ScalarMath {
  HEARTH_DEVICE static float exp(float x) { return fast_exp(x); }
};

HEARTH_DEVICE float inverse_rms(float squares, const Norm& p) {
  return 1 / __builtin_sqrtf(squares / static_cast<float>(p.width) + static_cast<float>(p.eps));
}

template <class T, int N>
struct NormForward : FlatKernel {
  Norm p;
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

template <class T, int N>
struct ApplyGate : FlatKernel {
  Gate p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block) * N;
    const int64_t row = index / p.hidden;
    if (row >= p.rows) return;
    const int64_t at = index + row * p.hidden;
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
