// Backward on the CPU. params.hpp has the formulas for dz and delta. Threads share three passes:
//   1. For each target, a record of what its edges need: score, max, 1 / sum and delta.
//   2. Over the edges grouped by source, one gather of grad_out. It gives grad_x and, through the
//      dot products, each edge's dz.
//   3. The sums of dz by target.
#pragma once

#include "gat/cpu_forward.hpp"
#include "graph/cpu_tiles.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// `grad_score_dst[i] = sum of values[positions[k]]` over target i's edges k.
inline void sum_by_target(const gat::Problem& p, const gat::Backward& b, const void* values,
                          const int64_t* positions) {
  sum_edge_values(p.by_target, p.edges, p.dtype,
                  {values, positions, p.heads, b.grad_score_dst, b.piece_sums});
}

/// The records of a group of heads lie together, as [field][head of the group].
template <class T>
void write_records(const gat::Problem& p, const gat::Backward& b) {
  using A = Accumulator<T>;
  const int64_t heads = p.heads;
  constexpr int64_t kTaskElements = 1 << 16;
  const int64_t task_rows = kTaskElements / (heads * p.channels) + 1;
  parallel_tasks(ceil_div(p.by_target.rows, task_rows), [&](int64_t task, int) {
    const int64_t end = min((task + 1) * task_rows, p.by_target.rows);
    for (int64_t row = task * task_rows; row < end; ++row) {
      for_each_group<A>(heads, [&](int64_t head, auto size) {
        constexpr int G = size;
        const int64_t at = row * heads + head;
        const A* stats = static_cast<const A*>(b.stats) + row * gat::kStats * heads + head;
        auto delta = head_dots<G>(static_cast<const T*>(b.grad_out) + at * p.channels,
                                  static_cast<const T*>(b.out) + at * p.channels, p.channels);
        if (b.attention_delta != nullptr) delta += load<G>(static_cast<A*>(b.grad_score_dst) + at);
        A* record = static_cast<A*>(b.records) + gat::kRecordFields * at;
        store(record + gat::RecordScore * G, load<G>(static_cast<const A*>(p.score_dst) + at));
        store(record + gat::RecordMax * G, load<G>(stats));
        store(record + gat::RecordNormalizer * G, load<G>(stats + heads));
        store(record + gat::RecordDelta * G, delta);
      });
    }
  });
}

/// What the edges of one batch carry across the gather, for one group of heads.
template <class A, int G>
struct EdgeState {
  EdgeValues<A, G> kept;         ///< a * keep
  EdgeValues<A, G> weights;      ///< a * keep * edge_weight
  EdgeValues<A, G> slopes;       ///< leaky_relu'
  EdgeValues<A, G> delta_terms;  ///< a * delta
  EdgeValues<A, G> dots;         ///< <g[i], x[j]>, and 1 / sum until the gather
};

template <class A, int G>
[[gnu::noinline]] void recompute_weights(const gat::Problem& p, const gat::Backward& b,
                                         const Batch& batch, int64_t head, EdgeState<A, G>& s) {
  using V = Vec<A, G>;
  const int64_t heads = p.heads;
  const auto slope = static_cast<A>(p.negative_slope);
  const int32_t* targets = p.by_source.neighbors + batch.first_edge;
  const int32_t* upcoming = batch.ahead(p.by_source.neighbors, p.edges, kScoreLookahead);
  const int64_t* edge_ids = p.by_source.edge_ids + batch.first_edge;
  const A* records = static_cast<const A*>(b.records) + gat::kRecordFields * head;
  const A* score_src = static_cast<const A*>(p.score_src) + batch.first_row * heads + head;
  const A* edge_score = static_cast<const A*>(p.edge_score);
  // Subtracted in a pass of its own: fused into an FMA, it would not round as it did in forward.
  EdgeValues<A, G> maxima;
  maxima.pad(batch.edges);
  s.weights.pad(batch.edges);
  s.slopes.pad(batch.edges);
  s.delta_terms.pad(batch.edges);
  s.dots.pad(batch.edges);
  for (int row = 0; row < batch.rows; ++row) {
    const V source_score = load<G>(score_src + row * heads);
    const int end = batch.starts[row + 1];
    for (int e = batch.starts[row]; e < end; ++e) {
      for (int line = 0; line < gat::kRecordFields * G; line += kFloatsPerLine) {
        prefetch(records + upcoming[e] * gat::kRecordFields * heads + line);
      }
      const A* record = records + targets[e] * gat::kRecordFields * heads;
      V z = source_score + load<G>(record + gat::RecordScore * G);
      if (edge_score != nullptr) z += load<G>(edge_score + edge_ids[e] * heads + head);
      const V factor = leaky_slope(z, slope);
      s.slopes.set(e, factor);
      s.weights.set(e, z * factor);
      maxima.set(e, load<G>(record + gat::RecordMax * G));
      s.dots.set(e, load<G>(record + gat::RecordNormalizer * G));
      s.delta_terms.set(e, load<G>(record + gat::RecordDelta * G));
    }
  }
  const bool dropout = p.dropout.seed != nullptr;
  if (dropout) dropout_factors(p.dropout, edge_ids, batch.edges, head, s.kept);
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) {
    const Vec<A> a = exp(s.weights.flat(i) - maxima.flat(i)) * s.dots.flat(i);
    const Vec<A> kept = dropout ? a * s.kept.flat(i) : a;
    s.delta_terms.set_flat(i, a * s.delta_terms.flat(i));
    s.kept.set_flat(i, kept);
    s.weights.set_flat(i, kept);
  }
  if (const A* edge_weight = static_cast<const A*>(p.edge_weight)) {
    for (int e = 0; e < batch.edges; ++e)
      s.weights.set(e, s.kept.get(e) * edge_weight[edge_ids[e]]);
  }
}

