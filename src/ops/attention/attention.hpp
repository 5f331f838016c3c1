// The parts of the attention op, shared between its files.
#pragma once

#include <functional>

#include "ops/attention/plan.hpp"

namespace hearth::detail {

/// One call's arguments. The bias and the seed are undefined when absent.
struct AttentionArguments {
  Tensor q;
  Tensor k;
  Tensor v;
  at::TensorList plan;
  Tensor bias;
  double scale = 1;
  double dropout_p = 0;
  Tensor seed = {};

  /// Throws unless the arguments fit each other, and a mask of [batch, heads, queries, keys].
  void check_against(c10::SymIntArrayRef mask_sizes) const;
  /// The same, for the plan's mask.
  [[nodiscard]] MaskPlan checked_plan() const;
};

/// `bias` with leading dimensions of 1 up to four.
inline Tensor four_dimensional(Tensor bias) {
  while (bias.defined() && bias.dim() < 4) bias = bias.unsqueeze(0);
  return bias;
}

/// Through ATen calls, a block of queries at a time. Backward does each block again, so neither
/// direction holds more than one block's scores.
Tensor attention_composite(const AttentionArguments& arguments);

/// The gradients of q, k, v and the bias through the composite path, differentiable in grad mode.
std::vector<Tensor> attention_composite_gradients(const AttentionArguments& arguments,
                                                  const Tensor& grad_out);

/// A mask as the hand-over to LibTorch sees it.
struct MaskSource {
  std::optional<Band> band;
  const MaskRule* rule = nullptr;  ///< Null if the caller gave a plan.
  /// Called only for a second derivative, after the call has returned.
  std::function<std::vector<Tensor>()> plan;
};

/// False where the forced path or the device already rules LibTorch's kernels out.
bool libtorch_may_take(const Tensor& q);

/// The result from a fused kernel of LibTorch's, or undefined if the call stays with Hearth.
Tensor attention_in_libtorch(const AttentionArguments& arguments, const MaskSource& mask);

/// `hearth::_attention_forward`: the output and the softmax's statistics.
using AttentionForward = std::tuple<Tensor, Tensor>(const Tensor& q, const Tensor& k,
                                                    const Tensor& v, at::TensorList plan,
                                                    const OptionalTensor& bias, double scale,
                                                    double dropout_p, const OptionalTensor& seed,
                                                    int64_t path);

/// `hearth::_attention_backward`: the gradients of q, k, v and the bias, which is empty unless
/// asked for.
using AttentionBackward = std::tuple<Tensor, Tensor, Tensor, Tensor>(
    const Tensor& grad_out, const Tensor& out, const Tensor& stats, const Tensor& q,
    const Tensor& k, const Tensor& v, at::TensorList plan, const OptionalTensor& bias, double scale,
    double dropout_p, const OptionalTensor& seed, bool bias_grad, int64_t path);

}  // namespace hearth::detail
