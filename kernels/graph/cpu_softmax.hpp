// The steps of a softmax over each row's edges that do not depend on how the scores are found.
#pragma once

#include "graph/cpu_edge_values.hpp"
#include "platform/random.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// The slope of leaky_relu at `z`.
/// Branch-free even for one lane, where a score's sign would defeat the branch predictor.
template <class V, class A>
HEARTH_INLINE V leaky_slope(V z, A slope) {
  if constexpr (kLanesOf<V> == 1) {
    const A slopes[2] = {slope, 1};
    return slopes[z > 0];
  } else {
    return z > 0 ? splat<V>(A{1}) : splat<V>(slope);
  }
}

/// A selection, which unlike `z * leaky_slope` no later subtraction can fuse into an FMA. So
/// forward and backward round it alike.
template <class V, class A>
HEARTH_INLINE V leaky_relu(V z, A slope) {
  return z > 0 ? z : z * slope;
}

/// Writes 1 / sum of each row's `exponentials` to `normalizers`, as [row][G], and to `stats`, which
/// stands at the batch's first row. A piece's statistics get the sum itself.
template <class A, int G>
HEARTH_INLINE void find_normalizers(const Batch& batch, const EdgeValues<A, G>& exponentials,
                                    int64_t heads, A* stats, A* normalizers) {
  for (int row = 0; row < batch.rows; ++row) {
    const auto sum = exponentials.row_sum(batch, row);
    const auto normalizer = reciprocal_or_zero(sum);
    store(normalizers + row * G, normalizer);
    store(stats + (graph::kStats * row + 1) * heads, batch.piece < 0 ? normalizer : sum);
  }
}

/// Lane l of the result is `values[l / G]`.
template <int G, class U, int... I>
HEARTH_INLINE U repeat_each(U values, std::integer_sequence<int, I...> /*lanes*/) {
  if constexpr (G == 1) {
    return values;
  } else {
    return __builtin_shufflevector(values, values, (I / G)...);
  }
}

/// Fills `keep` with the dropout factor of each of the batch's edges, for heads from `head`.
template <class A, int G>
HEARTH_INLINE void dropout_factors(const DropoutRate& rate, const int64_t* edge_ids, int edges,
                                   int64_t head, EdgeValues<A, G>& keep) {
  constexpr int N = kLanes<A>;
  using U = Vec<uint32_t, N>;
  const DropoutMask mask(rate);
  uint32_t edge_keys[graph::kPieceEdges + N];
  for (int e = 0; e < edges; ++e) edge_keys[e] = mask.row_key(edge_ids[e]);
  store_raw(edge_keys + edges, U{});
  uint32_t head_keys[N];
  for (int lane = 0; lane < N; ++lane) head_keys[lane] = mask.column_key(head + lane % G);
  const auto scale = splat<Vec<A>>(static_cast<A>(rate.scale));
  for (int e = 0; e < edges; e += N / G) {
    const U keys = repeat_each<G>(load_raw<U>(edge_keys + e), std::make_integer_sequence<int, N>{});
    keep.set_flat(e * G, mask.keeps(keys ^ load_raw<U>(head_keys)) ? scale : Vec<A>{});
  }
}

template <class A, int G>
HEARTH_INLINE void apply_dropout(const DropoutRate& rate, const graph::Adjacency& adjacency,
                                 const Batch& batch, int64_t head, EdgeValues<A, G>& weights) {
  if (rate.seed == nullptr) return;
  EdgeValues<A, G> keep;
  dropout_factors(rate, adjacency.edge_ids + batch.first_edge, batch.edges, head, keep);
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) {
    weights.set_flat(i, weights.flat(i) * keep.flat(i));
  }
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
