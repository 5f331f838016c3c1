// What the graph layers take and give.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/ops/graph.hpp>

#include <cstdint>
#include <utility>
#include <variant>

namespace hearth::nn {

/// How the features of an added self loop follow from those of the node's incoming edges.
enum class LoopFill : std::uint8_t {
  Mean,    ///< The loop gets their mean, or 0 if the node has no other edge.
  Sum,     ///< It gets their sum.
  Min,     ///< It gets each channel's least value, or 0 if there is none.
  Max,     ///< It gets each channel's greatest value, or 0 if there is none.
  Product  ///< It gets their product, or 1 if there is none.
};

/// The features of an added self loop: a reduction, a constant, or a tensor that broadcasts to
/// [targets, edge_dim].
using LoopFillValue = std::variant<LoopFill, double, at::Tensor>;

/// One tensor of node features, or for bipartite input a pair: sources, then targets. Each is
/// [nodes, channels], dense or sparse (COO or CSR). Undefined target features count as zeros.
/// With a block, one tensor is enough: its first rows are the targets.
struct NodeFeatures {
  // NOLINTBEGIN(google-explicit-constructor)
  /// Takes the features of a graph whose targets are among its sources.
  NodeFeatures(at::Tensor x) : src(std::move(x)) {}
  /// Takes the features of a bipartite graph's sources, and then those of its targets.
  NodeFeatures(std::pair<at::Tensor, at::Tensor> x)
      : src(std::move(x.first)), dst(std::move(x.second)), bipartite(true) {}
  // NOLINTEND(google-explicit-constructor)

  at::Tensor src;  ///< The features of the sources: [sources, channels].
  at::Tensor dst;  ///< The features of the targets. It is undefined unless a pair gave them.
  bool bipartite = false;  ///< Whether a pair was given.
};

/// A `Graph`, or a plain `edge_index`. A layer plans the latter and keeps the plan while the values
/// stay the same; comparing them waits for the device, which a `Graph` avoids.
using Edges = std::variant<Graph, at::Tensor>;

/// An attention layer's result, with its weights.
struct GATOutput {
  at::Tensor out;  ///< What the layer's `forward` returns.
  /// The edges with any added loops: [2, E]. It is the Graph's, so don't write to it.
  at::Tensor edge_index;
  at::Tensor attention;  ///< The weight of each of those edges: [E, heads].
};

}  // namespace hearth::nn
