#pragma once

#include "ops/support.hpp"

namespace hearth::detail {

/// For `x` [N, H, C] and vectors [1, H, C]: each head's dot product with its vector, as
/// [N, H] in the accumulator type. Where `att_dst` is undefined, so is the second result.
std::tuple<Tensor, Tensor> gat_scores(const Tensor& x, const Tensor& att_src,
                                      const Tensor& att_dst);

}  // namespace hearth::detail
