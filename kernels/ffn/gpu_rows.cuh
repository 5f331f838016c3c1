// The norm and the gate on the GPU, for use around a vendor's GEMM. A lane group takes a row of the
// norm, and a thread takes `N` columns of the gate. `N` is 16 bytes' worth, or 1.
#pragma once

#include "ffn/activation.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

struct ScalarMath {
  HEARTH_DEVICE static float exp(float x) { return fast_exp(x); }
};

template <class T, int N, bool Backward>
struct NormRows : FlatKernel {
  ffn::Norm p;
  int group_width;

  HEARTH_DEVICE static Pack<float, N> at(const void* array, int64_t index) {
    return load_floats<N>(static_cast<const T*>(array) + index);
  }

  /// The row that is normalised. In forward that is the sum as it is stored, which backward reads.
  [[nodiscard]] HEARTH_DEVICE Pack<float, N> input(int64_t index) const {
    Pack<float, N> x = at(p.x, index);
    if (Backward || p.addend == nullptr) return x;
    const Pack<float, N> addend = at(p.addend, index);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) x[i] = to_float(from_float<T>(x[i] + addend[i]));
    return x;
  }

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const LaneGroup group{group_width};
    const int64_t row = thread_in(block) / group_width;
    if (row >= p.rows) return;
    const float* weights = static_cast<const float*>(p.weight);
    const int64_t start = row * p.width;
    float squares = 0;
    float along = 0;
    for (int64_t c = group.rank() * N; c < p.width; c += group_width * N) {
      const Pack<float, N> x = input(start + c);
      squares += dot(x, x);
      if constexpr (Backward) {
        const Pack<float, N> g = at(p.grad_out, start + c);
        const Pack<float, N> weight = load_pack<N>(weights + c);
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) along += g[i] * weight[i] * x[i];
      }
    }
    const auto width = static_cast<float>(p.width);
    const float r = 1 / __builtin_sqrtf(group.sum(squares) / width + static_cast<float>(p.eps));
    const float pull = Backward ? group.sum(along) * r * r / width : 0;
    if (Backward && group.rank() == 0) static_cast<float*>(p.scratch)[row] = r;
    for (int64_t c = group.rank() * N; c < p.width; c += group_width * N) {
      const Pack<float, N> x = input(start + c);
      Pack<float, N> out = load_pack<N>(weights + c);
      if constexpr (Backward) {
        const Pack<float, N> g = at(p.grad_out, start + c);
        const Pack<float, N> addend =
            p.addend != nullptr ? at(p.addend, start + c) : Pack<float, N>{};
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) out[i] = (g[i] * out[i] - x[i] * pull) * r + addend[i];
      } else {
        if (p.addend != nullptr) store_floats(static_cast<T*>(p.sum) + start + c, x);
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) out[i] *= x[i] * r;
      }
      store_floats(static_cast<T*>(p.out) + start + c, out);
    }
  }
};

/// A thread for each column of each partial sum of the weight's gradient.
template <class T>
struct NormWeightParts : FlatKernel {
  ffn::Norm p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block);
    const int64_t first = index / p.width * ffn::kNormRows;
    if (first >= p.rows) return;
    float total = 0;
    for (int64_t row = first; row < min(first + ffn::kNormRows, p.rows); ++row) {
      const int64_t at = row * p.width + index % p.width;
      total += to_float(static_cast<const T*>(p.grad_out)[at]) *
               to_float(static_cast<const T*>(p.x)[at]) * static_cast<const float*>(p.scratch)[row];
    }
    static_cast<float*>(p.weight_parts)[index] = total;
  }
};

template <class T, int N>
struct ApplyGate : FlatKernel {
  ffn::Gate p;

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
      const auto activated = ffn::activate<ScalarMath>(p.activation, gate[i]);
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

}  // namespace hearth::kernels::gpu::HEARTH_GPU
