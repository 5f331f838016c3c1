// The output head and its loss as an op. skeleton/op.hpp says what each member is for.
#pragma once

#include <hearth/ops/cross_entropy.hpp>

#include "ops/skeleton/op.hpp"

namespace hearth::detail {

/// The loss of a mean or a sum is one number, so its gradients are known up to a factor. Forward
/// then makes them while it has each chunk's logits, and backward only scales them: three products,
/// as in the unfused form. Otherwise backward computes the logits again.
struct HeadLoss {
  Tensor x = {};  ///< [tokens, D]
  Tensor weight = {};
  Tensor bias = {};
  Tensor target = {};  ///< [tokens]
  int64_t ignore_index = 0;
  double smoothing = 0;
  int64_t reduction = 0;  ///< A `LossReduction`.
  // The gradients that forward makes.
  bool early_x = false;
  bool early_weight = false;
  bool early_bias = false;
  int64_t product_path = 0;  ///< The `Path` that is forced on the products.

  struct Results {
    Tensor out = {};
    // The gradients of the sum of the tokens' losses.
    Tensor unit_x = {};
    Tensor unit_weight = {};
    Tensor unit_bias = {};
  };

  static Signature<HeadLoss> signature() {
    return {.name = "linear_cross_entropy",
            .inputs = {{"x", &HeadLoss::x},
                       {"weight", &HeadLoss::weight},
                       {"bias", &HeadLoss::bias},
                       {"target", &HeadLoss::target}},
            .attributes = {{"ignore_index", &HeadLoss::ignore_index},
                           {"smoothing", &HeadLoss::smoothing},
                           {"reduction", &HeadLoss::reduction},
                           {"early_x", &HeadLoss::early_x},
                           {"early_weight", &HeadLoss::early_weight},
                           {"early_bias", &HeadLoss::early_bias},
                           {"product_path", &HeadLoss::product_path}},
            .results = {{"out", &Results::out},
                        {"unit_x", &Results::unit_x, Gradient::None, Saved::Yes},
                        {"unit_weight", &Results::unit_weight, Gradient::None, Saved::Yes},
                        {"unit_bias", &Results::unit_bias, Gradient::None, Saved::Yes}},
            .composite_backward = &HeadLoss::composite_backward};
  }

  [[nodiscard]] bool reduces_by(LossReduction kind) const {
    return static_cast<LossReduction>(reduction) == kind;
  }

  // In op.cpp.
  void autocast();
  void check() const;
  static std::string obstacle() { return {}; }
  [[nodiscard]] Results composite() const;
  [[nodiscard]] HeadLoss composite_backward(const Results& grad) const;
  [[nodiscard]] TrialCall<HeadLoss> trial() const;
  /// The result, from each token's loss.
  [[nodiscard]] Tensor reduced(const Tensor& losses) const;
  /// The gradient of a token's loss, from that of the result: one value, or one for each token.
  [[nodiscard]] Tensor token_scale(const Tensor& grad_out) const;

  // In launch.cpp.
  /// How many of `tokens` have their logits in memory at once.
  [[nodiscard]] int64_t chunk_rows(int64_t tokens) const;
  /// Throws if a target is out of range. Returns the indices of those that are not ignored, on the
  /// host, or an undefined tensor where the targets cannot be read.
  [[nodiscard]] Tensor checked_tokens() const;
  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const;
  static Families families() { return {Family::cross_entropy}; }
  void forward(const KernelLaunch& launch, const Results& results) const;
  [[nodiscard]] HeadLoss backward(const KernelLaunch& launch,
                                  const Backward<HeadLoss>& given) const;
};

}  // namespace hearth::detail
