// C = A B + addend for a few rows of A and a B whose rows are dense, as in the gradient of a few
// tokens. So few rows do not repay packing B.
//
// A task is a run of columns, whose sums stay in the first-level cache while B's rows pass once.
// The order of each sum depends on the depth alone, so the number of threads does not change the
// result.
#pragma once

#include "platform/cpu/parallel.hpp"
#include "platform/cpu/rows.hpp"
#include "product/params.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

class FlatGemm {
 public:
  static bool suits(const product::Gemm& p) {
    return p.rows <= kMostRows && p.b_column == 1 && p.columns >= kLeastTaskColumns;
  }

  explicit FlatGemm(const product::Gemm& p) : p_(p) {}

  void run() const {
    const int64_t tasks = round_up<int64_t>(ceil_div(p_.columns, kMostTaskColumns), thread_count());
    const int64_t per_task = round_up(ceil_div(p_.columns, tasks), kLeastTaskColumns);
    parallel_row_tasks(ceil_div(p_.columns, per_task), [&](int64_t task, int /*thread*/) {
      const int64_t first = task * per_task;
      with_type(p_.b_type, [&]<class T>(T) {
        if constexpr (!std::is_same_v<T, double>)
          multiply_columns<T>(first, min(per_task, p_.columns - first));
      });
    });
  }

 private:
  static constexpr int64_t kMostRows = 6;
  static constexpr int64_t kLeastTaskColumns = 64;
  static constexpr int64_t kMostTaskColumns = 1024;
  static constexpr int kDepthAtOnce = 4;
  /// Each block starts new sums, since one sum over a great depth would lose precision.
  static constexpr int64_t kBlockDepth = 768;

  using Sums = float[kMostRows][kMostTaskColumns];

  template <class T>
  void multiply_columns(int64_t first, int64_t count) const {
    // Summing in C itself is slow, since each core prefetches the lines that its neighbour writes.
    alignas(kCacheLineBytes) Sums sums;
    for (int64_t block = 0; block < p_.depth; block += kBlockDepth) {
      for (int64_t row = 0; row < p_.rows; ++row) fill_zeros(sums[row], count);
      const int64_t end = min(block + kBlockDepth, p_.depth);
      int64_t k = block;
      for (; k + kDepthAtOnce <= end; k += kDepthAtOnce)
        add_rows<T, kDepthAtOnce>(k, first, count, sums);
      for (; k < end; ++k) add_rows<T, 1>(k, first, count, sums);
      const float* addend = block == 0 ? p_.addend : p_.c;
      const int64_t addend_row = block == 0 ? p_.addend_row : p_.c_row;
      for (int64_t row = 0; row < p_.rows; ++row) {
        float* c = p_.c + row * p_.c_row + first;
        for (int64_t j = 0; j < count; ++j)
          c[j] = addend != nullptr ? sums[row][j] + addend[row * addend_row + first + j]
                                   : sums[row][j];
      }
    }
  }

  /// Adds the share of `Depth` rows of B, from row `k`.
  template <class T, int Depth>
  HEARTH_INLINE void add_rows(int64_t k, int64_t first, int64_t count, Sums& sums) const {
    const int64_t b_row = p_.b_row;
    const T* b = static_cast<const T*>(p_.b) + k * b_row + first;
    for (int64_t row = 0; row < p_.rows; ++row) {
      float factors[Depth];
      for (int u = 0; u < Depth; ++u) factors[u] = p_.a[row * p_.a_row + (k + u) * p_.a_column];
      // Each pass over the rows asks for one of the next.
      const T* next = b + (Depth + row) * b_row;
      for_each_vector<float>(count, [&](int64_t j, auto lanes) {
        prefetch(next + j);
        auto sum = load<lanes>(sums[row] + j);
#pragma GCC unroll 4
        for (int u = 0; u < Depth; ++u) sum += factors[u] * load<lanes>(b + u * b_row + j);
        store(sums[row] + j, sum);
      });
    }
  }

  const product::Gemm& p_;
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
