// Many small graphs as one, and a result for each of them.
#pragma once

#include <hearth/ops/aggregate.hpp>

namespace hearth {

/// One small graph.
struct GraphData {
  at::Tensor x;               ///< [nodes, ...]
  at::Tensor edge_index;      ///< [2, E], with the graph's own nodes numbered from 0.
  at::Tensor edge_attr = {};  ///< [E, ...]
  at::Tensor y = {};  ///< The labels of the graph or of its nodes. A scalar counts as one row.
};

/// Graphs side by side, with no edge between them. Each tensor holds all their rows.
struct HEARTH_API GraphBatch {
  Graph graph;
  Graph membership;  ///< A bipartite graph with an edge from each node to the graph that it is in.
  at::Tensor x;
  at::Tensor edge_attr;
  at::Tensor y;

  [[nodiscard]] int64_t num_graphs() const { return membership.num_dst(); }
  /// The index of each node's graph, which PyG calls `batch`.
  [[nodiscard]] at::Tensor graph_of_node() const { return membership.edge_index()[1].clone(); }
  [[nodiscard]] GraphBatch to(c10::Device device) const;
};

/// An optional tensor is given for all graphs or for none. An error names the graph at fault.
HEARTH_API GraphBatch batch_graphs(c10::ArrayRef<GraphData> graphs);

/// The sum, mean or maximum of `x` [nodes, C] over each graph: [graphs, C]. An empty one gets 0.
HEARTH_API at::Tensor global_pool(const at::Tensor& x, const GraphBatch& batch, Aggregation reduce);

/// The same for any assignment of nodes to graphs, which this plans anew on each call.
HEARTH_API at::Tensor global_pool(const at::Tensor& x, const at::Tensor& graph_of_node,
                                  int64_t num_graphs, Aggregation reduce);

}  // namespace hearth
