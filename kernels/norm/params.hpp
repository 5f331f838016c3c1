// What the RMSNorm kernels are given.
//
//   forward    out = x * r * weight,   with r = 1 / sqrt(mean(x²) + eps) for each row
//   backward   dx  = r * (g * weight - x * r² * mean(g * weight * x)),   for the gradient g of out
//              the weight's gradient is the sum over the rows of g * x * r
//
// Every array is dense and row-major. It holds `dtype`, unless it is marked as holding the
// accumulator type.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::norm {

/// The weight's gradient comes as one partial sum for each this many rows. The caller adds those
/// up, so no kernel needs atomics.
inline constexpr int kRowsPerPart = 32;

struct Problem {
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t width = 0;
  double eps = 0;
  const void* x = nullptr;
  const void* weight = nullptr;  ///< accumulator type [width]
  /// Unless it is null, forward adds it to x first, and backward adds it to dx.
  const void* addend = nullptr;
  void* out = nullptr;  ///< Backward writes dx here.

  void* sum = nullptr;  ///< Forward: x + addend.

  const void* grad_out = nullptr;  ///< Backward.
  /// Backward: accumulator type [ceil(rows / kRowsPerPart), width]
  void* weight_parts = nullptr;
};

/// One build of the kernels. They need every size above zero.
struct Kernels {
  void (*forward)(const Problem&, void* stream);
  void (*backward)(const Problem&, void* stream);
};

}  // namespace hearth::kernels::norm
