// What forward and backward do with one 64 x 64 block of scores on the CPU. params.hpp has the
// mathematics.
//
// Scores are held as [key][query], with the queries in the lanes. So the softmax runs down columns
// and needs no sums across lanes, and keys and values enter the products as they lie in memory.
#pragma once

#include "attention/cpu_walk.hpp"
#include "platform/cpu/multiply.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

static_assert(kStrip % kProductColumns == 0);
inline constexpr int64_t kBlockScores = int64_t{kBlock} * kBlock;

HEARTH_INLINE int64_t padded_width(const attention::Problem& p) {
  return round_up<int64_t>(p.width, kStrip);
}

/// A part of a block. The ends are excluded.
struct Rectangle {
  int key_begin;
  int key_end;
  int query_begin;
  int query_end;
};

/// The part of a block that has to be computed, as rectangles of whole strips.
struct BlockShape {
  HEARTH_INLINE BlockShape(const KeyEntry& entry, int query_count) : bits(entry.bits) {
    const int key_count = entry.keys.count;
    if (bits == nullptr) {
      rectangles[count++] = {0, key_count, 0, round_up(query_count, kStrip)};
      return;
    }
    for (int begin = 0; begin < key_count; begin += kStrip) {
      const int end = min(begin + kStrip, key_count);
      uint64_t seeing_queries = 0;
      uint64_t hidden_keys = 0;
      for (int key = begin; key < end; ++key) {
        seeing_queries |= bits[key];
        hidden_keys |= uint64_t{bits[key] == 0} << key;
      }
      seeing_queries &= ~uint64_t{0} >> (kBlock - query_count);  // Drops those past the end.
      if (seeing_queries == 0) continue;
      unseen |= hidden_keys;
      // From the first to the last of those queries, widened to whole strips.
      const Rectangle strip{begin, end, __builtin_ctzll(seeing_queries) / kStrip * kStrip,
                            round_up(kBlock - __builtin_clzll(seeing_queries), kStrip)};
      Rectangle& last = rectangles[max(count - 1, 0)];
      if (count > 0 && last.key_end == begin && last.query_begin == strip.query_begin &&
          last.query_end == strip.query_end) {
        last.key_end = end;
      } else {
        rectangles[count++] = strip;
      }
    }
  }

  [[nodiscard]] HEARTH_INLINE const Rectangle* begin() const { return rectangles; }
  [[nodiscard]] HEARTH_INLINE const Rectangle* end() const { return rectangles + count; }

  Rectangle rectangles[kBlock / kStrip] = {};
  int count = 0;
  const uint64_t* bits;  ///< For each key. Null where all are kept.
  uint64_t unseen = 0;   ///< A bit for each key of the rectangles that no query sees.
};

/// Sets the rows whose bits are set in `which` to zero.
template <class A>
HEARTH_INLINE void clear_rows(uint64_t which, A* rows, int64_t stride) {
  for (; which != 0; which &= which - 1) fill_zeros(rows + __builtin_ctzll(which) * stride, stride);
}

