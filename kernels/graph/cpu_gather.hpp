// For each row of a batch, the weighted sum of its neighbours' feature rows, kept in registers. It
// can also take each neighbour's dot product with the row's own features, while that is loaded.
#pragma once

#include "graph/cpu_batch.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Pointers stand at the group's first head; those to rows stand at the batch's first row.
template <class T>
struct Gather {
  const Batch* batch;
  const int32_t* neighbors;  ///< from the batch's first edge
  const int32_t* upcoming;   ///< the same, some edges ahead; null if the rows are in cache
  int64_t channels;
  int64_t stride;  ///< heads * channels
  int group;       ///< heads in the group, the stride of the three arrays below
  const Accumulator<T>* weights;
  const Accumulator<T>* normalizers;  ///< multiplies each row's sum, unless null
  Accumulator<T>* dots;               ///< receives the dot products
  const T* features;                  ///< the neighbours' rows
  const T* own_features;              ///< for the dot products
  T* out;                             ///< for whole rows
  Accumulator<T>* piece_out;          ///< for a piece, else null
};

/// How many edges ahead to prefetch. About 8 kB cover the latency of memory, and more would crowd
/// the first-level cache on the processors that prefetch into it.
HEARTH_INLINE int64_t prefetch_distance(int64_t row_bytes) {
  constexpr int64_t kBytesAhead = 8192;
  constexpr int64_t kLeastEdges = 12;
  constexpr int64_t kMostEdges = 32;
  return min(max(kBytesAhead / row_bytes, kLeastEdges), kMostEdges);
}

template <class T>
HEARTH_INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t c = 0; c < width; c += kCacheLineBytes / sizeof(T)) prefetch(row + c);
  prefetch(row + width - 1);
}

/// Both are compiled once, in cpu.cpp. The first reads `normalizers`, and the second
/// `own_features`.
template <class T>
void gather_sums(const Gather<T>& g);
template <class T>
void gather_sums_and_dots(const Gather<T>& g);

/// The graph and the shape of the rows that a `Gather` reads.
struct GatherShape {
  const graph::Adjacency& adjacency;
  int64_t edges;
  int64_t heads;
  int64_t channels;
};

/// A `Gather` without its weights, normalizers and dot products.
template <class T>
HEARTH_INLINE Gather<T> make_gather(const GatherShape& shape, const Batch& batch, int64_t head,
                                    int group, const void* features, void* out, void* piece_rows) {
  Gather<T> g{};
  const int64_t column = head * shape.channels;
  g.batch = &batch;
  g.channels = shape.channels;
  g.stride = shape.heads * shape.channels;
  g.group = group;
  g.neighbors = shape.adjacency.neighbors + batch.first_edge;
  g.upcoming =
      batch.ahead(shape.adjacency.neighbors, shape.edges, prefetch_distance(g.stride * sizeof(T)));
  g.features = static_cast<const T*>(features) + column;
  g.out = static_cast<T*>(out) + batch.first_row * g.stride + column;
  if (batch.piece >= 0) {
    g.piece_out = static_cast<Accumulator<T>*>(piece_rows) + batch.piece * g.stride + column;
  }
  return g;
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
