// The sum, mean or maximum over each node's neighbours, with no tensor of edges x channels.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/graph.hpp>

#include <cstdint>

namespace hearth {

/// How the rows of a node's neighbours, or of a graph's nodes, become one row.
enum class Aggregation : std::uint8_t {
  Sum,   ///< The rows are added up.
  Mean,  ///< Their sum is divided by their number.
  Max    ///< Each channel takes its largest value.
};

/// The options of `neighbor_aggregate`. The three factors are for sums and means, and an undefined
/// one counts as 1. Each may be float32 beside a half-precision `x`.
struct NeighborAggregateOptions {
  Aggregation reduce = Aggregation::Sum;  ///< It combines the messages that reach a target.
  at::Tensor edge_weight = {};            ///< A factor for each edge: [E] or [E, 1].
  at::Tensor source_scale = {};           ///< A factor for each source: [Ns].
  at::Tensor target_scale = {};           ///< A factor for each target: [Nd].
};

/// Combines the features of each target's neighbours. Over the edges e from j to i:
///
///     out[i] = target_scale[i] * reduce(edge_weight[e] * source_scale[j] * x[j])
///
/// `x` is [Ns, C], and the result [Nd, C] in the same type. A target without edges gets zeros, and
/// no loops are added. Edges that tie for a maximum share its gradient evenly. The maximum's
/// backward reads the result, so don't change that one in place.
HEARTH_API at::Tensor neighbor_aggregate(const at::Tensor& x, const Graph& graph,
                                         const NeighborAggregateOptions& options = {});

/// The options of `gcn_aggregate`, which say what its adjacency matrix A holds.
struct GCNAggregateOptions {
  at::Tensor edge_weight = {};  ///< The entry of each edge: [E] or [E, 1]. By default it is 1.
  /// Gives each node exactly one loop. A loop that is already there keeps its weight.
  bool add_self_loops = true;
  double loop_weight = 1;  ///< The weight of an added loop. It has no effect without `edge_weight`.
};

/// Returns `D^-1/2 A D^-1/2 x` (Kipf and Welling, 2017), where D holds the weighted in-degrees of
/// A.
///
/// On a block from the sampler, D is the whole graph's, and each target's sampled edges are scaled
/// up to stand for all of its edges. The result is then an unbiased estimate of the whole graph's,
/// unless all of a target's draws can be its own loops.
HEARTH_API at::Tensor gcn_aggregate(const at::Tensor& x, const Graph& graph,
                                    const GCNAggregateOptions& options = {});

}  // namespace hearth
