// The copies that put a block of a GEMM's operands in the order in which its microkernel reads
// them.
#pragma once

#include "platform/cpu/multiply.hpp"
#include "platform/cpu/rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// The microkernel's tile. It takes a strip of so many rows of A, and a panel of B's columns.
inline constexpr int kStripRows = 6;
inline constexpr int kPanelColumns = kTileVectors * kLanes<float>;

/// Asks for `count` consecutive values.
template <class T>
HEARTH_INLINE void prefetch_run(const T* values, int64_t count) {
  constexpr int64_t kPerLine = kCacheLineBytes / sizeof(T);
  for (int64_t i = 0; i < count; i += kPerLine) prefetch(values + i);
}

/// Copies A, whose columns are dense and `stride` apart, to [strips][depth][kStripRows].
[[gnu::noinline]] inline void pack_strips(const float* a, int64_t stride, int64_t rows,
                                          int64_t depth, float* strips) {
  constexpr int64_t kColumnsAtOnce = 8;  // These fill whole cache lines of a strip.
  for (int64_t first = 0; first < depth; first += kColumnsAtOnce) {
    const int64_t end = min(first + kColumnsAtOnce, depth);
    for (int64_t row = 0; row < rows; row += kStripRows) {
      for (int64_t k = first; k < end; ++k) {
        const float* from = a + k * stride + row;
        float* to = strips + row * depth + k * kStripRows;
        prefetch(from + kColumnsAtOnce * stride);
        if (row + kStripRows <= rows) {
          __builtin_memcpy(to, from, kStripRows * sizeof(float));
        } else {
          for (int64_t r = 0; r < rows - row; ++r) to[r] = from[r];
        }
      }
    }
  }
}

/// A block of B as [panels][depth][kPanelColumns], in float32.
struct Panels {
  float* data;
  int64_t depth;
  int64_t columns;

  [[nodiscard]] HEARTH_INLINE float* at(int64_t k, int64_t column) const {
    return data + (column / kPanelColumns * depth + k) * kPanelColumns + column % kPanelColumns;
  }
};

/// Copies the values of B from row `first_k` and from `first_column` on, one at a time. Zeros fill
/// the last vector of each row.
template <class T>
void pack_edge(const T* b, int64_t b_row, int64_t b_column, const Panels& to, int64_t first_k,
               int64_t first_column, int64_t end_column) {
  for (int64_t column = first_column; column < end_column; ++column) {
    float* const packed = to.at(0, column);
    for (int64_t k = first_k; k < to.depth; ++k) {
      packed[k * kPanelColumns] =
          column < to.columns ? load<1>(b + k * b_row + column * b_column) : 0;
    }
  }
}

template <class T>
[[gnu::noinline]] void pack_panels(const T* b, int64_t b_row, int64_t b_column, const Panels to) {
  constexpr int64_t W = kLanes<float>;
  const int64_t whole_columns = to.columns / W * W;
  if (b_column == 1) {
    constexpr int64_t kRowsAhead = 8;
    for (int64_t k = 0; k < to.depth; ++k) {
      prefetch_run(b + (k + kRowsAhead) * b_row, to.columns);
      for (int64_t column = 0; column < whole_columns; column += W)
        store(to.at(k, column), load<W>(b + k * b_row + column));
    }
  } else {
    const int64_t whole_depth = to.depth / W * W;
    for (int64_t column = 0; column < whole_columns; column += W) {
      for (int64_t k = 0; k < whole_depth; k += W) {
        // With each square it asks for as many values of the next W columns, in their order.
        const int64_t ahead = k * W;
        prefetch_run(b + (column + W + ahead / whole_depth) * b_column + ahead % whole_depth,
                     W * W);
        transpose_square(b + column * b_column + k, b_column, to.at(k, column), kPanelColumns);
      }
    }
    pack_edge(b, b_row, b_column, to, whole_depth, 0, whole_columns);
  }
  pack_edge(b, b_row, b_column, to, 0, whole_columns, round_up(to.columns, W));
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
