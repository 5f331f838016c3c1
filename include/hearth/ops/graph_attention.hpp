// The aggregations of GATv2 and of the graph transformer, fused: no tensor of edges x heads x
// channels is made, with edge features or without.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <optional>

namespace hearth {

/// The result of either aggregation. Backward reads both tensors, so don't change them in place.
struct GraphAttentionOutput {
  at::Tensor out;  ///< The new features: [Nd, H, C], and zero where a target has no edge.
  /// The attention weights, which are undefined without `with_attention`: [E, H] in the graph's
  /// edge order, differentiable, and float32 unless the features are float64.
  at::Tensor attention;
};

/// The options of `gatv2_aggregate`.
struct GATv2AggregateOptions {
  at::Tensor edge_attr = {};  ///< If defined, the features of the edges: [E, D].
  /// The weight of a linear layer for `edge_attr`: [H * C, D]. Give both or neither.
  at::Tensor edge_projection = {};
  double negative_slope = 0.2;  ///< The leaky ReLU multiplies negative values by this.
  /// The share of the attention weights that is dropped. Pass 0 for evaluation.
  double dropout_p = 0.0;
  bool with_attention = false;  ///< Also returns the weights, after dropout.
};

/// Sums each target's neighbours with the attention weights of GATv2. For each edge e from j to i,
/// and each head, with r = edge_projection edge_attr[e]:
///
///     a      = softmax over i's edges of <att, leaky_relu(x_src[j] + x_dst[i] + r)>
///     out[i] = sum of dropout(a) * x_src[j]
///
/// `x_src` is [Ns, H, C], `x_dst` [Nd, H, C] and `att` [H, C]. `att` and the edges' tensors may be
/// float32 beside half-precision features. No loops are added.
HEARTH_API GraphAttentionOutput gatv2_aggregate(const at::Tensor& x_src, const at::Tensor& x_dst,
                                                const at::Tensor& att, const Graph& graph,
                                                const GATv2AggregateOptions& options = {});

/// The options of `transformer_aggregate`.
struct TransformerAggregateOptions {
  at::Tensor edge_attr = {};  ///< If defined, the features of the edges: [E, D].
  /// The weight of a linear layer for `edge_attr`: [H * C, D]. Give both or neither.
  at::Tensor edge_projection = {};
  std::optional<double> scale = {};  ///< The factor on the scores. By default it is 1 / sqrt(C).
  /// The share of the attention weights that is dropped. Pass 0 for evaluation.
  double dropout_p = 0.0;
  bool with_attention = false;  ///< Also returns the weights, before dropout.
};

/// Applies dot-product attention along the edges of a graph. For each edge e from j to i, and each
/// head, with r = edge_projection edge_attr[e]:
///
///     a      = softmax over i's edges of scale * <query[i], key[j] + r>
///     out[i] = sum of dropout(a) * (value[j] + r)
///
/// `query` is [Nd, H, C], and `key` and `value` are [Ns, H, C]. The edges' tensors may be float32
/// beside half-precision features. No loops are added.
HEARTH_API GraphAttentionOutput
transformer_aggregate(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      const Graph& graph, const TransformerAggregateOptions& options = {});

}  // namespace hearth
