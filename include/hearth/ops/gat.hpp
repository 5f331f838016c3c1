// Graph attention's aggregation, fused: no tensor of edges x heads x channels is ever made.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <tuple>

namespace hearth {

/// The options of `gat_aggregate` and `gat_aggregate_with_attention`.
struct GATAggregateOptions {
  at::Tensor edge_score = {};  ///< If defined, it is added to each edge's score: [E, H].
  /// If defined, it scales each message after the softmax: [E] or [E, 1].
  at::Tensor edge_weight = {};
  double negative_slope = 0.2;  ///< The leaky ReLU multiplies negative values by this.
  /// The share of the attention weights that is dropped. Pass 0 for evaluation.
  double dropout_p = 0.0;
};

/// Sums each target's neighbours with the attention weights of a GAT. For each edge e from j to i,
/// and each head:
///
///     a      = softmax over i's edges of leaky_relu(score_src[j] + score_dst[i] + edge_score[e])
///     out[i] = sum of dropout(a) * edge_weight[e] * x[j], or zero where i has no edge
///
/// `x` is [Ns, H, C], `score_src` [Ns, H], `score_dst` [Nd, H], and the result [Nd, H, C]. Scores
/// and weights may be float32 beside a half-precision `x`. No loops are added. Backward reads the
/// result, so don't change it in place.
HEARTH_API at::Tensor gat_aggregate(const at::Tensor& x, const at::Tensor& score_src,
                                    const at::Tensor& score_dst, const Graph& graph,
                                    const GATAggregateOptions& options = {});

/// Returns the result of `gat_aggregate`, and also dropout(a): [E, H] in the graph's edge order,
/// differentiable, and float32 unless `x` is float64.
HEARTH_API std::tuple<at::Tensor, at::Tensor> gat_aggregate_with_attention(
    const at::Tensor& x, const at::Tensor& score_src, const at::Tensor& score_dst,
    const Graph& graph, const GATAggregateOptions& options = {});

}  // namespace hearth
