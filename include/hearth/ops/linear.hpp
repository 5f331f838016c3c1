// A linear layer's product, for frozen half-precision weights and for generation.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth {

/// Returns `x weightᵀ + bias`, as `at::linear`. The bias may also have the result's shape.
///
/// Beside a float32 `x`, the weight and the bias may be stored in half precision. The product is
/// then in float32, and no float32 copy of the weight is kept for backward. On the CPU, it uses
/// Hearth's own kernels where they are faster than LibTorch's, as for a few rows of `x`.
HEARTH_API at::Tensor mixed_linear(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& bias = {});

}  // namespace hearth
