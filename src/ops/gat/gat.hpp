// The parts of the GAT op, shared between its files.
#pragma once

#include <tuple>

#include "ops/gat/plan.hpp"

namespace hearth::detail {

/// One call's arguments. Edge tensors and the seed are undefined when absent.
struct GatArguments {
  Tensor x;
  Tensor score_src;
  Tensor score_dst;
  at::TensorList plan;
  Tensor edge_score;
  Tensor edge_weight;
  double negative_slope = 0;
  double dropout_p = 0;
  Tensor seed = {};

  /// Throws unless the arguments fit each other.
  [[nodiscard]] GraphPlan checked_plan() const;
};

/// The output and, if asked for, the attention weights, through differentiable ATen calls.
std::tuple<Tensor, Tensor> gat_composite(const GatArguments& arguments, bool with_attention);

/// For `x` [N, H, C] on a GPU and vectors [1, H, C]: each head's dot product with its vector, as
/// [N, H] in the accumulator type. Where `att_dst` is undefined, so is the second result.
std::tuple<Tensor, Tensor> head_scores(const Tensor& x, const Tensor& att_src,
                                       const Tensor& att_dst);

/// `hearth::_gat_forward`: the output, the attention weights (empty unless asked for) and the
/// softmax's statistics.
using GatForward = std::tuple<Tensor, Tensor, Tensor>(
    const Tensor& x, const Tensor& score_src, const Tensor& score_dst, at::TensorList plan,
    const OptionalTensor& edge_score, const OptionalTensor& edge_weight, double negative_slope,
    double dropout_p, const OptionalTensor& seed, bool with_attention, int64_t path);

/// `hearth::_gat_backward`: the gradients of x, both scores, edge_score and edge_weight. The last
/// two are empty unless `edge_grads` asks for them.
using GatBackward = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>(
    const Tensor& grad_out, const OptionalTensor& grad_attention, const Tensor& out,
    const Tensor& attention, const Tensor& stats, const Tensor& x, const Tensor& score_src,
    const Tensor& score_dst, at::TensorList plan, const OptionalTensor& edge_score,
    const OptionalTensor& edge_weight, double negative_slope, double dropout_p,
    const OptionalTensor& seed, std::array<bool, 2> edge_grads, int64_t path);

}  // namespace hearth::detail
