// Forward on the CPU: out[i] = the sum of softmax(z)[e] * x[j] over i's edges, as in params.hpp.
// Threads take batches of the edges grouped by target. For each group of heads they find the scores
// and their row maxima, then the exponentials of the whole batch, and then gather x once. The
// division by the sum waits for the end of the row, or for the merge of a hub's pieces.
#pragma once

#include "gat/params.hpp"
#include "graph/cpu_gather.hpp"
#include "graph/cpu_hubs.hpp"
#include "graph/cpu_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// With one head, the loads of many edges are in flight at once, and prefetches only add work.
template <class A, int G>
inline constexpr int kPrefetchesPerVector = G > 1 ? kLanes<A> / G : 0;

/// Adds each edge's own score to `z`, if the edges have any.
template <class A, int G>
HEARTH_INLINE void add_edge_scores(const gat::Problem& p, const graph::Adjacency& adjacency,
                                   const Batch& batch, int64_t head, EdgeValues<A, G>& z) {
  const A* edge_score = static_cast<const A*>(p.edge_score);
  if (edge_score == nullptr) return;
  const int64_t* edge_ids = adjacency.edge_ids + batch.first_edge;
  for (int e = 0; e < batch.edges; ++e)
    z.set(e, z.get(e) + load<G>(edge_score + edge_ids[e] * p.heads + head));
}

/// Fills `weights` with exp(z - max). `maxima` is [row][kStats * heads]: read if `Known`, else
/// written.
template <bool Known, class A, int G>
HEARTH_INLINE void exponentials(const gat::Problem& p, const Batch& batch, int64_t head, A* maxima,
                                EdgeValues<A, G>& weights) {
  constexpr int kEdgesPerVector = kLanes<A> / G;
  const int64_t heads = p.heads;
  const int edges = batch.edges;
  const auto slope = static_cast<A>(p.negative_slope);
  const NeighborWindow sources(p.by_target, p.edges, batch);
  const A* score_src = static_cast<const A*>(p.score_src) + head;
  const A* score_dst = static_cast<const A*>(p.score_dst) + batch.first_row * heads + head;
  EdgeValues<A, G> of_row;
  for (int row = 0; row < batch.rows; ++row)
    of_row.fill_row(batch, row, load<G>(score_dst + row * heads));
  of_row.pad(edges);
  weights.pad(edges);
  for (int e = 0; e < edges; e += kEdgesPerVector) {
#pragma GCC unroll 8
    for (int k = 0; k < kPrefetchesPerVector<A, G>; ++k)
      prefetch(score_src + sources[e + k + kScoreLookahead] * heads);
    const Vec<A> gathered =
        gather_parts<G>([&](int k) { return score_src + sources[e + k] * heads; });
    weights.set_flat(e * G, gathered + of_row.flat(e * G));
  }
  add_edge_scores(p, p.by_target, batch, head, weights);
  for (int i = 0; i < edges * G; i += kLanes<A>)
    weights.set_flat(i, leaky_relu(weights.flat(i), slope));
  for (int row = 0; row < batch.rows; ++row) {
    A* row_max = maxima + row * gat::kStats * heads;
    if constexpr (!Known) store(row_max, weights.row_max(batch, row));
    of_row.fill_row(batch, row, load<G>(row_max));
  }
  for (int i = 0; i < edges * G; i += kLanes<A>)
    weights.set_flat(i, exp(weights.flat(i) - of_row.flat(i)));
}

/// Everything before the gather.
template <class A, int G>
[[gnu::noinline]] void forward_weights(const gat::Problem& p, const gat::Forward& f,
                                       const Batch& batch, int64_t head, EdgeValues<A, G>& weights,
                                       A* normalizers) {
  A* stats = batch.result<A>(f.stats, f.piece_stats, gat::kStats * p.heads) + head;
  exponentials</*Known=*/false>(p, batch, head, stats, weights);
  find_normalizers(batch, weights, p.heads, stats, normalizers);
  apply_dropout(p.dropout, p.by_target, batch, head, weights);
  if (const A* edge_weight = static_cast<const A*>(p.edge_weight)) {
    const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
    for (int e = 0; e < batch.edges; ++e) weights.set(e, weights.get(e) * edge_weight[edge_ids[e]]);
  }
}

template <class A>
void write_attention(const gat::Problem& p, const gat::Forward& f) {
  for_each_batch(p.by_target, p.edges, p.heads, [&](const Batch& batch) {
    for_each_group<A>(p.heads, [&](int64_t head, auto size) {
      constexpr int G = size;
      const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
      A* stats = static_cast<A*>(f.stats) + batch.first_row * gat::kStats * p.heads + head;
      EdgeValues<A, G> weights;
      exponentials</*Known=*/true>(p, batch, head, stats, weights);
      apply_dropout(p.dropout, p.by_target, batch, head, weights);
      for (int row = 0; row < batch.rows; ++row) {
        const auto normalizer = load<G>(stats + (gat::kStats * row + 1) * p.heads);
        for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e) {
          store(static_cast<A*>(f.attention) + edge_ids[e] * p.heads + head,
                weights.get(e) * normalizer);
        }
      }
    });
  });
}

template <class T>
void gat_forward(const gat::Problem& p, const gat::Forward& f) {
  using A = Accumulator<T>;
  for_each_batch(p.by_target, p.edges, p.heads * p.channels, [&](const Batch& batch) {
    for_each_group<A>(p.heads, [&](int64_t head, auto size) {
      constexpr int G = size;
      EdgeValues<A, G> weights;
      A normalizers[kBatchRows * G];
      forward_weights(p, f, batch, head, weights, normalizers);
      auto g = make_gather<T>({p.by_target, p.edges, p.heads, p.channels}, batch, head, G, p.x,
                              f.out, f.piece_rows);
      g.weights = weights.data;
      g.normalizers = normalizers;
      gather_sums(g);
    });
  });
  merge_softmax_hubs(p.by_target, p.dtype, p.heads, p.channels,
                     {f.out, f.stats, f.piece_rows, f.piece_stats});
  if (f.attention != nullptr) write_attention<A>(p, f);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
