// GCN's normalisation. It becomes a scale on each end of the fused sum, so that a graph without
// weights needs no value for each edge.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include "ops/graph/access.hpp"
#include "ops/graph/aggregate.hpp"
#include "ops/graph/plan.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth {
namespace detail {
namespace {

/// The weights of the graph with self loops, which keeps the edges at `kept`, or all if that is
/// undefined. As in PyG, only a node's last loop counts.
Tensor with_loop_weights(const Tensor& edges, const c10::SymInt& nodes, const Tensor& kept,
                         const Tensor& weights, double added) {
  const c10::SymInt count = edges.sym_size(1);
  const Tensor loop_ids =
      at::arange(count, edges.options()).masked_fill_(edges[0].ne(edges[1]), -1);
  const Tensor last =
      edges.new_full_symint({nodes}, -1).scatter_reduce_(0, edges[1], loop_ids, "amax");
  // Each node has a place of its own in the padding, so no two gradients are added to one value.
  const Tensor places =
      at::where(last.ge(0), last, at::arange(count, count + nodes, edges.options()));
  const Tensor padded = at::constant_pad_nd_symint(weights, {0, nodes}, added);
  return at::cat(
      {kept.defined() ? weights.index_select(0, kept) : weights, padded.index_select(0, places)});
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

Tensor normalized_sum(const Tensor& x, const GraphPlan& plan, const Tensor& source_degrees,
                      const Tensor& weights) {
  const Tensor scale = inverse_root(source_degrees);
  return aggregate_planned(
      x, plan.tensors(),
      {.edge_weight = weights,
       .source_scale = scale,
       .target_scale = scale.narrow_symint(0, 0, plan.rows(GraphPlan::ByTarget))});
}

/// `plan` has the loops if `loops` is set, and `kept` is as in `with_loop_weights`.
Tensor gcn_on_all_edges(const Tensor& x, const Tensor& edge_index, at::TensorList plan_tensors,
                        const OptionalTensor& kept, const OptionalTensor& edge_weight, bool loops,
                        double loop_weight) {
  const ArgumentCheck check("gcn_aggregate", "x", x);
  const GraphPlan plan(check, plan_tensors);
  const c10::SymInt sources = plan.rows(GraphPlan::BySource);
  const c10::SymInt targets = plan.rows(GraphPlan::ByTarget);
  const at::ScalarType type = accumulator_type(x.scalar_type());
  Tensor weights;
  Tensor degrees;
  if (given(edge_weight)) {
    weights = or_undefined(edge_weight);
    check.placed("edge_weight", weights);
    check_weight_shape(check.op(), weights, edge_index.sym_size(1));
    weights = weights.to(type).flatten();
    if (loops)
      weights = with_loop_weights(edge_index.to(at::kLong), targets, or_undefined(kept), weights,
                                  loop_weight);
    degrees = aggregate_planned(weights.new_ones_symint({sources, 1}), plan_tensors,
                                {.edge_weight = weights})
                  .flatten();
  } else {
    loop_weight = 1;
    degrees = plan.in_degrees().to(type);
  }
  // A block's other sources have no incoming edge but the loop that they would get.
  degrees = at::constant_pad_nd_symint(degrees, {0, sources - targets}, loops ? loop_weight : 0);
  return normalized_sum(x, plan, degrees, weights);
}

const PublicOp kGcnOp(
    "_gcn_aggregate(Tensor x, Tensor edge_index, Tensor[] plan, Tensor? kept, Tensor? edge_weight, "
    "bool add_self_loops, float loop_weight) -> Tensor",
    gcn_on_all_edges);

}  // namespace
}  // namespace detail

at::Tensor gcn_aggregate(const at::Tensor& x, const Graph& graph,
                         const GCNAggregateOptions& options) {
  using detail::GraphAccess;
  const detail::ArgumentCheck check("gcn_aggregate", "x", x);
  TORCH_CHECK(
      !graph.is_bipartite(),
      "gcn_aggregate: the graph is bipartite, so its sources have no degrees; if the targets "
      "are its first sources, make it with Graph::block");
  check.placed("the graph", graph.edge_index());
  const bool loops = options.add_self_loops;
  const Graph used = loops ? graph.with_self_loops() : graph;
  const at::Tensor whole_degrees = GraphAccess::whole_degrees(used);
  if (!whole_degrees.defined()) {
    const at::Tensor kept = loops ? GraphAccess::non_loops(graph) : at::Tensor();
    return detail::gcn_on_all_edges(x, graph.edge_index(), used.plan(), kept, options.edge_weight,
                                    loops, options.loop_weight);
  }
  TORCH_CHECK(!options.edge_weight.defined(),
              "gcn_aggregate: a sampled block does not know the whole graph's weighted degrees; "
              "normalise edge_weight on the whole graph, scale it up for the edges that were not "
              "drawn, and turn the layer's normalize off, as docs/mini-batches.md shows");
  const at::Tensor degrees = whole_degrees.to(detail::accumulator_type(x.scalar_type()));
  return detail::normalized_sum(x, detail::GraphPlan(used), degrees,
                                detail::sampling_weights(used, degrees, loops));
}

}  // namespace hearth
