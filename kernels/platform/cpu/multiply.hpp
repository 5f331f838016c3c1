// Small matrix products in register tiles, for kernels that work on a block while it is in cache.
// A BLAS call would pack both operands first, which at these sizes costs more than it saves.
//
// C is cut into panels of a few vectors' width, and each panel into tiles of up to 8 rows. A tile's
// accumulators stay in registers over the whole depth, as in a GEMM microkernel.
#pragma once

#include "platform/cpu/product.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// The width of the widest panel, in vectors. Six rows of it take three quarters of the registers.
inline constexpr int kTileVectors = kVectorRegisters / 8;

/// Asks for about as many cache lines as memory delivers during one tile.
HEARTH_INLINE void prefetch_some(RowsAhead& rows) {
  constexpr int64_t kBytesPerTile = 12 * int64_t{kCacheLineBytes};
  for (int64_t asked = 0; asked < kBytesPerTile && rows.next != rows.end; ++rows.next) {
    for (int64_t at = 0; at < rows.row_bytes; at += kCacheLineBytes, asked += kCacheLineBytes)
      prefetch(static_cast<const char*>(*rows.next) + at);
  }
}

template <class A, int Rows, int Vectors>
HEARTH_INLINE void multiply_tile(const Product<A>& p, int64_t row, int64_t column) {
  constexpr int W = kLanes<A>;
  const A* a = p.a + row * p.a_row;
  const A* b = p.b + column;
  A* c = p.c + row * p.c_row + column;
  if (p.ahead != nullptr) prefetch_some(*p.ahead);
  // The tile of C reaches the cache while the products are summed.
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int line = 0; line < Vectors * W; line += kFloatsPerLine) prefetch(c + r * p.c_row + line);
  }
  Vec<A> acc[Rows][Vectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_column, b += p.b_row) {
    Vec<A> b_vectors[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_vectors[v] = load<W>(b + v * W);
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      const A factor = a[r * p.a_row];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) acc[r][v] += factor * b_vectors[v];
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      A* to = c + r * p.c_row + v * W;
      store(to, p.accumulate ? acc[r][v] + load<W>(to) : acc[r][v]);
    }
  }
}

/// One panel of columns, down the rows from `row`, in the tallest tiles that fit.
template <class A, int Vectors, int Rows = (Vectors * 2 > kTileVectors ? 6 : 8)>
HEARTH_INLINE void multiply_panel(const Product<A>& p, int64_t column, int64_t row = 0) {
  // Eight rows go better as four and four than as six and two.
  for (; row + Rows <= p.rows && (Rows != 6 || p.rows - row != 8); row += Rows) {
    multiply_tile<A, Rows, Vectors>(p, row, column);
  }
  if constexpr (Rows > 1) multiply_panel<A, Vectors, (Rows > 4 ? 4 : Rows / 2)>(p, column, row);
}

inline constexpr int kPanelDepth = 256;

/// The rows of a narrow panel of a wide B map to a few cache sets, and so would evict each other
/// between tiles. This packs them into consecutive lines first, `kPanelDepth` rows at a time.
template <class A, int Vectors>
[[gnu::noinline]] void multiply_copied_panel(Product<A> p, int64_t column) {
  constexpr int W = kLanes<A>;
  alignas(64) A panel[kPanelDepth * Vectors * W];
  const A* b = p.b + column;
  const int64_t b_row = p.b_row;
  p.b = panel;
  p.b_row = Vectors * W;
  p.c += column;
  for (int64_t left = p.depth; left > 0; left -= kPanelDepth) {
    p.depth = min<int64_t>(left, kPanelDepth);
    for (int64_t k = 0; k < p.depth; ++k, b += b_row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) store(panel + (k * Vectors + v) * W, load<W>(b + v * W));
    }
    multiply_panel<A, Vectors>(p, 0);
    p.a += kPanelDepth * p.a_column;
    p.accumulate = true;
  }
}

/// The columns from `column` on, in the widest panels that fit, and then in narrower ones.
template <class A, int Vectors = kTileVectors>
HEARTH_INLINE void multiply_from(const Product<A>& p, int64_t column) {
  constexpr int kWidth = Vectors * kLanes<A>;
  if constexpr (Vectors == kTileVectors && kWidth * sizeof(A) <= kCacheLineBytes) {
    constexpr int64_t kWideRow = 128;
    constexpr int64_t kFloatsInL1 = 8192;
    constexpr int64_t kRowsThatRepayCopy = 64;
    const bool conflicts_in_cache = p.b_row >= kWideRow && p.depth * p.b_row > kFloatsInL1;
    // A deep product is always copied: that changes its rounding, which must not depend on `rows`.
    if (conflicts_in_cache && (p.rows >= kRowsThatRepayCopy || p.depth > kPanelDepth)) {
      for (; column + kWidth <= p.columns; column += kWidth)
        multiply_copied_panel<A, Vectors>(p, column);
    }
  }
  for (; column + kWidth <= p.columns; column += kWidth) multiply_panel<A, Vectors>(p, column);
  if constexpr (Vectors > 1) multiply_from<A, Vectors - 1>(p, column);
}

template <class A>
[[gnu::noinline]] void multiply(const Product<A>& product) {
  const Product<A> p = product;  // A local copy, which no store can alias.
  multiply_from(p, 0);
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
