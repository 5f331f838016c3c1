// The options of GATConv and GATv2Conv.
#pragma once

#include <hearth/nn/graph_inputs.hpp>
#include <torch/arg.h>

#include <optional>

namespace hearth::nn {

/// The names and defaults are those of PyG's GATConv.
struct GATConvOptions {
  using FillValue = LoopFillValue;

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
  /// Gives each target exactly one loop. Bipartite input gets none, unless its graph is a block.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of edge features. Without it the layer refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// The edge features of added loops.
  TORCH_ARG(FillValue, fill_value) = LoopFill::Mean;
  TORCH_ARG(bool, bias) = true;
  /// Adds a learned projection of the targets' input.
  TORCH_ARG(bool, residual) = false;
};

/// The names and defaults are those of PyG's GATv2Conv.
struct GATv2ConvOptions {
  GATv2ConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// The widths of the sources and of the targets.
  GATv2ConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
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
  /// Gives each target exactly one loop. Bipartite input gets none, unless its graph is a block.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of edge features. Without it the layer refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// The edge features of added loops.
  TORCH_ARG(LoopFillValue, fill_value) = LoopFill::Mean;
  TORCH_ARG(bool, bias) = true;
  /// Projects sources and targets with one weight, which is registered as `lin_l` alone.
  TORCH_ARG(bool, share_weights) = false;
  /// Adds a learned projection of the targets' input.
  TORCH_ARG(bool, residual) = false;
};

}  // namespace hearth::nn
