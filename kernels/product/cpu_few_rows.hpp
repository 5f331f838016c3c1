// out = x Wᵀ for a few rows of x, as in generation, where reading W is all the cost.
//
// A task is a run of W's rows. It takes them a few at a time, and keeps their dot products with a
// few rows of x in registers, with the depth in the lanes. Half-precision weights are widened as
// they are loaded.
#pragma once

#include "platform/cpu/parallel.hpp"
#include "platform/cpu/simd.hpp"
#include "product/params.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

inline constexpr int kWeightRowsPerTile = 4;
inline constexpr int kInputRowsPerTile = kVectorRegisters / 8;

/// The tile of `Rows` rows from `row` and `Outputs` columns from `output`.
template <class T, int Rows, int Outputs>
HEARTH_INLINE void few_rows_tile(const product::FewRows& p, int64_t row, int64_t output) {
  constexpr int W = kLanes<float>;
  const int64_t depth = p.depth;
  const int64_t weight_row = p.weight_row;
  const float* x = p.x + row * depth;
  const T* weight = static_cast<const T*>(p.weight) + output * weight_row;
  Vec<float> sums[Rows][Outputs] = {};
  int64_t k = 0;
  for (; k + W <= depth; k += W) {
#pragma GCC unroll 4
    for (int o = 0; o < Outputs; ++o) {
      // The hardware's prefetcher stops at each page, so this asks for the next tile's rows.
      prefetch(weight + (o + Outputs) * weight_row + k);
      const Vec<float> w = load<W>(weight + o * weight_row + k);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r][o] += w * load<W>(x + r * depth + k);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int o = 0; o < Outputs; ++o) {
      float sum = sum_lanes(sums[r][o]);
      for (int64_t rest = k; rest < depth; ++rest)
        sum += load<1>(weight + o * weight_row + rest) * x[r * depth + rest];
      if (p.addend != nullptr) sum += p.addend[(row + r) * p.addend_row + output + o];
      p.out[(row + r) * p.out_row + output + o] = sum;
    }
  }
}

/// The rows from `row` on, in the tallest tiles that fit.
template <class T, int Outputs, int Rows = kInputRowsPerTile>
HEARTH_INLINE void few_rows_columns(const product::FewRows& p, int64_t output, int64_t row = 0) {
  for (; row + Rows <= p.rows; row += Rows) few_rows_tile<T, Rows, Outputs>(p, row, output);
  if constexpr (Rows > 1) few_rows_columns<T, Outputs, Rows / 2>(p, output, row);
}

template <class T>
void multiply_few_rows(const product::FewRows& p) {
  // Memory is fastest in long runs, but a small weight must still be shared among all threads.
  constexpr int64_t kLeastBytesPerTask = 1 << 15;
  constexpr int64_t kMostBytesPerTask = 1 << 18;
  const int64_t row_bytes = p.depth * static_cast<int64_t>(sizeof(T));
  const int64_t threads = thread_count();
  const int64_t bytes = p.outputs * row_bytes;
  const int64_t tasks = min(round_up(ceil_div(bytes, kMostBytesPerTask), threads),
                            ceil_div(bytes, kLeastBytesPerTask));
  const auto per_task = round_up<int64_t>(ceil_div(p.outputs, tasks), kWeightRowsPerTile);
  parallel_tasks(ceil_div(p.outputs, per_task), [&](int64_t task, int /*thread*/) {
    const int64_t end = min((task + 1) * per_task, p.outputs);
    int64_t output = task * per_task;
    // For one row of x, a single stream through W is faster than several side by side.
    for (; p.rows > 1 && output + kWeightRowsPerTile <= end; output += kWeightRowsPerTile)
      few_rows_columns<T, kWeightRowsPerTile>(p, output);
    for (; output < end; ++output) few_rows_columns<T, 1>(p, output);
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
