// An AttentionMask as arguments that a registered op can take, for the Python package.
#pragma once

#include <hearth/ops/attention_mask.hpp>

namespace hearth::detail {

/// `steps` lists the mask's rules in postfix order, each as its code and then its numbers. The
/// rules that hold a tensor take theirs from `tensors` in turn.
AttentionMask decode_mask(at::IntArrayRef steps, at::TensorList tensors);

}  // namespace hearth::detail
