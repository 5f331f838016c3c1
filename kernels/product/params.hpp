// Float32 matrix products on the CPU, C = A B, for the shapes at which LibTorch's are slow.
#pragma once

#include "platform/cpu/product.hpp"

namespace hearth::kernels::product {

/// C = A B, where A is a list of entries (COO) in any order. B and C are dense and row-major.
struct Sparse {
  int64_t entries = 0;
  const int64_t* entry_rows = nullptr;
  const int64_t* entry_columns = nullptr;
  const float* entry_values = nullptr;
  int64_t rows = 0;     ///< Of C.
  int64_t columns = 0;  ///< Of B and C.
  const float* b = nullptr;
  float* c = nullptr;
};

/// out = x Wᵀ + addend. Every matrix has dense rows, and those of x follow each other.
struct FewRows {
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t depth = 0;
  const float* x = nullptr;            ///< [rows, depth]
  DType weight_type = DType::Float32;  ///< Not Float64.
  const void* weight = nullptr;        ///< [outputs, depth]
  int64_t weight_row = 0;
  const float* addend = nullptr;  ///< Or null.
  int64_t addend_row = 0;         ///< Its row stride, which is 0 for a bias.
  float* out = nullptr;           ///< [rows, outputs]
  int64_t out_row = 0;
};

/// C = A B + addend, for matrices of any size. One of A's two strides is 1, and so is one of B's.
struct Gemm {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  const float* a = nullptr;
  int64_t a_row = 0;
  int64_t a_column = 0;
  DType b_type = DType::Float32;  ///< Not Float64.
  const void* b = nullptr;
  int64_t b_row = 0;
  int64_t b_column = 0;
  const float* addend = nullptr;  ///< Or null. It may be C.
  int64_t addend_row = 0;         ///< Its row stride, which is 0 for a bias.
  float* c = nullptr;
  int64_t c_row = 0;
  float* scratch = nullptr;  ///< `gemm_scratch_size` values, from the start of a cache line.
};

struct Kernels {
  void (*dense)(const cpu::Product<float>&);  ///< It runs on the calling thread.
  void (*sparse)(const Sparse&);              ///< It uses all threads.
  void (*few_rows)(const FewRows&);           ///< Likewise.
  int64_t (*gemm_scratch_size)(const Gemm&);
  void (*gemm)(const Gemm&);  ///< It uses all threads, and needs every size above zero.
  /// `to` = the transpose of `from`, which is [rows, columns] and not empty. It uses all threads.
  void (*transpose)(const float* from, float* to, int64_t rows, int64_t columns);
};

}  // namespace hearth::kernels::product
