// How the CPU kernels divide a node's features: into tiles, whose sums fit the registers. A kernel
// makes one pass over a batch's edges for each tile.
#pragma once

#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// `v` with its first `count` lanes zeroed, for a small `count`.
template <class V>
HEARTH_INLINE V zero_first(V v, int64_t count) {
  return select_first(static_cast<int>(count), V{}, v);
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

  /// How far a slot lies from the first. In a plain tile that is a constant, and needs no register.
  [[nodiscard]] HEARTH_INLINE int64_t from_first(int slot) const {
    return Plain ? int64_t{slot} * W : columns_[slot] - columns_[0];
  }

  /// Prefetches the tile's part of a row, given the address of its first slot.
  HEARTH_INLINE void prefetch_from(const T* first) const {
    constexpr int kSlotsPerLine = max<int>(kCacheLineBytes / (W * sizeof(T)), 1);
#pragma GCC unroll 8
    for (int slot = 0; slot < Slots; slot += kSlotsPerLine) prefetch(first + from_first(slot));
    if (ragged_) prefetch(first + from_first(Slots - 1) + W - 1);
  }

  HEARTH_INLINE void prefetch_in(const T* row) const { prefetch_from(row + columns_[0]); }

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
template <int G, class T, class U, int W = kLanes<Accumulator<T>>>
HEARTH_INLINE Vec<Accumulator<T>, G> head_dots(const T* a, const U* b, int64_t channels) {
  if constexpr (W > 1) {
    if (channels < W) return head_dots<G, T, U, (W > 4 ? W / 2 : 1)>(a, b, channels);
  }
  Vec<Accumulator<T>, W> products[G] = {};
  const auto product = [&](int h, int64_t c) {
    return load<W>(a + h * channels + c) * load<W>(b + h * channels + c);
  };
  int64_t c = 0;
  for (; c + W <= channels; c += W) {
    for (int h = 0; h < G; ++h) products[h] += product(h, c);
  }
  if (c < channels) {  // The last vector overlaps the one before it.
    for (int h = 0; h < G; ++h)
      products[h] += zero_first(product(h, channels - W), c + W - channels);
  }
  constexpr int K = min(G, W);
  Accumulator<T> dots[G];
  for (int h = 0; h < G; h += K) store(dots + h, sum_each<K>(products + h));
  return load<G>(dots);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
