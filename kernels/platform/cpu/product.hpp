#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::cpu {

/// Widths that are a multiple of this suit every instruction set.
inline constexpr int kProductColumns = 16;

/// Rows that the caller needs later. A product prefetches a few before each of its tiles.
struct RowsAhead {
  const void** next;
  const void** end;
  int64_t row_bytes;
};

/// C = A B, or C += A B, on one thread, for blocks that fit the caches. A may have any strides, so
/// its transpose is free. B and C are row-major, and `columns` is a whole number of vectors.
template <class A>
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const A* a;
  int64_t a_row;
  int64_t a_column;
  const A* b;
  int64_t b_row;
  A* c;
  int64_t c_row;
  bool accumulate = false;
  RowsAhead* ahead = nullptr;
};

}  // namespace hearth::kernels::cpu
