// The options of GATConv and GATv2Conv.
#pragma once

#include <hearth/nn/graph_inputs.hpp>
#include <torch/arg.h>

#include <optional>

namespace hearth::nn {

/// The options of `GATConv`. The names and defaults are those of PyG's GATConv.
struct GATConvOptions {
  /// Another name for `LoopFillValue`, the type of `fill_value`.
  using FillValue = LoopFillValue;

  /// Takes the two widths that have no default.
  GATConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// Takes the widths of the sources and of the targets, in that order. The two sides then get
  /// separate weights.
  GATConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
      : in_channels_(in_channels.first),
        out_channels_(out_channels),
        in_channels_dst_(in_channels.second) {}

  /// The width of each source's features, and by default of each target's.
  TORCH_ARG(int64_t, in_channels);
  /// The width of each head's result.
  TORCH_ARG(int64_t, out_channels);
  /// The width of each target's features. By default it is `in_channels`.
  TORCH_ARG(std::optional<int64_t>, in_channels_dst) = std::nullopt;
  /// The number of attention heads, each of which weighs the edges in its own way.
  TORCH_ARG(int64_t, heads) = 1;
  /// Whether heads are concatenated, or else averaged.
  TORCH_ARG(bool, concat) = true;
  /// The leaky ReLU in the scores multiplies negative values by this.
  TORCH_ARG(double, negative_slope) = 0.2;
  /// The share of the attention weights that is dropped in training, from 0 to 1.
  TORCH_ARG(double, dropout) = 0.0;
  /// Gives each target exactly one loop. Bipartite input gets none, unless its graph is a block.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of edge features. Without it the layer refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// The edge features of added loops.
  TORCH_ARG(FillValue, fill_value) = LoopFill::Mean;
  /// Whether a learned bias is added to the result.
  TORCH_ARG(bool, bias) = true;
  /// Adds a learned projection of the targets' input.
  TORCH_ARG(bool, residual) = false;
};

/// The options of `GATv2Conv`. The names and defaults are those of PyG's GATv2Conv.
struct GATv2ConvOptions {
  /// Takes the two widths that have no default.
  GATv2ConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// Takes the widths of the sources and of the targets, in that order, for bipartite input.
  GATv2ConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
      : in_channels_(in_channels.first),
        out_channels_(out_channels),
        in_channels_dst_(in_channels.second) {}

  /// The width of each source's features, and by default of each target's.
  TORCH_ARG(int64_t, in_channels);
  /// The width of each head's result.
  TORCH_ARG(int64_t, out_channels);
  /// The width of each target's features. By default it is `in_channels`.
  TORCH_ARG(std::optional<int64_t>, in_channels_dst) = std::nullopt;
  /// The number of attention heads, each of which weighs the edges in its own way.
  TORCH_ARG(int64_t, heads) = 1;
  /// Whether heads are concatenated, or else averaged.
  TORCH_ARG(bool, concat) = true;
  /// The leaky ReLU in the scores multiplies negative values by this.
  TORCH_ARG(double, negative_slope) = 0.2;
  /// The share of the attention weights that is dropped in training, from 0 to 1.
  TORCH_ARG(double, dropout) = 0.0;
  /// Gives each target exactly one loop. Bipartite input gets none, unless its graph is a block.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of edge features. Without it the layer refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// The edge features of added loops.
  TORCH_ARG(LoopFillValue, fill_value) = LoopFill::Mean;
  /// Whether the result, `lin_l` and `lin_r` each have a learned bias.
  TORCH_ARG(bool, bias) = true;
  /// Projects sources and targets with one weight, which is registered as `lin_l` alone.
  TORCH_ARG(bool, share_weights) = false;
  /// Adds a learned projection of the targets' input.
  TORCH_ARG(bool, residual) = false;
};

}  // namespace hearth::nn
