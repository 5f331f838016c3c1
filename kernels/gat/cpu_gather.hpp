// The inner loop of both directions: for each row of a batch, the weighted sum of its neighbours'
// feature rows, kept in registers. Backward also takes each neighbour's dot product with the row's
// own features, while that neighbour is loaded.
//
// A pass covers up to eight vectors of a row: `Heads` heads, `Vectors` vectors of `W` lanes each.
// Where the channels are no multiple of `W`, a head's last vector overlaps the one before it.
#pragma once

#include "gat/cpu_batch.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Pointers stand at the group's first head; those to rows stand at the batch's first row.
template <class T>
struct Gather {
  const Batch* batch;
  const int32_t* neighbors;  ///< from the batch's first edge
  const int32_t* upcoming;   ///< the same, some edges ahead
  int64_t channels;
  int64_t stride;  ///< heads * channels
  int group;       ///< heads in the group, the stride of the three arrays below
  const Accumulator<T>* weights;
  const Accumulator<T>* normalizers;  ///< forward: multiplies each row's sum
  Accumulator<T>* dots;               ///< backward: receives the dot products
  const T* features;                  ///< the neighbours' rows
  const T* own_features;              ///< backward
  T* out;                             ///< for whole rows
  Accumulator<T>* piece_out;          ///< for a piece, else null
};

/// How many edges ahead to prefetch: about 16 kB, which covers the latency of memory.
HEARTH_INLINE int64_t prefetch_distance(int64_t row_bytes) {
  constexpr int64_t kBytesAhead = 16384;
  constexpr int64_t kLeastEdges = 16;
  constexpr int64_t kMostEdges = 64;
  return min(max(kBytesAhead / row_bytes, kLeastEdges), kMostEdges);
}

/// `v` with its first `count` lanes zeroed.
template <class V>
HEARTH_INLINE V zero_first(V v, int64_t count) {
  if constexpr (kLanesOf<V> == 1) {
    return count > 0 ? V{} : v;
  } else {
    static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_raw<Vec<int32_t, kLanesOf<V>>>(kIndex) < static_cast<int32_t>(count) ? V{} : v;
  }
}

template <class T, bool Dots, int W, int Heads, int Vectors>
[[gnu::noinline]] void gather_pass(const Gather<T>& args, int head, int64_t channel) {
  using A = Accumulator<T>;
  using V = Vec<A, W>;
  constexpr int kSlots = Heads * Vectors;  // A slot is one vector of accumulators.
  constexpr int kSlotsPerLine = max<int>(kCacheLineBytes / (W * sizeof(T)), 1);
  const Gather<T> g = args;  // A local copy, which no store below can alias.
  const bool ragged =
      g.channels * sizeof(T) % kCacheLineBytes != 0 && g.stride * sizeof(T) > kCacheLineBytes / 2;
  int64_t column[kSlots];
  for (int s = 0; s < kSlots; ++s) {
    column[s] = (head + s / Vectors) * g.channels + min(channel + s % Vectors * W, g.channels - W);
  }
  for (int row = 0; row < g.batch->rows; ++row) {
    V acc[kSlots] = {};
    V own[kSlots];
    // Lanes that overlap the vector before are zeroed, so that each channel counts once.
    if constexpr (Dots) {
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s) {
        own[s] = zero_first(load<W>(g.own_features + row * g.stride + column[s]),
                            max<int64_t>(channel + (s % Vectors + 1) * W - g.channels, 0));
      }
    }
    const int end = g.batch->starts[row + 1];
    for (int e = g.batch->starts[row]; e < end; ++e) {
      const T* neighbor = g.features + g.neighbors[e] * g.stride;
      const T* upcoming = g.features + g.upcoming[e] * g.stride;
      const A* weights = g.weights + e * g.group + head;
      // A row that is no multiple of a cache line may end in one more.
      if (ragged) prefetch(upcoming + column[kSlots - 1] + W - 1);
      V products[Heads];
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s) {
        if (s % kSlotsPerLine == 0) prefetch(upcoming + column[s]);
        const V value = load<W>(neighbor + column[s]);
        acc[s] += weights[s / Vectors] * value;
        if constexpr (Dots) {
          V& product = products[s / Vectors];
          product = s % Vectors == 0 ? own[s] * value : product + own[s] * value;
        }
      }
      if constexpr (Dots) {
        A* dots = g.dots + e * g.group + head;
        const Vec<A, Heads> part = sum_each<Heads>(products);
        store(dots, channel == 0 ? part : part + load<Heads>(dots));
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) {
      if (g.piece_out != nullptr) {
        store(g.piece_out + column[s], acc[s]);
      } else {
        const V scaled = Dots ? acc[s] : acc[s] * g.normalizers[row * g.group + head + s / Vectors];
        store(g.out + row * g.stride + column[s], scaled);
      }
    }
  }
}

/// Covers `Vectors` vectors from `channel` of every head in the group, most heads at a time.
template <class T, bool Dots, int W, int Vectors, int Heads = min(8 / Vectors, W)>
HEARTH_INLINE void gather_heads(const Gather<T>& g, int64_t channel) {
  if (g.group >= Heads) {
    for (int head = 0; head < g.group; head += Heads) {
      gather_pass<T, Dots, W, Heads, Vectors>(g, head, channel);
    }
  } else if constexpr (Heads > 1) {
    gather_heads<T, Dots, W, Vectors, Heads / 2>(g, channel);
  }
}

template <class T, bool Dots, int W = kLanes<Accumulator<T>>>
void gather(const Gather<T>& g) {
  if constexpr (W > 1) {
    if (g.channels < W) return gather<T, Dots, (W > 4 ? W / 2 : 1)>(g);
  }
  for (int64_t channel = 0; channel < g.channels; channel += int64_t{8} * W) {
    const int64_t vectors = ceil_div<int64_t>(g.channels - channel, W);
    if (vectors > 4) {
      gather_heads<T, Dots, W, 8>(g, channel);
    } else if (vectors > 2) {
      gather_heads<T, Dots, W, 4>(g, channel);
    } else if (vectors > 1) {
      gather_heads<T, Dots, W, 2>(g, channel);
    } else {
      gather_heads<T, Dots, W, 1>(g, channel);
    }
  }
}

/// The part of a `Gather` that both directions share.
template <class T>
HEARTH_INLINE Gather<T> make_gather(const gat::Problem& p, const gat::Adjacency& adjacency,
                                    const Batch& batch, int64_t head, int group,
                                    const void* features, void* out, void* piece_rows) {
  Gather<T> g{};
  const int64_t column = head * p.channels;
  g.batch = &batch;
  g.channels = p.channels;
  g.stride = p.heads * p.channels;
  g.group = group;
  g.neighbors = adjacency.neighbors + batch.first_edge;
  g.upcoming = batch.ahead(adjacency.neighbors, p.edges, prefetch_distance(g.stride * sizeof(T)));
  g.features = static_cast<const T*>(features) + column;
  g.out = static_cast<T*>(out) + batch.first_row * g.stride + column;
  if (batch.piece >= 0) {
    g.piece_out = static_cast<Accumulator<T>*>(piece_rows) + batch.piece * g.stride + column;
  }
  return g;
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
