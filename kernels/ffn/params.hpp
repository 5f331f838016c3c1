// What the kernels around a gated FFN's products are given.
//
//   pre = n Wᵀ + b                the pre-activations [rows, 2 * hidden]: the gate, then up
//   h   = activation(gate) * up
//
// Here n is the FFN's input, after its norm if it has one. Every array is dense and row-major, and
// holds `dtype`.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::ffn {

enum class Activation : uint8_t { Silu, Gelu, GeluTanh, Relu };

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
struct DualGemmProblem {
  Gate gate;
  int64_t width = 0;
  bool tf32 = false;             ///< Whether float32 operands may be rounded to TF32.
  const void* x = nullptr;       ///< [rows, width]
  const void* weight = nullptr;  ///< [2 * hidden, width]
  const void* bias = nullptr;    ///< [2 * hidden], or null
};

/// One build of the kernels. They need every size above zero.
struct Kernels {
  void (*gate)(const Gate&, void* stream);
};

}  // namespace hearth::kernels::ffn

namespace hearth::kernels::dual_gemm {

struct Kernels {
  void (*forward)(const ffn::DualGemmProblem&, void* stream);
};

}  // namespace hearth::kernels::dual_gemm
