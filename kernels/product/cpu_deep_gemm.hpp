// C = Aᵀ B for a small C and a great depth, as in a weight's gradient over the nodes of a graph.
//
// Tasks divide the depth, so each operand is read once, and each keeps a C of its own. While a
// block is multiplied, the next one comes from memory. The parts depend on the sizes alone, so the
// number of threads does not change the result.
#pragma once

#include "product/cpu_gemm.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

class DeepGemm {
 public:
  static bool suits(const product::Gemm& p) {
    constexpr int64_t kLongestSide = 256;
    return p.a_row == 1 && p.a_column == p.rows && p.a_column != 1 && p.b_column == 1 &&
           p.b_row == p.columns && p.b_type == DType::Float32 &&
           max(p.rows, p.columns) <= kLongestSide && p.depth >= 2 * kLeastPartDepth;
  }

  explicit DeepGemm(const product::Gemm& p)
      : p_(p),
        blocking_(p.rows, p.columns, kBlockDepth),
        parts_(min(p.depth / kLeastPartDepth, kMostParts) / 2 * 2) {}

  [[nodiscard]] int64_t scratch_size() const {
    return packing_size_ + parts_ * p_.rows * p_.columns;
  }

  void run() const {
    parallel_row_tasks(parts_, [&](int64_t part, int thread) { multiply_part(part, thread); });
    parallel_tasks(p_.rows, [&](int64_t row, int) {
      for_each_vector<float>(p_.columns, [&](int64_t c, auto lanes) {
        Vec<float, lanes> total{};
        if (p_.addend != nullptr) total = load<lanes>(p_.addend + row * p_.addend_row + c);
        for (int64_t part = 0; part < parts_; ++part)
          total += load<lanes>(sums_of(part) + row * p_.columns + c);
        store(p_.c + row * p_.c_row + c, total);
      });
    });
  }

 private:
  static constexpr int64_t kBlockDepth = 128;
  static constexpr int64_t kLeastPartDepth = 1024;
  static constexpr int64_t kMostParts = 64;

  [[nodiscard]] float* sums_of(int64_t part) const {
    return p_.scratch + packing_size_ + part * p_.rows * p_.columns;
  }

  void multiply_part(int64_t part, int thread) const {
    const auto* b = static_cast<const float*>(p_.b);
    const int64_t begin = part * p_.depth / parts_;
    const int64_t end = (part + 1) * p_.depth / parts_;
    product::Gemm block = p_;
    block.c = sums_of(part);
    block.c_row = block.addend_row = p_.columns;
    for (int64_t k = begin; k < end; k += kBlockDepth) {
      block.depth = min(kBlockDepth, end - k);
      block.a = p_.a + k * p_.rows;
      block.b = b + k * p_.columns;
      block.addend = k == begin ? nullptr : block.c;
      const int64_t next = k + block.depth;
      const int64_t ahead = min(kBlockDepth, end - next);
      gemm_task(block, blocking_, 0, 0, p_.scratch + thread * blocking_.scratch_per_thread(),
                {{{p_.a + next * p_.rows, ahead * p_.rows},
                  {b + next * p_.columns, ahead * p_.columns}}});
    }
  }

  const product::Gemm& p_;
  GemmBlocking blocking_;
  int64_t parts_;
  int64_t packing_size_ = thread_count() * blocking_.scratch_per_thread();
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
