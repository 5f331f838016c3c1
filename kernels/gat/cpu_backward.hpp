// Backward on the CPU. params.hpp has the formulas for dz and delta. Threads share three passes:
//   1. For each target, a record of what its edges need: score, max, 1 / sum and delta.
//   2. Over the edges grouped by source, one gather of grad_out. It gives grad_x and, through the
//      dot products, each edge's dz.
//   3. The sums of dz by target, scattered if they fit the cache and gathered if not.
#pragma once

#include "gat/cpu_forward.hpp"
#include "graph/cpu_tiles.hpp"
#include "platform/cpu/rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// `grad_score_dst[i] = sum of values[positions[k]]` over target i's edges k.
inline void sum_by_target(const gat::Problem& p, const gat::Backward& b, const void* values,
                          const int64_t* positions) {
  sum_edge_values(p.by_target, p.edges, p.dtype,
                  {values, positions, p.heads, b.grad_score_dst, b.piece_sums});
}

/// `grad_score_dst[i] = sum of edge_dz` over target i's edges, for when all those sums fit the
/// cache. It reads `edge_dz` in order, where `sum_by_target` would miss the cache for every edge.
/// Each part of the edges has sums of its own, and these are added in order.
template <class A>
void scatter_to_targets(const gat::Problem& p, const gat::Backward& b) {
  const int64_t parts = gat::scatter_parts(p);
  const int64_t heads = p.heads;
  const int64_t size = p.by_target.rows * heads;
  A* const part_sums = static_cast<A*>(b.part_sums);
  parallel_tasks(parts, [&](int64_t part, int) {
    fill_zeros(part_sums + part * size, size);
    for_each_group<A>(heads, [&](int64_t head, auto group) {
      const int64_t stride = heads;
      const int32_t* targets = p.by_source.neighbors;
      const A* dz = static_cast<const A*>(b.edge_dz) + head;
      A* sums = part_sums + part * size + head;
      const int64_t end = (part + 1) * p.edges / parts;
      for (int64_t e = part * p.edges / parts; e < end; ++e) {
        A* sum = sums + targets[e] * stride;
        store(sum, load<group>(sum) + load<group>(dz + e * stride));
      }
    });
  });
  constexpr int64_t kTaskSums = 4096;
  parallel_tasks(ceil_div(size, kTaskSums), [&](int64_t task, int) {
    const int64_t first = task * kTaskSums;
    const int64_t count = min(kTaskSums, size - first);
    A* totals = static_cast<A*>(b.grad_score_dst) + first;
    fill_zeros(totals, count);
    for (int64_t part = 0; part < parts; ++part) {
      const A* sums = part_sums + part * size + first;
      for (int64_t i = 0; i < count; ++i) totals[i] += sums[i];
    }
  });
}

/// The records of a group of heads lie together, as [field][head of the group].
template <class T, int G>
void write_group_records(const gat::Problem& p, const gat::Backward& b, int64_t head,
                         int64_t first_row, int64_t end_row) {
  using A = Accumulator<T>;
  const int64_t heads = p.heads;
  const int64_t channels = p.channels;
  const T* grad_out = static_cast<const T*>(b.grad_out);
  const T* out = static_cast<const T*>(b.out);
  const A* score_dst = static_cast<const A*>(p.score_dst);
  const A* attention_share =
      b.attention_delta != nullptr ? static_cast<const A*>(b.grad_score_dst) : nullptr;
  const A* stats = static_cast<const A*>(b.stats) + first_row * gat::kStats * heads + head;
  A* records = static_cast<A*>(b.records);
  for (int64_t row = first_row; row < end_row; ++row, stats += gat::kStats * heads) {
    const int64_t at = row * heads + head;
    auto delta = head_dots<G>(grad_out + at * channels, out + at * channels, channels);
    if (attention_share != nullptr) delta += load<G>(attention_share + at);
    A* record = records + gat::kRecordFields * at;
    store(record + gat::RecordScore * G, load<G>(score_dst + at));
    store(record + gat::RecordMax * G, load<G>(stats));
    store(record + gat::RecordNormalizer * G, load<G>(stats + heads));
    store(record + gat::RecordDelta * G, delta);
  }
}

template <class T>
void write_records(const gat::Problem& p, const gat::Backward& b) {
  constexpr int64_t kTaskElements = 1 << 14;
  const int64_t task_rows = kTaskElements / (p.heads * p.channels) + 1;
  parallel_row_tasks(ceil_div(p.by_target.rows, task_rows), [&](int64_t task, int) {
    const int64_t end = min((task + 1) * task_rows, p.by_target.rows);
    for_each_group<Accumulator<T>>(p.heads, [&](int64_t head, auto size) {
      write_group_records<T, size>(p, b, head, task * task_rows, end);
    });
  });
}

