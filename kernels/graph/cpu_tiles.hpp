// How the CPU kernels divide a node's features: into tiles, whose sums fit the registers. A kernel
// makes one pass over a batch's edges for each tile.
#pragma once

#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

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

/// `Vectors` vectors of `W` lanes in each of `Heads` heads. A slot is one of those vectors. Where
/// the channels are no multiple of `W`, a head's last vector overlaps the one before it.
/// The slots of a `Plain` tile simply follow each other, so they need no register for their places.
template <int W, int Heads, int Vectors, bool Plain>
struct Tile {
  static constexpr int kSlots = Heads * Vectors;

  int head;          ///< The first one.
  int64_t channel;   ///< The first one.
  int64_t channels;  ///< Of a whole head.

  [[nodiscard]] HEARTH_INLINE int64_t column(int slot) const {
    if constexpr (Plain) return head * channels + channel + int64_t{slot} * W;
    return (head + slot / Vectors) * channels + min(channel + slot % Vectors * W, channels - W);
  }

  /// `v` without the lanes that overlap the slot before, so that each channel counts once.
  template <class V>
  [[nodiscard]] HEARTH_INLINE V without_overlap(int slot, V v) const {
    if constexpr (Plain) return v;
    return zero_first(v, max<int64_t>(channel + (slot % Vectors + 1) * W - channels, 0));
  }
};

/// Where a tile's slots lie in rows of `T`.
template <class T, int W, int Slots, bool Plain>
class Columns {
 public:
  template <class AnyTile>
  HEARTH_INLINE Columns(const AnyTile& tile, int64_t stride)
      : ragged_(tile.channels * sizeof(T) % kCacheLineBytes != 0 &&
                stride * sizeof(T) > kCacheLineBytes / 2) {
    for (int slot = 0; slot < Slots; ++slot) columns_[slot] = tile.column(slot);
  }

  HEARTH_INLINE int64_t operator[](int slot) const {
    return Plain ? columns_[0] + int64_t{slot} * W : columns_[slot];
  }

  /// Prefetches the tile's part of `row`.
  HEARTH_INLINE void prefetch_in(const T* row) const {
    constexpr int kSlotsPerLine = max<int>(kCacheLineBytes / (W * sizeof(T)), 1);
#pragma GCC unroll 8
    for (int slot = 0; slot < Slots; slot += kSlotsPerLine) prefetch(row + (*this)[slot]);
    if (ragged_) prefetch(row + (*this)[Slots - 1] + W - 1);
  }

 private:
  int64_t columns_[Slots];
  bool ragged_;  ///< A head that is no multiple of a cache line may end in one more.
};

/// Covers `Vectors` vectors from `channel` of each of `heads` heads, most heads at a time.
template <int W, int Vectors, int Heads, class F>
HEARTH_INLINE void tiles_across_heads(int heads, int64_t channel, int64_t channels, const F& body) {
  if (heads >= Heads) {
    // Only full vectors get a second build.
    constexpr bool kMayBePlain = W == kLanes<float>;
    const bool is_plain = Heads == 1 ? channel + int64_t{Vectors} * W <= channels
                                     : channel == 0 && channels == int64_t{Vectors} * W;
    for (int head = 0; head < heads; head += Heads) {
      if (kMayBePlain && is_plain) {
        body(Tile<W, Heads, Vectors, kMayBePlain>{head, channel, channels});
      } else {
        body(Tile<W, Heads, Vectors, false>{head, channel, channels});
      }
    }
  } else if constexpr (Heads > 1) {
    tiles_across_heads<W, Vectors, Heads / 2>(heads, channel, channels, body);
  }
}

/// Covers the channels from `channel`, or as many as a tile holds, with the fewest vectors.
template <int W, int Slots, int MostHeads, int Vectors = Slots, class F>
HEARTH_INLINE void tiles_from(int heads, int64_t channel, int64_t channels, const F& body) {
  if constexpr (Vectors > 1) {
    if (channels - channel <= int64_t{Vectors / 2} * W)
      return tiles_from<W, Slots, MostHeads, Vectors / 2>(heads, channel, channels, body);
  }
  tiles_across_heads<W, Vectors, min(Slots / Vectors, min(W, MostHeads))>(heads, channel, channels,
                                                                          body);
}

/// Calls `body(tile)` with tiles of up to `Slots` slots, over `heads` heads, a power of two.
template <class A, int Slots = 8, int MostHeads = Slots, int W = kLanes<A>, class F>
HEARTH_INLINE void for_each_tile(int heads, int64_t channels, const F& body) {
  if constexpr (W > 1) {
    if (channels < W)
      return for_each_tile<A, Slots, MostHeads, (W > 4 ? W / 2 : 1)>(heads, channels, body);
  }
  for (int64_t channel = 0; channel < channels; channel += int64_t{Slots} * W)
    tiles_from<W, Slots, MostHeads>(heads, channel, channels, body);
}

/// The dot product of each of `G` consecutive heads of `a` and `b`.
template <int G, class T, int W = kLanes<Accumulator<T>>>
HEARTH_INLINE Vec<Accumulator<T>, G> head_dots(const T* a, const T* b, int64_t channels) {
  if constexpr (W > 1) {
    if (channels < W) return head_dots<G, T, (W > 4 ? W / 2 : 1)>(a, b, channels);
  }
  Vec<Accumulator<T>, W> products[G] = {};
  for (int64_t c = 0; c < channels; c += W) {
    const int64_t from = min(c, channels - W);
    for (int h = 0; h < G; ++h) {
      const int64_t at = h * channels + from;
      products[h] += zero_first(load<W>(a + at) * load<W>(b + at), c - from);
    }
  }
  constexpr int K = min(G, W);
  Accumulator<T> dots[G];
  for (int h = 0; h < G; h += K) store(dots + h, sum_each<K>(products + h));
  return load<G>(dots);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
