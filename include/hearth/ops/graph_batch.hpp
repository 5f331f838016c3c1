// Many small graphs as one, and a result for each of them.
#pragma once

#include <hearth/ops/aggregate.hpp>

namespace hearth {

/// One small graph, as `batch_graphs` takes it.
struct GraphData {
  at::Tensor x;               ///< The features of the nodes: [nodes, ...].
  at::Tensor edge_index;      ///< The edges: [2, E], with the graph's own nodes numbered from 0.
  at::Tensor edge_attr = {};  ///< If defined, the features of the edges: [E, ...].
  at::Tensor y = {};  ///< The labels of the graph or of its nodes. A scalar counts as one row.
};

/// Graphs side by side, with no edge between them. Each tensor holds all their rows.
struct HEARTH_API GraphBatch {
  Graph graph;  ///< The edges of all graphs. Each graph's nodes are numbered after the last one's.
  Graph membership;  ///< A bipartite graph with an edge from each node to the graph that it is in.
  at::Tensor x;      ///< The features of all nodes, in the order of the graphs.
  at::Tensor edge_attr;  ///< The features of all edges. It is undefined if the graphs have none.
  at::Tensor y;          ///< The labels of all graphs. It is undefined if they have none.

  /// Returns how many graphs were joined, empty ones included.
  [[nodiscard]] int64_t num_graphs() const { return membership.num_dst(); }
  /// Returns the index of each node's graph, which PyG calls `batch`.
  [[nodiscard]] at::Tensor graph_of_node() const { return membership.edge_index()[1].clone(); }
  /// Returns the batch with its graphs and tensors on `device`.
  [[nodiscard]] GraphBatch to(c10::Device device) const;
};

/// Joins the graphs in their order. An optional tensor is given for all graphs or for none. An
/// error names the graph at fault.
HEARTH_API GraphBatch batch_graphs(c10::ArrayRef<GraphData> graphs);

/// Returns the sum, mean or maximum of `x` [nodes, C] over each graph: [graphs, C]. An empty one
/// gets 0.
HEARTH_API at::Tensor global_pool(const at::Tensor& x, const GraphBatch& batch, Aggregation reduce);

/// Does the same for any assignment of nodes to graphs, which this plans anew on each call.
HEARTH_API at::Tensor global_pool(const at::Tensor& x, const at::Tensor& graph_of_node,
                                  int64_t num_graphs, Aggregation reduce);

}  // namespace hearth
