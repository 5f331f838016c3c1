// The dense half of the graph layers.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth::detail {

struct GatProjection {
  at::Tensor features;   ///< [N, H * C]
  at::Tensor score_src;  ///< [N, H], float32 unless `x` is float64
  at::Tensor score_dst;  ///< Likewise, or undefined
};

/// `x` times the transpose of `weight`, for dense and sparse (COO or CSR) `x`.
HEARTH_API at::Tensor project_linear(const at::Tensor& x, const at::Tensor& weight);

/// `project_linear` with each weight, plus its bias where that is defined. The caller may change
/// each result in place.
HEARTH_API std::vector<at::Tensor> project_all(const at::Tensor& x,
                                               const std::vector<at::Tensor>& weights,
                                               const std::vector<at::Tensor>& biases);

/// For `x` [N, I], `weight` [H * C, I] and `attention` [1, H, C]: the dot product of each head of
/// `project_linear(x, weight)` with its attention vector, as a rule without making that product.
HEARTH_API at::Tensor project_scores(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& attention);

/// `project_linear` and `project_scores` together, which shares work. `att_dst` may be undefined.
HEARTH_API GatProjection gat_project(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& att_src, const at::Tensor& att_dst);

/// `out + residual + bias` in the type of `out`, where either may be undefined. The result is
/// always a new tensor, so the caller may change it in place.
HEARTH_API at::Tensor gat_finish(const at::Tensor& out, const at::Tensor& residual,
                                 const at::Tensor& bias);

}  // namespace hearth::detail