/// `kept` in the lanes whose bit is set, counting from the lowest, and `other` in the rest.
template <class V>
HEARTH_INLINE V select_by_bits(uint64_t bits, V kept, V other) {
  if constexpr (kLanesOf<V> == 1) {
    return (bits & 1) != 0 ? kept : other;
  } else {
    static constexpr uint32_t kLaneBits[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                               256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return (load_raw<Vec<uint32_t, kLanesOf<V>>>(kLaneBits) & static_cast<uint32_t>(bits)) != 0
               ? kept
               : other;
  }
}

/// Hands out parts of a thread's scratch memory.
template <class A>
struct Arena {
  A* next;
  HEARTH_INLINE A* take(int64_t count) {
    A* const part = next;
    next += count;
    return part;
  }
};

/// A block of keys and their values, as dense rows of the accumulator type.
template <class A>
struct KeyBlock : Rows {
  /// Copies the rows to `buffer`, unless they are fit to use where they are.
  template <class T>
  HEARTH_INLINE void load(const attention::Problem& p, const QueryBlock& q, const Rows& which,
                          A* buffer) {
    static_cast<Rows&>(*this) = which;
    const int64_t stride = padded_width(p);
    const auto rows = [&](const attention::View& view, A* to) -> const A* {
      const T* head = view.row<T>(q.b, q.h / p.group(), 0);
      if constexpr (std::is_same_v<T, A>) {
        if (listed == nullptr && view.row_stride == stride) return head + first * stride;
      }
      read(head, view.row_stride, to, stride, p.width, A{1});
      return to;
    };
    keys = rows(p.k, buffer);
    values = rows(p.v, buffer + kBlock * stride);
    if (p.dropout.seed == nullptr) return;
    const DropoutMask mask(p.dropout);
    for (int j = 0; j < count; ++j) column_keys[j] = mask.column_key(at(j));
  }

  /// Returns `rows`, which are `keys` or `values`, if those of the `unseen` keys are finite. If
  /// not, a weight of zero would not cancel them, so this returns a copy in `buffer` in which
  /// they are zeros. `buffer` may be `rows` itself.
  [[gnu::noinline]] const A* without_hidden_nan(const attention::Problem& p, const A* rows,
                                                uint64_t unseen, A* buffer) const {
    const int64_t stride = padded_width(p);
    Vec<A> zero_or_nan{};  // x * 0 is NaN unless x is finite.
    A rest = 0;
    for (uint64_t left = unseen; left != 0; left &= left - 1) {
      const A* row = rows + __builtin_ctzll(left) * stride;
      Vec<A> sum{};
      int64_t d = 0;
      for (; d + kLanes<A> <= p.width; d += kLanes<A>) sum += HEARTH_ISA::load<kLanes<A>>(row + d);
      for (; d < p.width; ++d) rest += row[d] * 0;
      zero_or_nan += sum * 0;
    }
    if (sum_lanes(zero_or_nan) + rest == 0) return rows;
    if (rows != buffer) copy_rows(rows, stride, buffer, stride, count, p.width, A{1});
    clear_rows(unseen, buffer, stride);
    return buffer;
  }

  const A* keys;
  const A* values;
  uint32_t column_keys[kBlock];  ///< Dropout's hash of each key.
};

/// Copies a block's rows of `view` times `scale` to `rows`, padded with zeros, and transposes them
/// to `columns` [padded width][kBlock].
template <class T>
[[gnu::noinline]] void load_query_rows(const attention::Problem& p, const attention::View& view,
                                       const QueryBlock& q, Accumulator<T> scale,
                                       Accumulator<T>* rows, Accumulator<T>* columns) {
  const int64_t stride = padded_width(p);
  const int padded = round_up(q.count, kStrip);
  if (padded != q.count || stride != p.width) fill_zeros(rows, padded * stride);
  q.read(view.row<T>(q.b, q.h, 0), view.row_stride, rows, stride, p.width, scale);
  transpose(rows, stride, columns, kBlock, padded, stride);
}

/// The reverse: writes `columns` to a block's rows of `view`, through `rows`.
template <class T>
[[gnu::noinline]] void store_query_rows(const attention::Problem& p, const attention::View& view,
                                        const QueryBlock& q, Accumulator<T> scale,
                                        Accumulator<T>* rows, const Accumulator<T>* columns) {
  const int64_t stride = padded_width(p);
  transpose(columns, kBlock, rows, stride, stride, round_up(q.count, kStrip));
  q.write(rows, stride, view.row<T>(q.b, q.h, 0), view.row_stride, p.width, scale);
}

/// `scores` [key][query] = `rows` [key][width] times `columns` [width][query], within the shape.
template <class A>
HEARTH_INLINE void dot_products(const attention::Problem& p, const BlockShape& shape, const A* rows,
                                const A* columns, A* scores, RowsAhead& ahead) {
  const int64_t stride = padded_width(p);
  for (const Rectangle& r : shape) {
    multiply<A>({.rows = r.key_end - r.key_begin,
                 .columns = r.query_end - r.query_begin,
                 .depth = p.width,
                 .a = rows + r.key_begin * stride,
                 .a_row = stride,
                 .a_column = 1,
                 .b = columns + r.query_begin,
                 .b_row = kBlock,
                 .c = scores + r.key_begin * kBlock + r.query_begin,
                 .c_row = kBlock,
                 .ahead = &ahead});
  }
}

/// `columns` [width][query] += the transpose of `rows` [key][width], times `scores`.
template <class A>
HEARTH_INLINE void add_weighted_rows(const attention::Problem& p, const BlockShape& shape,
                                     const A* rows, const A* scores, A* columns, RowsAhead& ahead) {
  const int64_t stride = padded_width(p);
  for (const Rectangle& r : shape) {
    multiply<A>({.rows = p.width,
                 .columns = r.query_end - r.query_begin,
                 .depth = r.key_end - r.key_begin,
                 .a = rows + r.key_begin * stride,
                 .a_row = 1,
                 .a_column = stride,
                 .b = scores + r.key_begin * kBlock + r.query_begin,
                 .b_row = kBlock,
                 .c = columns + r.query_begin,
                 .c_row = kBlock,
                 .accumulate = true,
                 .ahead = &ahead});
  }
}

/// The bias has the keys along its rows, so whole strips of it are transposed first.
template <class B, class A>
HEARTH_INLINE void add_bias(const attention::Problem& p, const QueryBlock& q, const KeyBlock<A>& k,
                            Rectangle r, A* scores) {
  const B* bias = p.bias.row<B>(q.b, q.h, q.first) + k.first * p.bias_key_stride;
  r.query_end = min(r.query_end, q.count);
  const int keys = p.bias_key_stride == 1 ? (r.key_end - r.key_begin) / kStrip * kStrip : 0;
  const int strips_end = r.query_begin + (r.query_end - r.query_begin) / kStrip * kStrip;
  for (int i = r.query_begin; i < strips_end; i += kStrip) {
    alignas(64) A strip[kBlock * kStrip];
    const B* from = bias + i * p.bias.row_stride + r.key_begin;
    if constexpr (std::is_same_v<B, A>) {
      transpose(from, p.bias.row_stride, strip, kStrip, kStrip, keys);
    } else {
      alignas(64) A widened[kStrip * kBlock];
      copy_rows(from, p.bias.row_stride, widened, kBlock, kStrip, keys, A{1});
      transpose(widened, kBlock, strip, kStrip, kStrip, keys);
    }
    for (int j = 0; j < keys; ++j) {
      A* to = scores + (r.key_begin + j) * kBlock + i;
      for (int c = 0; c < kStrip; c += kLanes<A>)
        store(to + c, load<kLanes<A>>(to + c) + load<kLanes<A>>(strip + j * kStrip + c));
    }
  }
  // What the whole strips left over, one entry at a time.
  for (int i = r.query_begin; i < r.query_end; ++i) {
    for (int j = i < strips_end ? r.key_begin + keys : r.key_begin; j < r.key_end; ++j)
      scores[j * kBlock + i] += load<1>(bias + i * p.bias.row_stride + j * p.bias_key_stride);
  }
}

/// Adds the bias to the products of a block. Entries that the mask drops become -inf.
template <class T, class A = Accumulator<T>>
[[gnu::noinline]] void apply_bias_and_mask(const attention::Problem& p, const QueryBlock& q,
                                           const KeyBlock<A>& k, const BlockShape& shape,
                                           A* scores) {
  constexpr int W = kLanes<A>;
  for (const Rectangle& r : shape) {
    if (p.bias.data != nullptr) {
      if (std::is_same_v<T, A> || p.bias_has_accumulator_type) {
        add_bias<A>(p, q, k, r, scores);
      } else {
        add_bias<T>(p, q, k, r, scores);
      }
    }
    for (int j = r.key_begin; shape.bits != nullptr && j < r.key_end; ++j) {
      for (int i = r.query_begin; i < r.query_end; i += W) {
        A* at = scores + j * kBlock + i;
        store(at, select_by_bits(shape.bits[j] >> i, load<W>(at),
                                 splat<Vec<A>>(-static_cast<A>(__builtin_inf()))));
      }
    }
  }
}

/// The dropout factors of key `j` and the queries from `i`.
template <class A>
HEARTH_INLINE Vec<A> dropout_factors(const QueryBlock& q, const KeyBlock<A>& k, int i, int j,
                                     A scale) {
  const auto keys = load_raw<Vec<uint32_t, kLanes<A>>>(q.row_keys + i) ^ k.column_keys[j];
  return q.mask.keeps(keys) ? splat<Vec<A>>(scale) : Vec<A>{};
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
