// What a block from the sampler knows of the graph that it was drawn from.
#pragma once

#include <hearth/ops/graph.hpp>

namespace hearth::detail {

struct GraphAccess {
  /// A block of `whole` whose sources have the ids `nodes` there. It takes `edges` unchecked.
  static Graph sampled_block(const Graph& whole, const at::Tensor& nodes, at::Tensor edges,
                             int64_t num_dst);

  /// Each source's in-degree in the whole graph, which counts one loop if the block has been given
  /// loops. Undefined unless the block was sampled.
  static at::Tensor whole_degrees(const Graph& block);
};

}  // namespace hearth::detail
