// A layer's attention scores from its projected features, and their gradients, on the GPU. For the
// source's and the target's attention vector, with g the gradient of the score:
//   score[n, h]  = <x[n, h], vector[h]>
//   grad_x[n, h] = the sum of g[n, h] * vector[h] over both vectors
//   grad_vector[h] = the sum of g[n, h] * x[n, h] over the nodes, left as partial sums
#pragma once

#include "gat/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::gat {

/// A lane group for each head of each node.
template <class T, int N>
struct ScoresForward : FlatKernel {
  Scores p;
  int group_width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, group_width);
    if (place.index >= p.nodes) return;
    const int64_t at = place.index * p.heads + place.head;
    float totals[Scores::kSides] = {};
    for (int64_t c = place.slot * N; c < p.channels; c += int64_t{group_width} * N) {
      const auto x = load_floats<N>(static_cast<const T*>(p.x) + at * p.channels + c);
      HEARTH_UNROLL
      for (int s = 0; s < Scores::kSides; ++s) {
        if (s >= p.sides) continue;
        const auto* vector = static_cast<const float*>(p.side[s].vector);
        totals[s] += dot(x, load_pack<N>(vector + place.head * p.channels + c));
      }
    }
    HEARTH_UNROLL
    for (int s = 0; s < Scores::kSides; ++s) {
      if (s >= p.sides) continue;
      const float score = LaneGroup{group_width}.sum(totals[s]);
      if (place.slot == 0) static_cast<float*>(p.side[s].score)[at] = score;
    }
  }
};

/// A thread for each `N` columns of each partial sum of the vectors' gradients.
template <class T, int N>
struct ScoresBackward : FlatKernel {
  Scores p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, p.channels / N);
    const int64_t first = place.index * kScoreRows;
    if (first >= p.nodes) return;
    const int64_t width = p.heads * p.channels;
    const int64_t column = place.head * p.channels + place.slot * N;
    Pack<float, N> vectors[Scores::kSides] = {};
    Pack<float, N> parts[Scores::kSides] = {};
    HEARTH_UNROLL
    for (int s = 0; s < Scores::kSides; ++s) {
      if (s < p.sides)
        vectors[s] = load_pack<N>(static_cast<const float*>(p.side[s].vector) + column);
    }
    for (int64_t node = first; node < min(first + kScoreRows, p.nodes); ++node) {
      const auto x = load_floats<N>(static_cast<const T*>(p.x) + node * width + column);
      Pack<float, N> grad_x{};
      HEARTH_UNROLL
      for (int s = 0; s < Scores::kSides; ++s) {
        if (s >= p.sides) continue;
        const float g = read(p.side[s].grad_score, node * p.heads + place.head);
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) {
          grad_x[i] += g * vectors[s][i];
          parts[s][i] += g * x[i];
        }
      }
      store_floats(static_cast<T*>(p.grad_x) + node * width + column, grad_x);
    }
    float* out = static_cast<float*>(p.vector_parts) + place.index * p.sides * width + column;
    HEARTH_UNROLL
    for (int s = 0; s < Scores::kSides; ++s) {
      if (s < p.sides) store_pack(out + s * width, parts[s]);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::gat
