// The two ways in which forward on the CPU holds a block's queries and their output so far.
#pragma once

#include "attention/cpu_block.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// The usual layout of a block: queries and output as [width][query].
template <class T, class A = Accumulator<T>>
struct QueriesInLanes {
  HEARTH_INLINE void load_queries(A* spare) const {
    load_query_rows<T>(p, p.q, q, static_cast<A>(p.scale), spare, queries);
  }

  HEARTH_INLINE void multiply_keys(const KeyBlock<A>& k, const BlockShape& shape, A* scores) const {
    dot_products(p, shape, k.keys, queries, scores, ahead);
  }

  HEARTH_INLINE void scale_output(const A* factors) const {
    constexpr int W = kLanes<A>;
    A* const end = output + p.width * kBlock;
    for (int i = 0; i < q.count; i += W) {
      const Vec<A> factor = load<W>(factors + i);
      for (A* at = output + i; at < end; at += kBlock) store(at, load<W>(at) * factor);
    }
  }

  HEARTH_INLINE void add_values(const KeyBlock<A>& k, const BlockShape& shape,
                                const A* scores) const {
    add_weighted_rows(p, shape, k.values, scores, output, ahead);
  }

  HEARTH_INLINE void store_output(const attention::View& out, A* spare) const {
    store_query_rows<T>(p, out, q, 1, spare, output);
  }

  const attention::Problem& p;
  const QueryBlock& q;
  A* queries;
  A* output;
  RowsAhead& ahead;
};

/// For a few queries, as in decoding, which would leave most lanes idle: [query][width]. Its dot
/// products add in another order, so backward takes its scores from here too.
template <class T, class A = Accumulator<T>>
struct WidthInLanes {
  static constexpr int W = kLanes<A>;

  HEARTH_INLINE static bool suits(const attention::Problem& p, const QueryBlock& q) {
    constexpr int kMostQueries = 8;
    constexpr int kLeastWidthPerQuery = 4;
    return q.count <= kMostQueries && p.width % W == 0 && p.width >= kLeastWidthPerQuery * q.count;
  }

  HEARTH_INLINE void load_queries(A* /*spare*/) const {
    q.read(p.q.row<T>(q.b, q.h, 0), p.q.row_stride, queries, padded_width(p), p.width,
           static_cast<A>(p.scale));
  }

  [[gnu::noinline]] void multiply_keys(const KeyBlock<A>& k, const BlockShape& shape,
                                       A* scores) const {
    constexpr int kKeys = 8;
    const int64_t stride = padded_width(p);
    const int64_t width = p.width;
    for (const Rectangle& r : shape) {
      for (int j = r.key_begin; j < r.key_end; j += kKeys) {
        const int last = min(kKeys, r.key_end - j) - 1;
        for (int i = 0; i < q.count; ++i) {
          Vec<A> sums[kKeys] = {};
          for (int64_t d = 0; d < width; d += W) {
            const Vec<A> query = load<W>(queries + i * stride + d);
#pragma GCC unroll 8
            for (int n = 0; n < kKeys; ++n)
              sums[n] += query * load<W>(k.keys + (j + min(n, last)) * stride + d);
          }
          if constexpr (W >= kKeys) {
            const auto totals = sum_each<kKeys>(sums);
#pragma GCC unroll 8
            for (int n = 0; n < kKeys; ++n) scores[(j + n) * kBlock + i] = totals[n];
          } else {
#pragma GCC unroll 8
            for (int n = 0; n < kKeys; ++n) scores[(j + n) * kBlock + i] = sum_lanes(sums[n]);
          }
        }
        // P V reads these values next, in an order that no hardware prefetcher follows.
        for (int64_t at = 0; at < (last + 1) * stride; at += kFloatsPerLine)
          prefetch(k.values + j * stride + at);
      }
    }
  }

  HEARTH_INLINE void scale_output(const A* factors) const {
    for (int i = 0; i < q.count; ++i) {
      for (A* at = output + i * p.width; at < output + (i + 1) * p.width; at += W)
        store(at, load<W>(at) * factors[i]);
    }
  }

  HEARTH_INLINE void add_values(const KeyBlock<A>& k, const BlockShape& shape,
                                const A* scores) const {
    const int64_t stride = padded_width(p);
    for (const Rectangle& r : shape) {
      multiply<A>({.rows = q.count,
                   .columns = p.width,
                   .depth = r.key_end - r.key_begin,
                   .a = scores + r.key_begin * kBlock,
                   .a_row = 1,
                   .a_column = kBlock,
                   .b = k.values + r.key_begin * stride,
                   .b_row = stride,
                   .c = output,
                   .c_row = p.width,
                   .accumulate = true});
    }
  }

  HEARTH_INLINE void store_output(const attention::View& out, A* /*spare*/) const {
    q.write(output, p.width, out.row<T>(q.b, q.h, 0), out.row_stride, p.width, A{1});
  }

  const attention::Problem& p;
  const QueryBlock& q;
  A* queries;
  A* output;
  RowsAhead& ahead;
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
