// What the kernels around a gated FFN's products are given.
//
//   n   = x * r * weight,   r = 1 / sqrt(mean(x²) + eps)         RMSNorm
//   pre = n Wᵀ + b          [rows, 2 * hidden], the gate first
//   h   = activation(gate) * up
// With g the gradient of n:   dx = r * (g * weight - x * r² * mean(g * weight * x))
//
// Every array is dense and row-major, and holds `dtype` unless it is marked as the accumulator
// type.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::ffn {

enum class Activation : uint8_t { Silu, Gelu, GeluTanh, Relu };

/// The norm's weight gradient comes as one partial sum for each this many rows.
inline constexpr int kNormRows = 32;

struct Norm {
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t width = 0;
  double eps = 0;
  const void* x = nullptr;
  const void* weight = nullptr;  ///< accumulator type [width]
  const void* addend =
      nullptr;          ///< Unless null: added to x first in forward, and to dx in backward.
  void* out = nullptr;  ///< n in forward, and dx in backward.

  void* sum = nullptr;  ///< Forward: x + addend.

  const void* grad_out = nullptr;  ///< Backward.
  void* weight_parts = nullptr;    ///< Backward: accumulator type [ceil(rows / kNormRows), width]
};

struct Gate {
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t hidden = 0;
  Activation activation = Activation::Silu;
  void* pre = nullptr;
  void* out = nullptr;  ///< h
  /// Unless null, it receives the gradient of `pre`, and `out` holds the gradient of h on entry.
  void* grad_pre = nullptr;
};

/// Makes `gate.out` straight from n, and writes `gate.pre` unless that is null. `x` and `weight`
/// start at a multiple of 16 bytes, and so does each of their rows.
struct DualProduct {
  Gate gate;
  int64_t width = 0;
  bool tf32 = false;             ///< Whether float32 operands may be rounded to TF32.
  const void* x = nullptr;       ///< [rows, width]
  const void* weight = nullptr;  ///< [2 * hidden, width]
  const void* bias = nullptr;    ///< [2 * hidden], or null
};

/// One build of the kernels. They need every size above zero.
struct Kernels {
  void (*norm_forward)(const Norm&, void* stream);
  void (*norm_backward)(const Norm&, void* stream);
  void (*gate)(const Gate&, void* stream);
  void (*dual_product)(const DualProduct&, void* stream) = nullptr;  ///< On a GPU alone.
};

}  // namespace hearth::kernels::ffn
