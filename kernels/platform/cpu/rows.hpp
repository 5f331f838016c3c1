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

/// Within each run of `Run` lanes: `Unit` lanes of `a`, then of `b`, and so on, from the run's
/// lower (`Half` = 0) or upper (1) half.
template <int Half, int Unit, int Run, class V, int... I>
HEARTH_INLINE V interleave(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
  constexpr int N = sizeof...(I);
  constexpr auto source = [](int lane) {
    const int unit = lane % Run / Unit;
    return lane / Run * Run + Half * Run / 2 + unit / 2 * Unit + lane % Unit + unit % 2 * N;
  };
  return __builtin_shufflevector(a, b, source(I)...);
}

/// Transposes each run of `Run` lanes as a square of units, whose rows are every `Unit`th line.
/// Each round rotates the bits of a unit's (row, column) index by one, until the two are exchanged.
template <int Unit, int Run, class V>
HEARTH_INLINE void transpose_units(V* lines) {
  constexpr int kSide = Run / Unit;
  constexpr auto lanes = std::make_integer_sequence<int, kLanesOf<V>>{};
#pragma GCC unroll 2
  for (int done = 1; done < kSide; done *= 2) {
    V next[kSide];
#pragma GCC unroll 2
    for (int i = 0; i < kSide / 2; ++i) {
      const V a = lines[i * Unit];
      const V b = lines[(i + kSide / 2) * Unit];
      next[2 * i] = interleave<0, Unit, Run>(a, b, lanes);
      next[2 * i + 1] = interleave<1, Unit, Run>(a, b, lanes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kSide; ++i) lines[i * Unit] = next[i];
  }
}

/// `to[c][r] = from[r][c]`, for a square of one vector's width. It transposes within each block of
/// lanes and then moves whole blocks, so that every shuffle is one instruction.
template <class T, class A>
HEARTH_INLINE void transpose_square(const T* from, int64_t from_stride, A* to, int64_t to_stride) {
  constexpr int W = kLanes<A>;
  Vec<A> lines[W];
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) lines[i] = load<W>(from + i * from_stride);
  if constexpr (W > 1) {
#pragma GCC unroll 4
    for (int i = 0; i < W; i += kBlockLanes) transpose_units<1, kBlockLanes>(lines + i);
  }
  if constexpr (W > kBlockLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kBlockLanes; ++i) transpose_units<kBlockLanes, W>(lines + i);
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
