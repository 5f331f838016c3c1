// GCN's normalisation. It becomes a scale on each end of the fused sum, so that a graph without
// weights needs no value for each edge.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>
#include <hearth/ops/aggregate.hpp>

#include "ops/graph/access.hpp"
#include "ops/graph/plan.hpp"

namespace hearth {
namespace detail {
namespace {

/// The weights of `graph.with_self_loops()`. As in PyG, only a node's last loop counts.
Tensor with_loop_weights(const Graph& graph, const Tensor& weights, double added) {
  const Tensor& edges = graph.edge_index();
  const int64_t count = graph.num_edges();
  const Tensor loop_ids =
      at::arange(count, edges.options()).masked_fill_(edges[0].ne(edges[1]), -1);
  const Tensor last =
      edges.new_full({graph.num_dst()}, -1).scatter_reduce_(0, edges[1], loop_ids, "amax");
  // Each node has a place of its own in the padding, so no two gradients are added to one value.
  const Tensor places =
      at::where(last.ge(0), last, at::arange(count, count + graph.num_dst(), edges.options()));
  const Tensor padded = at::constant_pad_nd(weights, {0, graph.num_dst()}, added);
  return at::cat({graph.without_loop_rows(weights), padded.index_select(0, places)});
}

/// The factor by which each sampled edge stands for the edges that were left out. An added loop is
/// always there, and stands for itself.
Tensor sampling_weights(const Graph& block, const Tensor& whole_degrees, bool has_loops) {
  const int64_t loops = has_loops ? 1 : 0;
  const Tensor drawn = block.in_degrees().sub(loops).clamp_min(1);
  const Tensor factors = whole_degrees.narrow(0, 0, block.num_dst()).sub(loops).div(drawn);
  const int64_t added = loops * block.num_dst();
  const Tensor targets = block.edge_index()[1].narrow(0, 0, block.num_edges() - added);
  return at::constant_pad_nd(factors.index_select(0, targets), {0, added}, 1);
}

/// `degrees^-1/2`, and zero with a finite gradient where the degree is zero.
Tensor inverse_root(const Tensor& degrees) {
  const Tensor is_zero = degrees.eq(0);
  return degrees.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0);
}

}  // namespace
}  // namespace detail

at::Tensor gcn_aggregate(const at::Tensor& x, const Graph& graph,
                         const GCNAggregateOptions& options) {
  using at::Tensor;
  const detail::ArgumentCheck check("gcn_aggregate", "x", x);
  TORCH_CHECK(
      !graph.is_bipartite(),
      "gcn_aggregate: the graph is bipartite, so its sources have no degrees; if the targets "
      "are its first sources, make it with Graph::block");
  check.placed("the graph", graph.edge_index());
  const at::ScalarType type = detail::accumulator_type(x.scalar_type());
  const bool loops = options.add_self_loops;
  const Graph used = loops ? graph.with_self_loops() : graph;
  Tensor degrees = detail::GraphAccess::whole_degrees(used);
  Tensor weights;
  if (degrees.defined()) {
    TORCH_CHECK(!options.edge_weight.defined(),
                "gcn_aggregate: a sampled block does not know the whole graph's weighted degrees; "
                "normalise edge_weight on the whole graph, and turn the layer's normalize off");
    degrees = degrees.to(type);
    weights = detail::sampling_weights(used, degrees, loops);
  } else {
    double loop_weight = 1;
    if (options.edge_weight.defined()) {
      check.placed("edge_weight", options.edge_weight);
      weights = options.edge_weight.to(type);
      detail::check_weight_shape(check.op(), weights, graph.num_edges());
      weights = weights.flatten();
      loop_weight = options.loop_weight;
      if (loops) weights = detail::with_loop_weights(graph, weights, loop_weight);
      degrees =
          neighbor_aggregate(weights.new_ones({used.num_src(), 1}), used, {.edge_weight = weights})
              .flatten();
    } else {
      degrees = used.in_degrees().to(type);
    }
    // A block's other sources have no incoming edge but the loop that they would get.
    degrees =
        at::constant_pad_nd(degrees, {0, used.num_src() - used.num_dst()}, loops ? loop_weight : 0);
  }
  const Tensor scale = detail::inverse_root(degrees);
  return neighbor_aggregate(x, used,
                            {.edge_weight = weights,
                             .source_scale = scale,
                             .target_scale = scale.narrow(0, 0, used.num_dst())});
}

}  // namespace hearth
