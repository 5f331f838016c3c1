// Graph attention's aggregation, fused: no tensor of edges x heads x channels is ever made.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <tuple>

namespace hearth {

struct GATAggregateOptions {
  at::Tensor edge_score = {};   ///< [E, H], added to each edge's score.
  at::Tensor edge_weight = {};  ///< [E] or [E, 1], scales each message after the softmax.
  double negative_slope = 0.2;
  double dropout_p = 0.0;  ///< On the attention weights. Pass 0 for evaluation.
};

/// For each edge e from j to i, and each head:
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

/// As `gat_aggregate`, and also dropout(a): [E, H] in the graph's edge order, differentiable, and
/// float32 unless `x` is float64.
HEARTH_API std::tuple<at::Tensor, at::Tensor> gat_aggregate_with_attention(
    const at::Tensor& x, const at::Tensor& score_src, const at::Tensor& score_dst,
    const Graph& graph, const GATAggregateOptions& options = {});

}  // namespace hearth
