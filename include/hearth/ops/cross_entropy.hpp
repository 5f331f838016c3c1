// A language model's output head and its loss, as one op.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>

namespace hearth {

/// How the losses of the single targets become the result.
enum class LossReduction : std::uint8_t {
  None,  ///< There is one loss for each target, and zero for an ignored one.
  /// They are averaged over the targets that are not ignored. As in LibTorch, the result is NaN if
  /// there is none.
  Mean,
  Sum,  ///< They are added up, and ignored targets add nothing.
};

/// The options of `linear_cross_entropy`. The defaults are those of LibTorch's `cross_entropy`.
struct LinearCrossEntropyOptions {
  at::Tensor bias = {};  ///< If defined, it is added to each token's logits: [V].
  /// A target of this value adds nothing to the loss or the gradients.
  int64_t ignore_index = -100;
  /// This share of each target, from 0 to 1, is spread evenly over all classes.
  double label_smoothing = 0;
  /// With `None`, the result has the shape of `target`. Otherwise it is one number.
  LossReduction reduction = LossReduction::Mean;
};

/// Returns `cross_entropy(linear(x, weight, bias), target)`, without ever holding the logits of all
/// tokens.
///
/// `x` is [..., D], `weight` [V, D] and `target` int64 [...]. The loss is float32, or float64 for
/// float64 input. Ignored tokens cost nothing, and neither does the gradient of a frozen weight.
/// Beside a float32 `x`, the weight and the bias may be stored in half precision.
HEARTH_API at::Tensor linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight,
                                           const at::Tensor& target,
                                           const LinearCrossEntropyOptions& options = {});

}  // namespace hearth
