// Attention as an op. skeleton/op.hpp says what each member is for.
#pragma once

#include <functional>

#include "ops/attention/plan.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth::detail {

extern const OpName kSparseAttention;

/// An empty [B, H, L, D], laid out as [B, L, H, D] if `like` is, so that merging the heads copies
/// nothing.
Tensor empty_heads_like(const Tensor& like, const at::TensorOptions& options);
inline Tensor empty_heads_like(const Tensor& like) {
  return empty_heads_like(like, like.options());
}

struct Attention {
  Tensor q = {};
  Tensor k = {};
  Tensor v = {};
  std::vector<Tensor> plan = {};
  Tensor bias = {};
  double scale = 1;
  double dropout_p = 0;
  Tensor seed = {};
  Tensor bias_source = {};  ///< See `link_to_source`.
  /// If not empty, the mask is not planned yet: these and `plan` are `decode_mask`'s arguments. A
  /// trace holds such a call, since none of its sizes depends on values.
  std::vector<c10::SymInt> mask_steps = {};

  struct Results {
    Tensor out = {};
    Tensor stats = {};  ///< The softmax's statistics, for each query and head.
  };

  static Signature<Attention> signature() {
    return {.name = "attention",
            .inputs = {{"q", &Attention::q, empty_heads_like},
                       {"k", &Attention::k, empty_heads_like},
                       {"v", &Attention::v, empty_heads_like},
                       {"bias", &Attention::bias},
                       {"bias_source", &Attention::bias_source},
                       {"seed", &Attention::seed}},
            .attributes = {{"plan", &Attention::plan},
                           {"scale", &Attention::scale},
                           {"dropout_p", &Attention::dropout_p},
                           {"mask_steps", &Attention::mask_steps}},
            .results = {{"out", &Results::out, Gradient::Always, Saved::Yes},
                        {"stats", &Results::stats, Gradient::None, Saved::Yes}},
            .composite_backward = &Attention::composite_backward,
            .route_gradients = &Attention::route_gradients};
  }

  /// The plan's tensors by name.
  [[nodiscard]] MaskPlan mask() const { return {{"sparse_attention", "q", q}, plan}; }

  // In op.cpp.
  /// The same call with `mask_steps` turned into a plan.
  [[nodiscard]] Attention planned() const;
  void autocast();
  void check() const;
  /// As `check`, for a mask of [batch, heads, queries, keys] that is not planned yet.
  void check_against(c10::SymIntArrayRef mask_sizes) const;
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] Results composite() const;
  [[nodiscard]] Attention composite_backward(const Results& grad) const;
  [[nodiscard]] Attention route_gradients(const Results& grad,
                                          UsualBackward<Attention> usual) const;
  [[nodiscard]] TrialCall<Attention> trial() const;

  // In launch.cpp.
  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const;
  static Families families() { return {Family::attention}; }
  void forward(const KernelLaunch& launch, const Results& results) const;
  [[nodiscard]] Attention backward(const KernelLaunch& launch,
                                   const Backward<Attention>& given) const;
};

/// `bias` with leading dimensions of 1 up to four.
inline Tensor four_dimensional(Tensor bias) {
  while (bias.defined() && bias.dim() < 4) bias = bias.unsqueeze(0);
  return bias;
}

/// Through ATen calls, a block of queries at a time. Backward does each block again, so neither
/// direction holds more than one block's scores.
Tensor attention_composite(const Attention& arguments);

/// The gradients of q, k, v and the bias through the composite path, differentiable in grad mode.
std::vector<Tensor> attention_composite_gradients(const Attention& arguments,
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
Tensor attention_in_libtorch(const Attention& arguments, const MaskSource& mask);

}  // namespace hearth::detail
