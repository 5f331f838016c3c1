// Copies, conversions and transposes of small matrices.
#pragma once

#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

template <class A>
HEARTH_INLINE void fill_zeros(A* data, int64_t count) {
  __builtin_memset(data, 0, count * sizeof(A));
}

/// `to = from * scale`, converting between a storage type and its accumulator type.
template <class From, class To>
HEARTH_INLINE void copy_row(const From* from, To* to, int64_t columns, Accumulator<From> scale) {
  for_each_vector<Accumulator<From>>(
      columns, [&](int64_t c, auto width) { store(to + c, load<width>(from + c) * scale); });
}

template <class From, class To>
[[gnu::noinline]] void copy_rows(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                                 int64_t rows, int64_t columns, Accumulator<From> scale) {
  for (int64_t row = 0; row < rows; ++row)
    copy_row(from + row * from_stride, to + row * to_stride, columns, scale);
}

/// a[0], b[0], a[1], b[1], ... from the lower (`Half` = 0) or the upper (1) half of each.
template <int Half, class V, int... I>
HEARTH_INLINE V interleave(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
  constexpr int N = sizeof...(I);
  return __builtin_shufflevector(a, b, (Half * N / 2 + I / 2 + I % 2 * N)...);
}

/// `to[c][r] = from[r][c]`, for a square of one vector's width.
template <class T, class A>
HEARTH_INLINE void transpose_square(const T* from, int64_t from_stride, A* to, int64_t to_stride) {
  constexpr int W = kLanes<A>;
  Vec<A> lines[W];
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) lines[i] = load<W>(from + i * from_stride);
  if constexpr (W > 1) {
    // Each round rotates the bits of an element's (row, column) index by one, so log2(W) rounds
    // exchange the row and the column.
    constexpr int kRounds = __builtin_ctz(W);
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      Vec<A> next[W];
#pragma GCC unroll 8
      for (int i = 0; i < W / 2; ++i) {
        next[2 * i] =
            interleave<0>(lines[i], lines[i + W / 2], std::make_integer_sequence<int, W>{});
        next[2 * i + 1] =
            interleave<1>(lines[i], lines[i + W / 2], std::make_integer_sequence<int, W>{});
      }
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) lines[i] = next[i];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) store(to + i * to_stride, lines[i]);
}

/// The same for a matrix, both of whose sizes are whole numbers of vectors.
template <class A>
[[gnu::noinline]] void transpose(const A* from, int64_t from_stride, A* to, int64_t to_stride,
                                 int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r += kLanes<A>) {
    for (int64_t c = 0; c < columns; c += kLanes<A>)
      transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
  }
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
