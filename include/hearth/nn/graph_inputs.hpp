// What the graph layers take and give.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/ops/graph.hpp>

#include <cstdint>
#include <utility>
#include <variant>

namespace hearth::nn {

/// How the features of an added self loop follow from those of the node's incoming edges.
enum class LoopFill : std::uint8_t { Mean, Sum, Min, Max, Product };

/// A reduction, a constant, or a tensor that broadcasts to [targets, edge_dim].
using LoopFillValue = std::variant<LoopFill, double, at::Tensor>;

/// One tensor of node features, or for bipartite input a pair: sources, then targets. Each is
/// [nodes, channels], dense or sparse (COO or CSR). Undefined target features count as zeros.
/// With a block, one tensor is enough: its first rows are the targets.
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

/// An attention layer's result, with its weights.
struct GATOutput {
  at::Tensor out;
  at::Tensor edge_index;  ///< [2, E], with any added loops. It is the Graph's: don't write to it.
  at::Tensor attention;   ///< [E, heads], for those edges.
};

}  // namespace hearth::nn
