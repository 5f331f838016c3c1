// The aggregations of GATv2 and of the graph transformer, fused: no tensor of edges x heads x
// channels is made, with edge features or without.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <optional>

namespace hearth {

/// The result of either aggregation. Backward reads both tensors, so don't change them in place.
struct GraphAttention {
  at::Tensor out;  ///< [Nd, H, C], and zero where a target has no edge.
  /// If asked for: [E, H] in the graph's edge order, differentiable, and float32 unless the
  /// features are float64.
  at::Tensor attention;
};

struct GATv2AggregateOptions {
  at::Tensor edge_attr = {};  ///< [E, D]
  at::Tensor edge_projection =
      {};  ///< [H * C, D], a linear layer's weight, given with `edge_attr`.
  double negative_slope = 0.2;
  double dropout_p = 0.0;       ///< On the attention weights. Pass 0 for evaluation.
  bool with_attention = false;  ///< Also returns the weights, after dropout.
};

/// For each edge e from j to i, and each head, with r = edge_projection edge_attr[e]:
///
///     a      = softmax over i's edges of <att, leaky_relu(x_src[j] + x_dst[i] + r)>
///     out[i] = sum of dropout(a) * x_src[j]
///
/// `x_src` is [Ns, H, C], `x_dst` [Nd, H, C] and `att` [H, C]. `att` and the edges' tensors may be
/// float32 beside half-precision features. No loops are added.
HEARTH_API GraphAttention gatv2_aggregate(const at::Tensor& x_src, const at::Tensor& x_dst,
                                          const at::Tensor& att, const Graph& graph,
                                          const GATv2AggregateOptions& options = {});

struct TransformerAggregateOptions {
  at::Tensor edge_attr = {};  ///< [E, D]
  at::Tensor edge_projection =
      {};  ///< [H * C, D], a linear layer's weight, given with `edge_attr`.
  std::optional<double> scale = {};  ///< By default 1 / sqrt(C).
  double dropout_p = 0.0;            ///< On the attention weights. Pass 0 for evaluation.
  bool with_attention = false;       ///< Also returns the weights, before dropout.
};

/// For each edge e from j to i, and each head, with r = edge_projection edge_attr[e]:
///
///     a      = softmax over i's edges of scale * <query[i], key[j] + r>
///     out[i] = sum of dropout(a) * (value[j] + r)
///
/// `query` is [Nd, H, C], and `key` and `value` are [Ns, H, C]. The edges' tensors may be float32
/// beside half-precision features. No loops are added.
HEARTH_API GraphAttention transformer_aggregate(const at::Tensor& query, const at::Tensor& key,
                                                const at::Tensor& value, const Graph& graph,
                                                const TransformerAggregateOptions& options = {});

}  // namespace hearth
