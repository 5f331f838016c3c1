// Draws the neighbourhoods of a few nodes from a large graph, as `NeighborSampler` does.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <vector>

namespace hearth {

/// As an entry of `SampleNeighborsOptions::fanout`, it takes every incoming edge of a node.
inline constexpr int64_t kAllNeighbors = -1;

/// Says how much of a neighbourhood `sample_neighbors` and `NeighborSampler` draw.
struct SampleNeighborsOptions {
  /// The most incoming edges of a node in each hop, from the seed nodes outwards. Its length is the
  /// number of layers.
  std::vector<int64_t> fanout = {};
  bool with_edge_ids = false;  ///< Fills in `SampledBatch::edge_ids`.
  /// Plans each block's `with_self_loops()` in its place, for layers that add loops.
  bool plan_self_loops = false;
};

/// The sampled neighbourhood of some seed nodes, as one graph for each layer. The nodes of a batch
/// are numbered in the order in which they were found, so the seed nodes come first. Each block's
/// nodes and edges are the first ones of the block before it.
struct HEARTH_API SampledBatch {
  /// A planned block for each layer, the first layer's first. It holds only what later layers need.
  std::vector<Graph> blocks;
  at::Tensor nodes;  ///< The whole graph's id of each source of the first block.
  /// With `with_edge_ids`, the whole graph's position of each edge of the first block.
  at::Tensor edge_ids;

  /// Returns the ids of the nodes that the last layer gives results for.
  [[nodiscard]] at::Tensor seed_nodes() const {
    return nodes.narrow(0, 0, blocks.back().num_dst());
  }
  /// Returns the batch on `device`. The blocks take their plans along.
  [[nodiscard]] SampledBatch to(c10::Device device) const;
};

/// Draws each node's incoming edges once, uniformly and without replacement, in the hop that
/// follows the one that found it. The result depends on the arguments alone, whatever the number of
/// threads. `graph` is on the CPU, and `seed_nodes` is a vector of distinct ids.
HEARTH_API SampledBatch sample_neighbors(const Graph& graph, const at::Tensor& seed_nodes,
                                         const SampleNeighborsOptions& options, uint64_t seed);

namespace detail {

/// Throws unless `sample_neighbors` takes these arguments. Returns an int64 copy of the ids.
HEARTH_API at::Tensor checked_seed_nodes(const char* who, const Graph& graph,
                                         const at::Tensor& seed_nodes,
                                         const std::vector<int64_t>& fanout);

/// A seed of its own for each `index`.
HEARTH_API uint64_t derived_seed(uint64_t seed, uint64_t index);

}  // namespace detail
}  // namespace hearth
