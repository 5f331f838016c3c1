// Forward on the CPU, over the edges grouped by target. For each batch and group of heads: the
// scores and their row maxima, exponentials over the flat batch, then one gather of x. The
// division by the sum waits for the end of the row, or for the merge of a hub's pieces.
#pragma once

#include "gat/cpu_gather.hpp"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// How many edges ahead the small per-node rows are prefetched.
inline constexpr int kScoreLookahead = 64;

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

/// Fills `weights` with exp(z - max). `maxima` is [row][2 * heads]: read if `Known`, else written.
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
    const V own = load<G>(score_dst + row * heads);
    const int begin = batch.starts[row];
    const int end = batch.starts[row + 1];
    V top = Known ? load<G>(maxima + row * 2 * heads) : splat<V>(kLowest<A>);
    for (int e = begin; e < end; ++e) {
      prefetch(score_src + upcoming[e] * heads);
      V z = load<G>(score_src + sources[e] * heads) + own;
      if (edge_score != nullptr) z += load<G>(edge_score + edge_ids[e] * heads + head);
      z *= leaky_slope(z, slope);
      if constexpr (!Known) top = max(top, z);
      weights.set(e, z);
    }
    for (int e = begin; e < end; ++e) weights.set(e, weights.get(e) - top);
    if constexpr (!Known) store(maxima + row * 2 * heads, top);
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
                                       A* row_scales) {
  A* stats = batch.result<A>(f.stats, f.piece_stats, 2 * p.heads) + head;
  exponentials<false>(p, batch, head, stats, weights);
  for (int row = 0; row < batch.rows; ++row) {
    const auto sum = weights.sum(batch.starts[row], batch.starts[row + 1]);
    const auto scale = reciprocal_or_zero(sum);
    store(row_scales + row * G, scale);
    store(stats + (2 * row + 1) * p.heads, batch.piece < 0 ? scale : sum);
  }
  apply_dropout(p, batch, head, weights);
  if (const A* edge_weight = static_cast<const A*>(p.edge_weight)) {
    const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
    for (int e = 0; e < batch.edges; ++e) weights.set(e, weights.get(e) * edge_weight[edge_ids[e]]);
  }
}

template <class T>
void merge_target_hub(const gat::Problem& p, const gat::Forward& f, int64_t hub) {
  using A = Accumulator<T>;
  const int64_t heads = p.heads;
  const int64_t row = p.by_target.hub_rows[hub];
  const int64_t first = p.by_target.hub_pieces[hub];
  const int64_t pieces = p.by_target.hub_pieces[hub + 1] - first;
  for (int64_t h = 0; h < heads; ++h) {
    A* piece_stats = static_cast<A*>(f.piece_stats) + first * 2 * heads + h;
    OnlineSoftmax<A> softmax;
    for (int64_t k = 0; k < pieces; ++k) softmax.raise(piece_stats[2 * k * heads], exp<A>);
    for (int64_t k = 0; k < pieces; ++k) {
      A* piece = piece_stats + 2 * k * heads;  // Its maximum gives way to its factor.
      piece[0] = softmax.merge({piece[0], piece[heads]}, exp<A>);
    }
    const A scale = softmax.normalizer();
    A* stats = static_cast<A*>(f.stats) + row * 2 * heads + h;
    stats[0] = softmax.top;
    stats[heads] = scale;
    const A* parts = static_cast<const A*>(f.piece_rows) + (first * heads + h) * p.channels;
    T* out = static_cast<T*>(f.out) + (row * heads + h) * p.channels;
    for_each_vector<A>(p.channels, [&](int64_t c, auto width) {
      Vec<A, width> total{};
      for (int64_t k = 0; k < pieces; ++k) {
        total += piece_stats[2 * k * heads] * load<width>(parts + k * heads * p.channels + c);
      }
      store(out + c, total * scale);
    });
  }
}

template <class A>
void write_attention(const gat::Problem& p, const gat::Forward& f) {
  for_each_batch(p.by_target, p.edges, p.heads, [&](const Batch& batch) {
    for_each_group<A>(p.heads, [&](int64_t head, auto size) {
      constexpr int G = size;
      const int64_t* edge_ids = p.by_target.edge_ids + batch.first_edge;
      A* stats = static_cast<A*>(f.stats) + batch.first_row * 2 * p.heads + head;
      EdgeValues<A, G> weights;
      exponentials<true>(p, batch, head, stats, weights);
      apply_dropout(p, batch, head, weights);
      for (int row = 0; row < batch.rows; ++row) {
        const auto scale = load<G>(stats + (2 * row + 1) * p.heads);
        for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e) {
          store(static_cast<A*>(f.attention) + edge_ids[e] * p.heads + head,
                weights.get(e) * scale);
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
      A row_scales[kBatchRows * G];
      forward_weights(p, f, batch, head, weights, row_scales);
      auto g = make_gather<T>(p, p.by_target, batch, head, G, p.x, f.out, f.piece_rows);
      g.weights = weights.data;
      g.row_scales = row_scales;
      gather<T, false>(g);
    });
  });
  parallel_tasks(p.by_target.hubs, [&](int64_t hub, int) { merge_target_hub<T>(p, f, hub); });
  if (f.attention != nullptr) write_attention<A>(p, f);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
