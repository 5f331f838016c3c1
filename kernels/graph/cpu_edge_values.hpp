// Values on the edges of a batch, and the steps between them and values on its rows.
//
// Most rows are short and of unequal length, so a loop over one row's edges ends in a mispredicted
// branch. These steps take a fixed run of edges at once, and mask or overwrite what lies beyond.
#pragma once

#include "graph/cpu_batch.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// A full vector that holds the lanes of `part` again and again.
template <class A, class V>
HEARTH_INLINE Vec<A> repeated(V part) {
  if constexpr (kLanesOf<V> == 1) {
    return splat<Vec<A>>(part);
  } else if constexpr (kLanesOf<V> == kLanes<A>) {
    return part;
  } else {
    return repeated<A>(concatenate(part, part));
  }
}

/// A vector of `N` lanes, whose part k is the `G` values at `address(k)`.
template <int G, int N = 0, int First = 0, class F>
HEARTH_INLINE auto gather_parts(const F& address) {
  using A = std::remove_cvref_t<decltype(*address(0))>;
  constexpr int kWidth = N > 0 ? N : kLanes<A>;
  if constexpr (kWidth == G) {
    return load<G>(address(First));
  } else if constexpr (G == 1 && kWidth == kBlockLanes) {
    return Vec<A, 4>{*address(First), *address(First + 1), *address(First + 2),
                     *address(First + 3)};
  } else {
    return concatenate(gather_parts<G, kWidth / 2, First>(address),
                       gather_parts<G, kWidth / 2, First + kWidth / 2 / G>(address));
  }
}

/// One value for each edge of a batch and head of a group, as [edge][head].
template <class A, int G>
struct alignas(64) EdgeValues {
  static constexpr int W = kLanes<A>;
  static constexpr int kRunEdges = 16;
  static constexpr int kMostRunVectors = 4;
  static constexpr int kRunVectors = min(max(kRunEdges * G / W, 1), kMostRunVectors);
  static constexpr int kRun = kRunVectors * W;  ///< In values.

  A data[graph::kPieceEdges * G + kRun];

  HEARTH_INLINE Vec<A, G> get(int edge) const { return load<G>(data + edge * G); }
  HEARTH_INLINE void set(int edge, Vec<A, G> value) { store(data + edge * G, value); }
  // The same values as one flat array, in vectors of full width.
  HEARTH_INLINE Vec<A> flat(int index) const { return load<W>(data + index); }
  HEARTH_INLINE void set_flat(int index, Vec<A> value) { store(data + index, value); }

  /// Zeroes the values after the last edge's, which whole vectors and runs read too.
  HEARTH_INLINE void pad(int edges) { set_run(edges * G, Vec<A>{}); }

  /// Gives `value` to the edges of `row`, and to some after them. So fill rows in ascending order.
  HEARTH_INLINE void fill_row(const Batch& batch, int row, Vec<A, G> value) {
    const int end = batch.starts[row + 1] * G;
    int at = batch.starts[row] * G;
    for (; at + kRun < end; at += kRun) set_run(at, repeated<A>(value));
    set_run(at, repeated<A>(value));
  }

  HEARTH_INLINE Vec<A, G> row_sum(const Batch& batch, int row) const {
    return reduce(batch, row, 0, [](auto a, auto b) { return a + b; });
  }

  HEARTH_INLINE Vec<A, G> row_max(const Batch& batch, int row) const {
    return reduce(batch, row, kLowest<A>, [](auto a, auto b) { return b > a ? b : a; });
  }

  /// Writes the values of `edges` edges to `to`, whose edges are `stride` apart.
  HEARTH_INLINE void copy_to(A* to, int64_t stride, int edges) const {
    if (stride == G) return static_cast<void>(__builtin_memcpy(to, data, sizeof(A) * G * edges));
    for (int e = 0; e < edges; ++e) store(to + e * stride, get(e));
  }

 private:
  HEARTH_INLINE void set_run(int at, Vec<A> value) {
#pragma GCC unroll 8
    for (int v = 0; v < kRunVectors; ++v) set_flat(at + v * W, value);
  }

  template <class F>
  HEARTH_INLINE Vec<A, G> reduce(const Batch& batch, int row, A identity, const F& combine) const {
    const int end = batch.starts[row + 1] * G;
    int at = batch.starts[row] * G;
    Vec<A> totals[2] = {splat<Vec<A>>(identity), splat<Vec<A>>(identity)};  // Two chains.
    for (; at + kRun < end; at += kRun) {
#pragma GCC unroll 8
      for (int v = 0; v < kRunVectors; ++v)
        totals[v % 2] = combine(totals[v % 2], flat(at + v * W));
    }
#pragma GCC unroll 8
    for (int v = 0; v < kRunVectors; ++v) {
      const Vec<A> own = select_first(end - at, flat(at + v * W), splat<Vec<A>>(identity), v * W);
      totals[v % 2] = combine(totals[v % 2], own);
    }
    return fold_to<G>(combine(totals[0], totals[1]), combine);
  }
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
