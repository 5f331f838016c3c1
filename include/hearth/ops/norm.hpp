// RMSNorm as one fused op, with or without the addition of a residual before it.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <tuple>

namespace hearth {

/// Returns `x / sqrt(mean(x²) + eps) * weight` over the last dimension, in the type of `x`.
/// `weight` is [D], and may be float32 beside half precision.
HEARTH_API at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight,
                                     double eps = 1e-6);

/// Returns the norm of `x + residual`, and that sum. Both have one shape, and under autocast the
/// wider type. Backward reads the sum, so don't change it in place.
HEARTH_API std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& x,
                                                           const at::Tensor& residual,
                                                           const at::Tensor& weight,
                                                           double eps = 1e-6);

}  // namespace hearth
