// How the GPU kernels divide a graph: into items, each of which is a row or a piece of a hub.
#pragma once

#include "graph/adjacency.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::graph {

using namespace kernels::graph;

/// Edges whose loads are in flight together.
inline constexpr int kEdgesAtOnce = 4;

/// Items are the pieces, which are the longest, and then the rows.
struct Item : Segment {
  int64_t piece;  ///< -1 for a whole row
  bool valid;     ///< False past the last item, and for a hub's own row.

  /// Where the results go: in `for_rows`, or for a piece in `for_pieces`.
  HEARTH_DEVICE float* result(void* for_rows, void* for_pieces, int64_t width) const {
    return piece < 0 ? static_cast<float*>(for_rows) + row * width
                     : static_cast<float*>(for_pieces) + piece * width;
  }

  /// Stores `values` at `column`: a row's as `T` and times `scale`, and a piece's as they are.
  template <class T, int N>
  HEARTH_DEVICE void store(void* for_rows, void* for_pieces, int64_t width, int64_t column,
                           const Pack<float, N>& values, float scale = 1) const {
    if (piece < 0) {
      store_floats(static_cast<T*>(for_rows) + row * width + column, values, scale);
    } else {
      store_floats(static_cast<float*>(for_pieces) + piece * width + column, values);
    }
  }

  /// The position of edge `first + u`. Past the end it is the last edge's, so loads need no branch.
  [[nodiscard]] HEARTH_DEVICE int64_t position(int64_t first, int u) const {
    return min(first + u, end - 1);
  }
};

inline int64_t item_count(const Adjacency& adjacency) { return adjacency.pieces + adjacency.rows; }

HEARTH_DEVICE Item item_at(const Adjacency& adjacency, int64_t index) {
  if (index < adjacency.pieces) return {piece_segment(adjacency, index), index, true};
  const int64_t row = index - adjacency.pieces;
  if (row >= adjacency.rows) return {};
  const Segment whole{row, adjacency.offsets[row], adjacency.offsets[row + 1]};
  return {whole, -1, whole.end - whole.begin <= kPieceEdges};
}

/// A thread's coordinates in [index][head][slot]. The index names an item, a hub or a node, and the
/// slot tells apart the threads that share a head of it.
struct Place {
  HEARTH_DEVICE Place(int64_t thread, int64_t heads, int64_t slots)
      : index(thread / (heads * slots)),
        head(static_cast<uint32_t>(thread - index * heads * slots) / static_cast<uint32_t>(slots)),
        slot(thread - (index * heads + head) * slots) {}

  int64_t index;
  int64_t head;
  int64_t slot;
};

HEARTH_DEVICE float read(const void* array, int64_t index) {
  return static_cast<const float*>(array)[index];
}

template <int N>
HEARTH_DEVICE void add_scaled(Pack<float, N>& total, float factor, const Pack<float, N>& values) {
  HEARTH_UNROLL
  for (int i = 0; i < N; ++i) total[i] += factor * values[i];
}

// What follows a kernel over items. These are the GPU's forms of the functions in cpu_hubs.hpp.

void sum_hub_pieces(const Adjacency& adjacency, DType dtype, const void* parts, void* out,
                    int64_t width, void* stream);
void merge_softmax_hubs(const Adjacency& adjacency, DType dtype, int64_t heads, int64_t channels,
                        const SoftmaxSums& sums, void* stream);
void sum_edge_values(const Adjacency& adjacency, const EdgeSums& sums, void* stream);

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph
