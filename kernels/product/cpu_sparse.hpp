// C = A B for a sparse A. Each thread takes some columns of C and goes through all entries of A. So
// no two threads write one cache line, and the entries need not be sorted.
#pragma once

#include "platform/cpu/parallel.hpp"
#include "platform/cpu/rows.hpp"
#include "product/params.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Adds to `Vectors` vectors of `W` columns from `first`. While consecutive entries are in the same
/// row, its sums stay in registers.
template <int W, int Vectors>
[[gnu::noinline]] void add_sparse_panel(const product::Sparse p, int64_t first) {
  for (int64_t e = 0; e < p.entries;) {
    const int64_t row = p.entry_rows[e];
    float* c = p.c + row * p.columns + first;
    Vec<float, W> sums[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[v] = load<W>(c + v * W);
    for (; e < p.entries && p.entry_rows[e] == row; ++e) {
      const float* b = p.b + p.entry_columns[e] * p.columns + first;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[v] += p.entry_values[e] * load<W>(b + v * W);
    }
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) store(c + v * W, sums[v]);
  }
}

/// The columns from `first` to before `end`, in the widest panels that fit.
template <int Columns = 8 * kLanes<float>>
HEARTH_INLINE void add_sparse_columns(const product::Sparse& p, int64_t first, int64_t end) {
  constexpr int W = min(Columns, kLanes<float>);
  for (; first + Columns <= end; first += Columns) add_sparse_panel<W, Columns / W>(p, first);
  if constexpr (Columns > 1) add_sparse_columns<Columns / 2>(p, first, end);
}

inline void multiply_sparse(const product::Sparse& p) {
  constexpr int64_t kLeastLinesPerTask = 2;
  const int64_t lines = ceil_div<int64_t>(p.columns, kFloatsPerLine);
  const int64_t lines_per_task = max(ceil_div<int64_t>(lines, thread_count()), kLeastLinesPerTask);
  const int64_t columns_per_task = lines_per_task * kFloatsPerLine;
  parallel_row_tasks(ceil_div(lines, lines_per_task), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * columns_per_task;
    const int64_t end = min(first + columns_per_task, p.columns);
    for (int64_t row = 0; row < p.rows; ++row)
      fill_zeros(p.c + row * p.columns + first, end - first);
    add_sparse_columns(p, first, end);
  });
}

/// Threads take rows of `from`.
inline void transpose_matrix(const float* from, float* to, int64_t rows, int64_t columns) {
  constexpr int64_t kTaskElements = 1 << 15;
  const int64_t task_rows = round_up<int64_t>(kTaskElements / columns + 1, kFloatsPerLine);
  const int64_t whole_columns = columns / kLanes<float> * kLanes<float>;
  parallel_row_tasks(ceil_div(rows, task_rows), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * task_rows;
    const int64_t count = min(task_rows, rows - first);
    const int64_t whole_rows = count / kLanes<float> * kLanes<float>;
    transpose(from + first * columns, columns, to + first, rows, whole_rows, whole_columns);
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c)
        to[c * rows + first + r] = from[(first + r) * columns + c];
    }
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
