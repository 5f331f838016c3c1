// What the sampler and the registered ops need of a Graph beyond its public members.
#pragma once

#include <hearth/ops/graph.hpp>

namespace hearth::detail {

struct GraphAccess {
  /// Like a block, but either side may be the larger. The nodes that are on both get self loops.
  static Graph overlapping(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst);

  static Graph with_edges(const Graph& graph, const at::Tensor& edge_index) {
    return graph.with_edges(edge_index);
  }

  /// The positions of the edges that are not loops. Undefined where that is all of them.
  static at::Tensor non_loops(const Graph& graph);

  /// A block of `whole` whose sources have the ids `nodes` there. It takes `edges` unchecked.
  static Graph sampled_block(const Graph& whole, const at::Tensor& nodes, at::Tensor edges,
                             int64_t num_dst);

  /// Each source's in-degree in the whole graph, which counts one loop if the block has been given
  /// loops. Undefined unless the block was sampled.
  static at::Tensor whole_degrees(const Graph& block);
};

}  // namespace hearth::detail
