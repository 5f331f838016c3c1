// A language model's output head and its loss, as one op.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>

namespace hearth {

enum class LossReduction : std::uint8_t {
  None,  ///< One loss for each target, and zero for an ignored one.
  Mean,  ///< Over the targets that are not ignored. NaN if there is none, as in LibTorch.
  Sum,
};

struct LinearCrossEntropyOptions {
  at::Tensor bias = {};  ///< [V]
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  LossReduction reduction = LossReduction::Mean;
};

/// `cross_entropy(linear(x, weight, bias), target)`, without ever holding the logits of all tokens.
///
/// `x` is [..., D], `weight` [V, D] and `target` int64 [...]. The loss is float32, or float64 for
/// float64 input. Ignored tokens cost nothing, and neither does the gradient of a frozen weight.
/// Beside a float32 `x`, the weight and the bias may be stored in half precision.
HEARTH_API at::Tensor linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight,
                                           const at::Tensor& target,
                                           const LinearCrossEntropyOptions& options = {});

}  // namespace hearth
