// A transformer's gated feed-forward network, with its norm and residual, as one op.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>

namespace hearth {

enum class Activation : std::uint8_t {
  SiLU,
  GELU,  ///< With erf.
  GELUTanh,
  ReLU,
};

/// How a GPU makes the gate and up products in forward.
enum class FFNGemm : std::uint8_t {
  Auto,    ///< The one measured to be faster, which so far is Vendor.
  Vendor,  ///< One cuBLAS or hipBLAS GEMM for both, then a kernel for the activation.
  Dual,    ///< Hearth's own GEMM for both, with the activation in its epilogue. GPU only.
};

struct GatedFFNOptions {
  at::Tensor norm_weight = {};  ///< [D]. Without it there is no norm.
  bool residual = false;
  Activation activation = Activation::SiLU;
  double eps = 1e-6;
  /// Saves only the input for backward, which then repeats the gate and up products.
  bool recompute = false;
  at::Tensor b_gate_up = {};  ///< [2F]
  at::Tensor b_down = {};     ///< [D]
  FFNGemm gemm = FFNGemm::Auto;
};

/// `(activation(n Wgᵀ) * (n Wuᵀ)) Wdᵀ`, plus `x` if `residual`, where n is RMSNorm(x) or else x.
///
/// `x` and the result are [..., D]. `w_gate_up` is [2F, D] with the gate's rows first, and `w_down`
/// is [D, F]. Under autocast the products are in half precision, and the residual keeps the type of
/// `x`.
HEARTH_API at::Tensor gated_ffn(const at::Tensor& x, const at::Tensor& w_gate_up,
                                const at::Tensor& w_down, const GatedFFNOptions& options = {});

/// `activation(gate) * up`, where `gate_up` is [..., 2F] with the gate first. This is the middle of
/// `gated_ffn`, for a layer that makes the products itself. It saves only its input for backward.
HEARTH_API at::Tensor gated_activation(const at::Tensor& gate_up,
                                       Activation activation = Activation::SiLU);

}  // namespace hearth
