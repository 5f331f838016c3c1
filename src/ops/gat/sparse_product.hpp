#pragma once

#include "ops/support.hpp"

namespace hearth::detail {

/// `x.mm(columns)`, for a sparse `x` and dense `columns`.
Tensor sparse_product(const Tensor& x, const Tensor& columns);

}  // namespace hearth::detail
