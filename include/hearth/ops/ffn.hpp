// A transformer's gated feed-forward network, with its norm and residual, as one op.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>

namespace hearth {

/// The function that a gated feed-forward network applies to its gate.
enum class Activation : std::uint8_t {
  SiLU,      ///< `x * sigmoid(x)`, which makes the network a SwiGLU.
  GELU,      ///< The exact GELU, with the error function.
  GELUTanh,  ///< GELU's approximation by tanh.
  ReLU,      ///< `max(x, 0)`, which makes the network a ReGLU.
};

/// How a GPU makes the gate and up products in forward.
enum class FFNGemm : std::uint8_t {
  Auto,    ///< Hearth chooses, and always takes `Vendor`. The two have not been timed on a GPU.
  Vendor,  ///< One cuBLAS or hipBLAS GEMM for both, then a kernel for the activation.
  Dual,    ///< Hearth's own GEMM for both, with the activation in its epilogue. GPU only.
};

/// The options of `gated_ffn`.
struct GatedFFNOptions {
  /// The weight of an RMSNorm of the input: [D]. Without it there is no norm.
  at::Tensor norm_weight = {};
  bool residual = false;  ///< Whether `x`, as it was before the norm, is added to the result.
  Activation activation = Activation::SiLU;  ///< It applies to the gate's product alone.
  double eps = 1e-6;                         ///< The norm adds this to the mean square.
  /// Saves only the input for backward, which then repeats the gate and up products.
  bool recompute = false;
  /// If defined, the biases of the gate and then of the up product: [2F].
  at::Tensor b_gate_up = {};
  at::Tensor b_down = {};        ///< If defined, the bias of the down product: [D].
  FFNGemm gemm = FFNGemm::Auto;  ///< `FFNGemm::Dual` throws unless `x` is on a GPU.
};

/// Returns `(activation(n Wgᵀ) * (n Wuᵀ)) Wdᵀ`, plus `x` if `residual`, where n is RMSNorm(x) or
/// else x.
///
/// `x` and the result are [..., D]. `w_gate_up` is [2F, D] with the gate's rows first, and `w_down`
/// is [D, F]. Under autocast the products are in half precision, and the residual keeps the type of
/// `x`.
HEARTH_API at::Tensor gated_ffn(const at::Tensor& x, const at::Tensor& w_gate_up,
                                const at::Tensor& w_down, const GatedFFNOptions& options = {});

/// Returns `activation(gate) * up`, where `gate_up` is [..., 2F] with the gate first. This is the
/// middle of `gated_ffn`, for a layer that makes the products itself. It saves only its input for
/// backward.
HEARTH_API at::Tensor gated_activation(const at::Tensor& gate_up,
                                       Activation activation = Activation::SiLU);

}  // namespace hearth
