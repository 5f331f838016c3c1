// The matrix products for one instruction set. platform/cpu/multiply.hpp has the dense one for
// blocks in cache, and the headers in this folder those for large weights.
//
// In the sparse one, each thread takes some columns of C and goes through all entries of A. So no
// two threads write one cache line, and the entries need not be sorted.
#include "platform/cpu/multiply.hpp"
#include "platform/cpu/parallel.hpp"
#include "product/cpu_deep_gemm.hpp"
#include "product/cpu_few_rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

void add_sparse_columns(const product::Sparse p, int64_t first, int64_t count) {
  for (int64_t e = 0; e < p.entries; ++e) {
    const float* b = p.b + p.entry_columns[e] * p.columns + first;
    float* c = p.c + p.entry_rows[e] * p.columns + first;
    const float value = p.entry_values[e];
    for_each_vector<float>(count, [&](int64_t column, auto n) {
      store(c + column, load<n>(c + column) + value * load<n>(b + column));
    });
  }
}

void multiply_sparse(const product::Sparse& p) {
  constexpr int64_t kLeastLinesPerTask = 2;
  const int64_t lines = ceil_div<int64_t>(p.columns, kFloatsPerLine);
  const int64_t lines_per_task = max(ceil_div<int64_t>(lines, thread_count()), kLeastLinesPerTask);
  const int64_t columns_per_task = lines_per_task * kFloatsPerLine;
  parallel_tasks(ceil_div(lines, lines_per_task), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * columns_per_task;
    add_sparse_columns(p, first, min(columns_per_task, p.columns - first));
  });
}

void few_rows(const product::FewRows& p) {
  with_type(p.weight_type, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, double>) multiply_few_rows<T>(p);
  });
}

}  // namespace

extern const product::Kernels product_kernels{multiply<float>, multiply_sparse, few_rows,
                                              gemm_scratch_size, gemm};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
