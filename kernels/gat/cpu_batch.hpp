// How the CPU kernels divide a graph: into batches of edges, and a batch's heads into groups.
#pragma once

#include "gat/params.hpp"
#include "platform/cpu/parallel.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

inline constexpr int kBatchRows = 128;
inline constexpr int kMaxGroup = 8;

/// Consecutive whole rows with at most `kPieceEdges` edges between them, or one piece of a hub.
/// Short rows share a batch so that exponentials and dropout still fill whole vectors.
struct Batch {
  int64_t first_row;
  int64_t first_edge;
  int64_t piece;  ///< -1 for whole rows
  int rows;
  int edges;
  int starts[kBatchRows + 1];  ///< of each row, counted from `first_edge`

  /// Where the first row's results go: in `for_rows`, or for a piece in `for_pieces`.
  template <class A>
  HEARTH_INLINE A* result(void* for_rows, void* for_pieces, int64_t width) const {
    return piece < 0 ? static_cast<A*>(for_rows) + first_row * width
                     : static_cast<A*>(for_pieces) + piece * width;
  }

  /// `list` from this batch's first edge, moved up to `distance` edges ahead, for prefetching.
  template <class I>
  HEARTH_INLINE const I* ahead(const I* list, int64_t all_edges, int64_t distance) const {
    return list + first_edge + min(distance, all_edges - first_edge - edges);
  }
};

/// Calls `body(batch)` over the rows from `row` to before `end`, and skips the hubs.
template <class F>
HEARTH_INLINE void visit_rows(const gat::Adjacency& adjacency, int64_t row, int64_t end,
                              const F& body) {
  Batch batch;
  batch.piece = -1;
  batch.starts[0] = 0;
  while (row < end) {
    batch.first_row = row;
    batch.first_edge = adjacency.offsets[row];
    batch.rows = 0;
    for (; row < end && batch.rows < kBatchRows; ++row) {
      const int64_t edges = adjacency.offsets[row + 1] - batch.first_edge;
      if (edges > gat::kPieceEdges) break;
      batch.starts[++batch.rows] = static_cast<int>(edges);
    }
    if (batch.rows == 0) {
      ++row;  // A hub: its pieces are tasks of their own.
    } else {
      batch.edges = batch.starts[batch.rows];
      body(batch);
    }
  }
}

/// Calls `body(batch)` in parallel, over every row and piece. `width` is the work per edge.
template <class F>
void for_each_batch(const gat::Adjacency& adjacency, int64_t edges, int64_t width, const F& body) {
  // Work is counted in channels. Finding and weighting an edge costs about as much as 64 of them.
  constexpr int64_t kTaskWork = 1 << 19;
  constexpr int64_t kEdgeOverhead = 64;
  const int64_t task_edges = max<int64_t>(kTaskWork / (width + kEdgeOverhead), gat::kPieceEdges);
  const int64_t task_pieces = task_edges / gat::kPieceEdges;
  const int64_t mean_degree = edges / max<int64_t>(adjacency.rows, 1);
  const int64_t task_rows = task_edges / (mean_degree + 1) + 1;
  const int64_t piece_tasks = ceil_div(adjacency.pieces, task_pieces);
  parallel_tasks(piece_tasks + ceil_div(adjacency.rows, task_rows), [&](int64_t task, int) {
    if (task >= piece_tasks) {
      const int64_t row = (task - piece_tasks) * task_rows;
      visit_rows(adjacency, row, min(row + task_rows, adjacency.rows), body);
      return;
    }
    Batch batch;
    const int64_t end = min((task + 1) * task_pieces, adjacency.pieces);
    for (batch.piece = task * task_pieces; batch.piece < end; ++batch.piece) {
      const gat::Segment segment = piece_segment(adjacency, batch.piece);
      batch.first_row = segment.row;
      batch.first_edge = segment.begin;
      batch.rows = 1;
      batch.starts[0] = 0;
      batch.starts[1] = batch.edges = static_cast<int>(segment.end - segment.begin);
      body(batch);
    }
  });
}

/// Calls `body(first_head, size)` over groups of 8, 4, 2 and 1 heads, with `size` a constant. A
/// group's scores are one vector, so no head count needs padding or masks.
template <class A, int G = min(kMaxGroup, kLanes<A>), class F>
HEARTH_INLINE void for_each_group(int64_t heads, const F& body, int64_t head = 0) {
  for (; head + G <= heads; head += G) body(head, std::integral_constant<int, G>{});
  if constexpr (G > 1) for_each_group<A, G / 2>(heads, body, head);
}

/// One value for each edge of a batch and head of a group, as [edge][head].
template <class A, int G>
struct alignas(64) EdgeValues {
  A data[gat::kPieceEdges * G];

  HEARTH_INLINE Vec<A, G> get(int edge) const { return load<G>(data + edge * G); }
  HEARTH_INLINE void set(int edge, Vec<A, G> value) { store(data + edge * G, value); }
  // The same values as one flat array, in vectors of full width.
  HEARTH_INLINE Vec<A> flat(int index) const { return load<kLanes<A>>(data + index); }
  HEARTH_INLINE void set_flat(int index, Vec<A> value) { store(data + index, value); }

  /// Zeroes the last flat vector. Call it before filling, so that its spare lanes are defined.
  HEARTH_INLINE void pad(int edges) {
    if (edges > 0) set_flat((edges * G - 1) / kLanes<A> * kLanes<A>, Vec<A>{});
  }

  HEARTH_INLINE Vec<A, G> sum(int begin, int end) const {
    Vec<A, G> total{};
    for (int e = begin; e < end; ++e) total += get(e);
    return total;
  }
};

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
  uint32_t edge_keys[gat::kPieceEdges + N];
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

}  // namespace hearth::kernels::cpu::HEARTH_ISA
