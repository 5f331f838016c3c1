// How the CPU kernels divide a graph: into batches of edges, and a batch's heads into groups.
#pragma once

#include "graph/adjacency.hpp"
#include "platform/cpu/parallel.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

inline constexpr int kBatchRows = 128;
inline constexpr int kMaxGroup = 8;

/// How many edges ahead the small rows of scores are prefetched.
inline constexpr int kScoreLookahead = 32;

/// Consecutive whole rows with at most `kPieceEdges` edges between them, or one piece of a hub.
/// Short rows share a batch so that exponentials and dropout still fill whole vectors.
struct Batch {
  int64_t first_row;
  int64_t first_edge;
  int64_t piece;  ///< -1 for whole rows
  int64_t task;   ///< It depends on the sizes alone, so a task may keep a partial sum.
  int thread;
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

/// The neighbours of a batch's edges and of some later ones, which past the graph's end are node 0.
/// So a loop may run over whole vectors of edges, and look `kScoreLookahead` edges ahead.
class NeighborWindow {
 public:
  HEARTH_INLINE NeighborWindow(const graph::Adjacency& adjacency, int64_t edges, const Batch& batch)
      : at_(adjacency.neighbors + batch.first_edge) {
    const int64_t left = edges - batch.first_edge;
    if (left >= kSize) return;
    for (int e = 0; e < kSize; ++e) padded_[e] = e < left ? at_[e] : 0;
    at_ = padded_;
  }
  NeighborWindow(const NeighborWindow&) = delete;

  HEARTH_INLINE int64_t operator[](int edge) const { return at_[edge]; }

 private:
  static constexpr int kSize = graph::kPieceEdges + kScoreLookahead;

  const int32_t* at_;
  int32_t padded_[kSize];
};

/// Calls `body(batch)` over the rows from `row` to before `end`, and skips the hubs.
template <class F>
HEARTH_INLINE void visit_rows(const graph::Adjacency& adjacency, int64_t row, int64_t end,
                              Batch& batch, const F& body) {
  batch.piece = -1;
  batch.starts[0] = 0;
  while (row < end) {
    batch.first_row = row;
    batch.first_edge = adjacency.offsets[row];
    batch.rows = 0;
    for (; row < end && batch.rows < kBatchRows; ++row) {
      const int64_t edges = adjacency.offsets[row + 1] - batch.first_edge;
      if (edges > graph::kPieceEdges) break;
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

/// Divides the pieces and the rows into tasks of about equal work. `width` is the work per edge.
struct Tasks {
  HEARTH_INLINE Tasks(const graph::Adjacency& adjacency, int64_t edges, int64_t width) {
    // Work is counted in channels. Finding and weighting an edge costs about as much as 64 of them.
    constexpr int64_t kTaskWork = 1 << 19;
    constexpr int64_t kEdgeOverhead = 64;
    const int64_t task_edges =
        max<int64_t>(kTaskWork / (width + kEdgeOverhead), graph::kPieceEdges);
    const int64_t mean_degree = edges / max<int64_t>(adjacency.rows, 1);
    pieces_each = task_edges / graph::kPieceEdges;
    rows_each = task_edges / (mean_degree + 1) + 1;
    // A few tasks would not share out evenly.
    constexpr int64_t kTaskMultiple = 8;
    if (adjacency.rows > rows_each) {
      rows_each =
          ceil_div(adjacency.rows, round_up(ceil_div(adjacency.rows, rows_each), kTaskMultiple));
    }
    for_pieces = ceil_div(adjacency.pieces, pieces_each);
    count = for_pieces + ceil_div(adjacency.rows, rows_each);
  }

  int64_t pieces_each;
  int64_t rows_each;
  int64_t for_pieces;  ///< These tasks come first.
  int64_t count;
};

/// Calls `body(batch)` in parallel, over every row and piece.
template <class F>
void for_each_batch(const graph::Adjacency& adjacency, int64_t edges, int64_t width,
                    const F& body) {
  const Tasks tasks(adjacency, edges, width);
  parallel_row_tasks(tasks.count, [&](int64_t task, int thread) {
    Batch batch;
    batch.task = task;
    batch.thread = thread;
    if (task >= tasks.for_pieces) {
      const int64_t row = (task - tasks.for_pieces) * tasks.rows_each;
      visit_rows(adjacency, row, min(row + tasks.rows_each, adjacency.rows), batch, body);
      return;
    }
    const int64_t end = min((task + 1) * tasks.pieces_each, adjacency.pieces);
    for (batch.piece = task * tasks.pieces_each; batch.piece < end; ++batch.piece) {
      const graph::Segment segment = piece_segment(adjacency, batch.piece);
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

}  // namespace hearth::kernels::cpu::HEARTH_ISA