template <class A, int G>
[[gnu::noinline]] void score_gradients(const gat::Problem& p, const gat::Backward& b,
                                       const Batch& batch, int64_t head, EdgeState<A, G>& s) {
  const int64_t heads = p.heads;
  const int64_t* edge_ids = p.by_source.edge_ids + batch.first_edge;
  const auto at = [&](int e) { return edge_ids[e] * heads + head; };
  if (A* grad = static_cast<A*>(b.grad_edge_weight)) {
    for (int e = 0; e < batch.edges; ++e) store(grad + at(e), s.kept.get(e) * s.dots.get(e));
  }
  if (const A* grad = static_cast<const A*>(b.grad_attention)) {
    for (int e = 0; e < batch.edges; ++e) {
      s.delta_terms.set(e, s.delta_terms.get(e) - s.kept.get(e) * load<G>(grad + at(e)));
    }
  }
  EdgeValues<A, G>& dz = s.dots;
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) {
    dz.set_flat(i, (s.weights.flat(i) * s.dots.flat(i) - s.delta_terms.flat(i)) * s.slopes.flat(i));
  }
  A* edge_dz = static_cast<A*>(b.edge_dz) + batch.first_edge * heads + head;
  for (int e = 0; e < batch.edges; ++e) store(edge_dz + e * heads, dz.get(e));
  if (A* grad = static_cast<A*>(b.grad_edge_score)) {
    for (int e = 0; e < batch.edges; ++e) store(grad + at(e), dz.get(e));
  }
  A* sums = batch.result<A>(b.grad_score_src, b.piece_sums, heads) + head;
  for (int row = 0; row < batch.rows; ++row) {
    store(sums + row * heads, dz.sum(batch.starts[row], batch.starts[row + 1]));
  }
}

template <class T>
void gat_backward(const gat::Problem& p, const gat::Backward& b) {
  using A = Accumulator<T>;
  const int64_t width = p.heads * p.channels;
  // grad_score_dst holds the part of delta from grad_attention until the records are written.
  if (b.attention_delta != nullptr) sum_by_target(p, b, b.attention_delta, p.by_target.edge_ids);
  write_records<T>(p, b);
  for_each_batch(p.by_source, p.edges, width, [&](const Batch& batch) {
    for_each_group<A>(p.heads, [&](int64_t head, auto size) {
      constexpr int G = size;
      EdgeState<A, G> state;
      recompute_weights(p, b, batch, head, state);
      auto g = make_gather<T>({p.by_source, p.edges, p.heads, p.channels}, batch, head, G,
                              b.grad_out, b.grad_x, b.piece_rows);
      g.weights = state.weights.data;
      g.dots = state.dots.data;
      g.own_features = static_cast<const T*>(p.x) + batch.first_row * width + head * p.channels;
      gather_sums_and_dots(g);
      score_gradients(p, b, batch, head, state);
    });
  });
  sum_hub_pieces(p.by_source, p.dtype, b.piece_rows, b.grad_x, width);
  sum_hub_pieces(p.by_source, graph::accumulator_of(p.dtype), b.piece_sums, b.grad_score_src,
                 p.heads);
  sum_by_target(p, b, b.edge_dz, p.source_positions);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
