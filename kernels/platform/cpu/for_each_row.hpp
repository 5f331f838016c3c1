// Shares the rows of a matrix among threads, for kernels that treat each row alone.
#pragma once

#include "platform/cpu/parallel.hpp"

namespace hearth::kernels::cpu {

/// Calls `body(row)` for each row, in parallel. Each group of `Together` rows stays with one task.
template <int Together = 1, class F>
void for_each_row(int64_t rows, int64_t width, const F& body) {
  constexpr int64_t kLeastValuesPerTask = 8192;
  const int64_t groups_per_task = kLeastValuesPerTask / Together / width + 1;
  const int64_t rows_per_task = groups_per_task * Together;
  parallel_tasks(ceil_div(rows, rows_per_task), [&](int64_t task, int /*thread*/) {
    const int64_t end = min((task + 1) * rows_per_task, rows);
    for (int64_t row = task * rows_per_task; row < end; ++row) body(row);
  });
}

}  // namespace hearth::kernels::cpu