/// What the edges of one batch carry across the gather, for one group of heads.
template <class A, int G>
struct EdgeState {
  EdgeValues<A, G> kept;         ///< a * keep
  EdgeValues<A, G> weights;      ///< a * keep * edge_weight
  EdgeValues<A, G> slopes;       ///< leaky_relu'
  EdgeValues<A, G> delta_terms;  ///< a * delta
  EdgeValues<A, G> dots;         ///< <g[i], x[j]>
};

/// Each field of the records at `record(0)`, `record(1)` and so on, as one vector of full width.
template <class A, int G, class F>
HEARTH_INLINE void gather_records(const F& record, Vec<A>* fields) {
  if constexpr (G == 1 && kLanes<A> > 1) {
    static_assert(gat::kRecordFields == kBlockLanes);
#pragma GCC unroll 4
    for (int i = 0; i < kBlockLanes; ++i)
      fields[i] = gather_parts<kBlockLanes>([&](int k) { return record(k * kBlockLanes + i); });
    transpose_units<1, kBlockLanes>(fields);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < gat::kRecordFields; ++i)
      fields[i] = gather_parts<G>([&](int k) { return record(k) + i * G; });
  }
}

template <class A, int G>
[[gnu::noinline]] void recompute_weights(const gat::Problem& p, const gat::Backward& b,
                                         const Batch& batch, int64_t head, EdgeState<A, G>& s) {
  constexpr int kEdgesPerVector = kLanes<A> / G;
  const int64_t heads = p.heads;
  const int edges = batch.edges;
  const auto slope = static_cast<A>(p.negative_slope);
  const NeighborWindow targets(p.by_source, p.edges, batch);
  const int64_t* edge_ids = p.by_source.edge_ids + batch.first_edge;
  const A* records = static_cast<const A*>(b.records) + gat::kRecordFields * head;
  const auto record = [&](int e) { return records + targets[e] * gat::kRecordFields * heads; };
  const A* score_src = static_cast<const A*>(p.score_src) + batch.first_row * heads + head;
  // To stay in the first-level cache, two inputs of the loop below borrow arrays of the state. The
  // loop reads each of their values before it writes a result in its place.
  EdgeValues<A, G>& source_scores = s.dots;
  for (int row = 0; row < batch.rows; ++row)
    source_scores.fill_row(batch, row, load<G>(score_src + row * heads));
  source_scores.pad(edges);
  const bool with_edge_scores = p.edge_score != nullptr;
  EdgeValues<A, G>& edge_scores = s.slopes;
  if (with_edge_scores) {
    fill_zeros(edge_scores.data, round_up(edges * G, kLanes<A>));
    add_edge_scores(p, p.by_source, batch, head, edge_scores);
  }
  const bool dropout = p.dropout.seed != nullptr;
  if (dropout) dropout_factors(p.dropout, edge_ids, edges, head, s.kept);
  for (int e = 0; e < edges; e += kEdgesPerVector) {
#pragma GCC unroll 8
    for (int k = 0; k < kPrefetchesPerVector<A, G>; ++k) {
      for (int line = 0; line < gat::kRecordFields * G; line += kFloatsPerLine)
        prefetch(record(e + k + kScoreLookahead) + line);
    }
    const int i = e * G;
    Vec<A> fields[gat::kRecordFields];
    gather_records<A, G>([&](int k) { return record(e + k); }, fields);
    Vec<A> z = source_scores.flat(i) + fields[gat::RecordScore];
    if (with_edge_scores) z += edge_scores.flat(i);
    const Vec<A> a =
        exp(leaky_relu(z, slope) - fields[gat::RecordMax]) * fields[gat::RecordNormalizer];
    const Vec<A> kept = dropout ? a * s.kept.flat(i) : a;
    s.slopes.set_flat(i, leaky_slope(z, slope));
    s.delta_terms.set_flat(i, a * fields[gat::RecordDelta]);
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
  dz.copy_to(static_cast<A*>(b.edge_dz) + batch.first_edge * heads + head, heads, batch.edges);
  if (A* grad = static_cast<A*>(b.grad_edge_score)) {
    for (int e = 0; e < batch.edges; ++e) store(grad + at(e), dz.get(e));
  }
  A* sums = batch.result<A>(b.grad_score_src, b.piece_sums, heads) + head;
  for (int row = 0; row < batch.rows; ++row) store(sums + row * heads, dz.row_sum(batch, row));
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
  if (gat::scatter_parts(p) > 0) {
    scatter_to_targets<A>(p, b);
  } else {
    sum_by_target(p, b, b.edge_dz, p.source_positions);
  }
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
