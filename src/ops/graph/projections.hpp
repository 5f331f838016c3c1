// Several linear layers on one input, as a graph layer has them.
#pragma once

#include "ops/autograd.hpp"

namespace hearth::detail {

/// With fewer rows, Hearth's GEMM does not repay its setup.
inline constexpr int64_t kLeastOwnRows = 1536;

/// Why Hearth's GEMM should not project a dense `x` with `weight`, or null.
const char* projection_obstacle(const Tensor& x, const Tensor& weight);

/// `x weights[k]ᵀ + biases[k]` for each k, all in one type. `biases` is empty or has one for each
/// weight. Left to autograd, each product would make its own gradient of `x`, to be added up in
/// further passes. `own` chooses Hearth's GEMM.
variable_list project_together(const Tensor& x, const variable_list& weights,
                               const variable_list& biases, bool own);

}  // namespace hearth::detail
