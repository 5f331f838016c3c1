// Float32 matrix products on the CPU, C = A B, for the shapes at which LibTorch's are slow.
#pragma once

#include "platform/cpu/product.hpp"

namespace hearth::kernels::product {

/// C += A B, where A is a list of entries (COO) in any order. B and C are dense and row-major.
struct Sparse {
  int64_t entries = 0;
  const int64_t* entry_rows = nullptr;
  const int64_t* entry_columns = nullptr;
  const float* entry_values = nullptr;
  int64_t columns = 0;  ///< Of B and C.
  const float* b = nullptr;
  float* c = nullptr;
};

/// out = x Wᵀ + addend. Every matrix is dense and row-major.
struct FewRows {
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t depth = 0;
  const float* x = nullptr;            ///< [rows, depth]
  DType weight_type = DType::Float32;  ///< Not Float64.
  const void* weight = nullptr;        ///< [outputs, depth]
  const float* addend = nullptr;       ///< Or null.
  int64_t addend_row = 0;              ///< Its row stride, which is 0 for a bias.
  float* out = nullptr;                ///< [rows, outputs]
};

struct Kernels {
  void (*dense)(const cpu::Product<float>&);  ///< It runs on the calling thread.
  void (*sparse)(const Sparse&);              ///< It uses all threads.
  void (*few_rows)(const FewRows&);           ///< Likewise.
};

}  // namespace hearth::kernels::product
