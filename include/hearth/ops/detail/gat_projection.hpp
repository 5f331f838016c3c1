// The dense half of a GAT layer.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth::detail {

struct GatProjection {
  at::Tensor features;  ///< [N, H * C]
  at::Tensor scores;    ///< [N, K * H], float32 unless `x` is float64
};

/// `x` times the transpose of `weight`, for dense and sparse (COO or CSR) `x`.
HEARTH_API at::Tensor project_linear(const at::Tensor& x, const at::Tensor& weight);

/// For `x` [N, I], `weight` [H * C, I] and `attention` [K, H, C]: the dot product of each head of
/// `project_linear(x, weight)` with each attention vector, without making that product.
HEARTH_API at::Tensor gat_scores(const at::Tensor& x, const at::Tensor& weight,
                                 const at::Tensor& attention);

/// `project_linear` and `gat_scores` together, sharing their passes over `x` in backward.
HEARTH_API GatProjection gat_project(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& attention);

/// `out + residual + bias` in the type of `out`, where either may be undefined. The result is
/// always a new tensor, so the caller may change it in place.
HEARTH_API at::Tensor gat_finish(const at::Tensor& out, const at::Tensor& residual,
                                 const at::Tensor& bias);

}  // namespace hearth::detail
