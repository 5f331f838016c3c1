// The options and arguments of GATConv.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/ops/graph.hpp>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

namespace hearth::nn {

/// How the features of an added self loop follow from those of the node's incoming edges.
enum class LoopFill : std::uint8_t { Mean, Sum, Min, Max, Product };

/// The names and defaults are those of PyG's GATConv.
struct GATConvOptions {
  /// A reduction, a constant, or a tensor that broadcasts to [nodes, edge_dim].
  using FillValue = std::variant<LoopFill, double, at::Tensor>;

  GATConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// With separate weights for sources and targets, whose widths are given in that order.
  GATConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
      : in_channels_(in_channels.first),
        out_channels_(out_channels),
        in_channels_dst_(in_channels.second) {}

  TORCH_ARG(int64_t, in_channels);
  /// Of each head.
  TORCH_ARG(int64_t, out_channels);
  TORCH_ARG(std::optional<int64_t>, in_channels_dst) = std::nullopt;
  TORCH_ARG(int64_t, heads) = 1;
  /// Whether heads are concatenated, or else averaged.
  TORCH_ARG(bool, concat) = true;
  TORCH_ARG(double, negative_slope) = 0.2;
  /// On the attention weights, in training.
  TORCH_ARG(double, dropout) = 0.0;
  /// Gives each node exactly one loop. Bipartite input never gets any.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of edge features. Without it the layer refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// The edge features of added loops.
  TORCH_ARG(FillValue, fill_value) = LoopFill::Mean;
  TORCH_ARG(bool, bias) = true;
  /// Adds a learned projection of the targets' input.
  TORCH_ARG(bool, residual) = false;
};

/// One tensor of node features, or for bipartite input a pair: sources, then targets. Each is
/// [nodes, channels], dense or sparse (COO or CSR). Undefined target features count as zeros.
struct NodeFeatures {
  // NOLINTBEGIN(google-explicit-constructor)
  NodeFeatures(at::Tensor x) : src(std::move(x)) {}
  NodeFeatures(std::pair<at::Tensor, at::Tensor> x)
      : src(std::move(x.first)), dst(std::move(x.second)), bipartite(true) {}
  // NOLINTEND(google-explicit-constructor)

  at::Tensor src;
  at::Tensor dst;
  bool bipartite = false;
};

/// A `Graph`, or a plain `edge_index`. A layer plans the latter and keeps the plan while the values
/// stay the same; comparing them waits for the device, which a `Graph` avoids.
using Edges = std::variant<Graph, at::Tensor>;

struct GATOutput {
  at::Tensor out;
  at::Tensor edge_index;  ///< [2, E], with the loops that the layer added.
  at::Tensor attention;   ///< [E, heads], for those edges, after dropout.
};

}  // namespace hearth::nn
