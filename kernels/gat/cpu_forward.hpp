// Forward on the CPU: out[i] = the sum of softmax(z)[e] * x[j] over i's edges, as in params.hpp.
// Threads take batches of the edges grouped by target. For each group of heads they find the scores
// and their row maxima, then the exponentials of the whole batch, and then gather x once. The
// division by the sum waits for the end of the row, or for the merge of a hub's pieces.
#pragma once

#include "gat/cpu_gather.hpp"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// How many edges ahead the small per-node rows are prefetched.
inline constexpr int kScoreLookahead = 64;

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

/// Fills `weights` with exp(z - max). `maxima` is [row][kStats * heads]: read if `Known`, else
/// written.
template <bool Known, class A, int G>
HEARTH_INLINE void exponentials(const gat::Problem& p, const Batch& batch, int64_t head, A* maxima,
                                EdgeValues<A, G>& weights) {
  using V = Vec<A, G>;
  const int64_t heads = p.heads;
  const auto slope = static_cast<A>(p.negative_slope);
  const int32_t* sources = p.by_target.neighbors + batch.first_edge;
  const int32_t* upcoming = batch.ahead(p.by_target.neighbors, p.edges, kScoreLookahead);
  const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
  const A* score_src = static_cast<const A*>(p.score_src) + head;
  const A* score_dst = static_cast<const A*>(p.score_dst) + batch.first_row * heads + head;
  const A* edge_score = static_cast<const A*>(p.edge_score);
  weights.pad(batch.edges);
  for (int row = 0; row < batch.rows; ++row) {
    const V target_score = load<G>(score_dst + row * heads);
    const int begin = batch.starts[row];
    const int end = batch.starts[row + 1];
    V row_max = Known ? load<G>(maxima + row * gat::kStats * heads) : splat<V>(kLowest<A>);
    for (int e = begin; e < end; ++e) {
      prefetch(score_src + upcoming[e] * heads);
      V z = load<G>(score_src + sources[e] * heads) + target_score;
      if (edge_score != nullptr) z += load<G>(edge_score + edge_ids[e] * heads + head);
      z *= leaky_slope(z, slope);
      if constexpr (!Known) row_max = max(row_max, z);
      weights.set(e, z);
    }
    for (int e = begin; e < end; ++e) weights.set(e, weights.get(e) - row_max);
    if constexpr (!Known) store(maxima + row * gat::kStats * heads, row_max);
  }
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) weights.set_flat(i, exp(weights.flat(i)));
}

template <class A, int G>
HEARTH_INLINE void apply_dropout(const gat::Problem& p, const Batch& batch, int64_t head,
                                 EdgeValues<A, G>& weights) {
  if (p.dropout.seed == nullptr) return;
  EdgeValues<A, G> keep;
  dropout_factors(p.dropout, p.by_target.edge_ids + batch.first_edge, batch.edges, head, keep);
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) {
    weights.set_flat(i, weights.flat(i) * keep.flat(i));
  }
}

/// Everything before the gather. A piece's statistics hold its sum where a row's hold 1 / sum.
template <class A, int G>
[[gnu::noinline]] void forward_weights(const gat::Problem& p, const gat::Forward& f,
                                       const Batch& batch, int64_t head, EdgeValues<A, G>& weights,
                                       A* normalizers) {
  A* stats = batch.result<A>(f.stats, f.piece_stats, gat::kStats * p.heads) + head;
  exponentials</*Known=*/false>(p, batch, head, stats, weights);
  for (int row = 0; row < batch.rows; ++row) {
    const auto sum = weights.sum(batch.starts[row], batch.starts[row + 1]);
    const auto normalizer = reciprocal_or_zero(sum);
    store(normalizers + row * G, normalizer);
    store(stats + (gat::kStats * row + 1) * p.heads, batch.piece < 0 ? normalizer : sum);
  }
  apply_dropout(p, batch, head, weights);
  if (const A* edge_weight = static_cast<const A*>(p.edge_weight)) {
    const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
    for (int e = 0; e < batch.edges; ++e) weights.set(e, weights.get(e) * edge_weight[edge_ids[e]]);
  }
}

/// Combines the pieces of a hub, each of which has a softmax of its own, into the hub's row.
template <class T>
void merge_target_hub(const gat::Problem& p, const gat::Forward& f, int64_t hub) {
  using A = Accumulator<T>;
  const int64_t heads = p.heads;
  const int64_t row = p.by_target.hub_rows[hub];
  const int64_t first = p.by_target.hub_pieces[hub];
  const int64_t pieces = p.by_target.hub_pieces[hub + 1] - first;
  for (int64_t h = 0; h < heads; ++h) {
    A* piece_stats = static_cast<A*>(f.piece_stats) + first * gat::kStats * heads + h;
    OnlineSoftmax<A> softmax;
    for (int64_t k = 0; k < pieces; ++k)
      softmax.raise_max(piece_stats[gat::kStats * k * heads], exp<A>);
    for (int64_t k = 0; k < pieces; ++k) {
      A* stats = piece_stats + gat::kStats * k * heads;
      const OnlineSoftmax<A> piece{.row_max = stats[0], .sum = stats[heads]};
      stats[0] = softmax.merge(piece, exp<A>);  // The piece's factor replaces its maximum.
    }
    const A normalizer = softmax.normalizer();
    A* stats = static_cast<A*>(f.stats) + row * gat::kStats * heads + h;
    stats[0] = softmax.row_max;
    stats[heads] = normalizer;
    const A* parts = static_cast<const A*>(f.piece_rows) + (first * heads + h) * p.channels;
    T* out = static_cast<T*>(f.out) + (row * heads + h) * p.channels;
    for_each_vector<A>(p.channels, [&](int64_t c, auto width) {
      Vec<A, width> total{};
      for (int64_t k = 0; k < pieces; ++k) {
        total +=
            piece_stats[gat::kStats * k * heads] * load<width>(parts + k * heads * p.channels + c);
      }
      store(out + c, total * normalizer);
    });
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
      apply_dropout(p, batch, head, weights);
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
      auto g = make_gather<T>(p, p.by_target, batch, head, G, p.x, f.out, f.piece_rows);
      g.weights = weights.data;
      g.normalizers = normalizers;
      gather<T, /*Dots=*/false>(g);
    });
  });
  parallel_tasks(p.by_target.hubs, [&](int64_t hub, int) { merge_target_hub<T>(p, f, hub); });
  if (f.attention != nullptr) write_attention<A>(p, f);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
