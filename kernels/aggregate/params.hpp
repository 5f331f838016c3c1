// What the kernels of a neighbourhood's sum and maximum are given, which serve GraphSAGE, GCN and
// pooling. Every array is dense and row-major, and starts at a multiple of 16 bytes.
//
// Over the edges e from source j to target i, with g the gradient of out:
//   sum:  out[i] = target_scale[i] * the sum of edge_weight[e] * source_scale[j] * x[j]
//         grad_x is the same sum of g, over the edges grouped by source
//         grad_edge_weight[e] = target_scale[i] * source_scale[j] * <g[i], x[j]>
//   max:  out[i] = the largest x[j] in each channel, which ties[i] of the edges reach
//         grad_x[j] = the sum of g[i] / ties[i], in the channels where x[j] equals out[i]
// A target without edges gets zeros.
#pragma once

#include "graph/adjacency.hpp"

namespace hearth::kernels::aggregate {

/// Arrays marked T hold `dtype`; the other untyped ones hold its accumulator type.
struct Rows {
  graph::Adjacency adjacency;
  int64_t edges = 0;
  int64_t width = 0;
  DType dtype = DType::Float32;
  const void* features = nullptr;  ///< T [neighbours, width]
  void* out = nullptr;             ///< T [rows, width]
  void* piece_rows = nullptr;      ///< scratch [pieces, width]
};

/// Each may be null, which stands for ones.
struct Factors {
  const void* of_edge = nullptr;      ///< [edges], in the caller's order
  const void* of_neighbor = nullptr;  ///< [neighbours]
  const void* of_row = nullptr;       ///< [rows]
};

/// `dots[e] = <grad_out[i], x[j]>`, times the factors of the row i and the neighbour j.
struct EdgeDots {
  graph::Plan plan;
  int64_t width = 0;
  DType dtype = DType::Float32;
  const void* x = nullptr;         ///< T [sources, width]
  const void* grad_out = nullptr;  ///< T [targets, width]
  Factors factors;
  void* dots = nullptr;  ///< [edges], in the caller's order
};

struct Ties {
  void* of_rows = nullptr;    ///< [rows, width]; 1 for a row without edges
  void* of_pieces = nullptr;  ///< scratch [pieces, width]
};

/// The rows are the sources, and their `features` are the targets' maxima.
struct MaxBackward {
  const void* x = nullptr;       ///< T [sources, width]
  const void* shares = nullptr;  ///< [targets, width] g / ties
};

/// A maximum, and how many values reach it. NaN wins. `V` is `A`, or a vector of it.
template <class A, class V = A>
struct RunningMax {
  V value = V{} - static_cast<A>(__builtin_huge_valf());
  V ties{};

  HEARTH_INLINE void add(V x, V count) {
    const V candidate = x > value ? x : value;
    const V next = x == x ? candidate : x;  // NOLINT(misc-redundant-expression): a test for NaN.
    ties = (next == value ? ties : V{}) + (next == x ? count : V{});
    value = next;
  }
};

/// One build of the kernels. They write every element of every output, and need a width above zero.
struct Kernels {
  void (*sum)(const Rows&, const Factors&, void* stream);
  void (*edge_dots)(const EdgeDots&, void* stream);
  void (*max)(const Rows&, const Ties&, void* stream);
  void (*max_backward)(const Rows&, const MaxBackward&, void* stream);
};

}  // namespace hearth::kernels::aggregate
