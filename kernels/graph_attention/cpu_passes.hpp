// The passes over a batch's edges that graph attention adds to the shared weighted sum. They read
// rows of the accumulator type, which cpu_staging.hpp provides.
#pragma once

#include "graph/cpu_batch.hpp"
#include "graph/cpu_tiles.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Pointers stand at the group's first head; `own` stands at the batch's first row.
template <class A>
struct Pass {
  const Batch* batch;
  int64_t channels;
  int64_t stride;  ///< heads * channels
  int group;       ///< heads in the group
  const A* own;
  const A* features;         ///< the neighbours' rows
  const int32_t* neighbors;  ///< from the batch's first edge
  const int32_t* upcoming;   ///< the same, some edges ahead; null if the rows are in cache
  const A* att;              ///< for additive scores
  A factor;                  ///< the scale of a dot product, or the negative slope
};

template <bool Additive, class A, int W, int Heads, int Vectors, bool Plain>
[[gnu::noinline]] void score_tile(const Pass<A>& args, Tile<W, Heads, Vectors, Plain> tile,
                                  A* scores) {
  using V = Vec<A, W>;
  constexpr int kSlots = Heads * Vectors;
  const Pass<A> p = args;  // A local copy, which no store below can alias.
  const Columns<A, W, kSlots, Plain> columns(tile, p.stride);
  const V factor = splat<V>(Additive ? p.factor - 1 : p.factor);
  V att[kSlots];
  if constexpr (Additive) {
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) att[s] = tile.without_overlap(s, load<W>(p.att + columns[s]));
  }
  for (int row = 0; row < p.batch->rows; ++row) {
    V own[kSlots];
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) {
      own[s] = load<W>(p.own + row * p.stride + columns[s]);
      if constexpr (!Additive) own[s] = tile.without_overlap(s, own[s] * factor);
    }
    const int end = p.batch->starts[row + 1];
    for (int e = p.batch->starts[row]; e < end; ++e) {
      const A* neighbor = p.features + p.neighbors[e] * p.stride;
      if (p.upcoming != nullptr) columns.prefetch_in(p.features + p.upcoming[e] * p.stride);
      V products[Heads];
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s) {
        V value = load<W>(neighbor + columns[s]);
        if constexpr (Additive) {
          value += own[s];
          value += (value < 0 ? value : V{}) * factor;  // leaky_relu, in two instructions.
        }
        const V other = Additive ? att[s] : own[s];
        V& product = products[s / Vectors];
        product = s % Vectors == 0 ? other * value : product + other * value;
      }
      A* to = scores + e * p.group + tile.head;
      const Vec<A, Heads> part = sum_each<Heads>(products);
      store(to, tile.channel == 0 ? part : part + load<Heads>(to));
    }
  }
}

/// `scores[edge][head]` is `<att, leaky_relu(own + neighbour)>` if `att` is given, and otherwise
/// `factor * <own, neighbour>`. Forward and backward run this same code, so their scores are equal.
template <class A>
[[gnu::noinline]] void find_scores(const Pass<A>& p, A* scores) {
  for_each_tile<A>(p.group, p.channels, [&](auto tile) {
    p.att != nullptr ? score_tile<true>(p, tile, scores) : score_tile<false>(p, tile, scores);
  });
}

/// With u = own + neighbour, sums over each row's edges:
///   out      = addend + att * the sum of ds * leaky_relu'(u)
///   att_part += the sum of ds * leaky_relu(u)
template <class A>
struct SlopeSums {
  const A* ds;      ///< [edge][head of the group]
  const A* addend;  ///< Or null. It is not `out`.
  A* out;
  A* att_part;  ///< Or null.
};

template <bool WithAtt, class A, int W, int Heads, int Vectors, bool Plain>
[[gnu::noinline]] void slope_tile(const Pass<A>& args, Tile<W, Heads, Vectors, Plain> tile,
                                  SlopeSums<A> sums) {
  using V = Vec<A, W>;
  constexpr int kSlots = Heads * Vectors;
  const Pass<A> p = args;
  const Columns<A, W, kSlots, Plain> columns(tile, p.stride);
  V att_total[kSlots] = {};
  for (int row = 0; row < p.batch->rows; ++row) {
    V own[kSlots];
    V total[kSlots] = {};
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) own[s] = load<W>(p.own + row * p.stride + columns[s]);
    const int end = p.batch->starts[row + 1];
    for (int e = p.batch->starts[row]; e < end; ++e) {
      const A* neighbor = p.features + p.neighbors[e] * p.stride;
      if (p.upcoming != nullptr) columns.prefetch_in(p.features + p.upcoming[e] * p.stride);
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s) {
        const V ds = splat<V>(sums.ds[e * p.group + tile.head + s / Vectors]);
        const V u = own[s] + load<W>(neighbor + columns[s]);
        const V term = u > 0 ? ds : ds * p.factor;
        total[s] += term;
        if constexpr (WithAtt) att_total[s] += term * u;
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) {
      const int64_t at = row * p.stride + columns[s];
      const V addend = sums.addend != nullptr ? load<W>(sums.addend + at) : V{};
      store(sums.out + at, addend + total[s] * load<W>(p.att + columns[s]));
    }
  }
  if constexpr (WithAtt) {
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) {
      A* part = sums.att_part + columns[s];
      store(part, load<W>(part) + tile.without_overlap(s, att_total[s]));
    }
  }
}

template <class A>
[[gnu::noinline]] void sum_slopes(const Pass<A>& p, const SlopeSums<A>& sums) {
  if (sums.att_part == nullptr) {
    // This pass reads from memory, where wide tiles gain more than their spilled registers cost.
    for_each_tile<A>(p.group, p.channels, [&](auto tile) { slope_tile<false>(p, tile, sums); });
  } else {
    constexpr int kSlots = kVectorRegisters / 4;  // A slot takes three registers.
    for_each_tile<A, kSlots>(p.group, p.channels,
                             [&](auto tile) { slope_tile<true>(p, tile, sums); });
  }
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
