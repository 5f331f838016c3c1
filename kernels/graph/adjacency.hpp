// A planned graph, as every graph kernel reads it. This folder is no family of its own: it holds
// the traversal that the families gat, graph_attention and aggregate share.
//
// Each result has one writer, which walks a row or a piece of a hub. So there are no atomics, and
// results repeat bit for bit.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::graph {

/// A row with more edges than this is a hub. Hubs are cut into pieces of this many edges, which
/// are worked on apart and merged in order, so results don't depend on who did which.
inline constexpr int kPieceEdges = 256;

/// The edges in CSR form. A row is the edges of one target, or one source, in the caller's order.
struct Adjacency {
  int64_t rows = 0;
  int64_t hubs = 0;
  int64_t pieces = 0;
  const int64_t* offsets = nullptr;     ///< [rows + 1] where each row's edges start
  const int32_t* neighbors = nullptr;   ///< [edges] the other end
  const int64_t* edge_ids = nullptr;    ///< [edges] the position in the caller's order
  const int64_t* hub_rows = nullptr;    ///< [hubs] each hub's row
  const int64_t* hub_pieces = nullptr;  ///< [hubs + 1] each hub's first piece
  const int64_t* piece_hubs = nullptr;  ///< [pieces] each piece's hub
};

/// A run of one row's edges.
struct Segment {
  int64_t row;
  int64_t begin;
  int64_t end;
};

HEARTH_INLINE Segment piece_segment(const Adjacency& adjacency, int64_t piece) {
  const int64_t hub = adjacency.piece_hubs[piece];
  const int64_t row = adjacency.hub_rows[hub];
  const int64_t begin = adjacency.offsets[row] + (piece - adjacency.hub_pieces[hub]) * kPieceEdges;
  return {row, begin, min(begin + kPieceEdges, adjacency.offsets[row + 1])};
}

/// Both sides of a graph.
struct Plan {
  Adjacency by_target;
  Adjacency by_source;
  const int64_t* source_positions = nullptr;  ///< [edges] from `by_target` order to `by_source`'s
  int64_t edges = 0;
};

/// An edge, for kernels that take the edges one by one.
struct Edge {
  int64_t source;
  int64_t target;
  int64_t id;               ///< In the caller's order.
  int64_t source_position;  ///< In `by_source` order.
};

/// `position` is in `by_target` order.
HEARTH_INLINE Edge edge_at(const Plan& plan, int64_t position) {
  const int64_t source_position = plan.source_positions[position];
  return {plan.by_target.neighbors[position], plan.by_source.neighbors[source_position],
          plan.by_target.edge_ids[position], source_position};
}

HEARTH_INLINE DType accumulator_of(DType dtype) {
  return dtype == DType::Float64 ? dtype : DType::Float32;
}

/// What a softmax saves for each row and head: the row maximum, and then the normalizer 1 / sum.
inline constexpr int kStats = 2;

/// The results of a softmax-weighted sum over each target's edges. Those of a hub's pieces are not
/// yet divided by their sums. `out` holds the kernel's type, and the others its accumulator type.
struct SoftmaxSums {
  void* out = nullptr;          ///< [targets, heads, channels]
  void* stats = nullptr;        ///< [targets, kStats, heads]; an empty row's normalizer is 0
  void* piece_rows = nullptr;   ///< scratch [pieces, heads, channels]
  void* piece_stats = nullptr;  ///< scratch [pieces, kStats, heads]: max and sum
};

/// `sums[row] = the sum of values[positions[k]]` over the row's edges k, in the accumulator type.
struct EdgeSums {
  const void* values = nullptr;        ///< [edges, heads]
  const int64_t* positions = nullptr;  ///< [edges]
  int64_t heads = 0;
  void* sums = nullptr;        ///< [rows, heads]
  void* piece_sums = nullptr;  ///< scratch [pieces, heads]
};

}  // namespace hearth::kernels::graph
