#include "ops/graph/composite.hpp"

#include <ATen/ops/arange.h>

namespace hearth::detail {

EdgeList::EdgeList(const GraphPlan& plan, at::ScalarType type)
    : sources(plan.get(GraphPlan::ByTarget, GraphPlan::Neighbors).to(at::kLong)),
      targets(plan.get(GraphPlan::BySource, GraphPlan::Neighbors)
                  .index_select(0, plan.source_positions())
                  .to(at::kLong)),
      ids(plan.get(GraphPlan::ByTarget, GraphPlan::EdgeIds)),
      target_count(plan.rows(GraphPlan::ByTarget)),
      type(type) {
  record_stream(plan.tensors());
}

Tensor EdgeList::zeros_by_target(const Tensor& per_edge) const {
  std::vector<c10::SymInt> shape = per_edge.sym_sizes().vec();
  shape.front() = target_count;
  return per_edge.new_zeros_symint(shape);
}

Tensor EdgeList::sum_by_target(const Tensor& per_edge) const {
  return zeros_by_target(per_edge).index_add(0, targets, per_edge);
}

Tensor EdgeList::max_by_target(const Tensor& per_edge, double otherwise) const {
  return per_edge.new_full_symint({target_count, per_edge.sym_size(1)}, otherwise)
      .scatter_reduce(0, targets.unsqueeze(1).expand_as(per_edge), per_edge, "amax");
}

EdgeSoftmax::EdgeSoftmax(const EdgeList& edges, const Tensor& scores, const Tensor& seed,
                         double dropout_p)
    : edges_(edges) {
  const Tensor row_maxima = edges.max_by_target(scores.detach(), lowest_score(edges.type));
  kept = exponentials = scores.sub(edges.of_targets(row_maxima)).exp();
  const Tensor sums = edges.sum_by_target(exponentials);
  divisors_ = sums.masked_fill(sums.eq(0), 1);
  if (dropout_p > 0) {
    const Tensor heads = at::arange(scores.sym_size(1), edges.ids.options());
    kept = kept.mul(dropout_factors(edges.ids.unsqueeze(1), heads, seed, dropout_p, edges.type));
  }
}

Tensor EdgeSoftmax::average(const Tensor& weights, const Tensor& messages) const {
  // Dividing last spares a hub's long sum the rounding of its tiny weights.
  return edges_.sum_by_target(messages.mul(weights.unsqueeze(2))).div(divisors_.unsqueeze(2));
}

Tensor EdgeSoftmax::attention(const Tensor& weights) const {
  return weights.new_zeros_symint(weights.sym_sizes())
      .index_copy(0, edges_.ids, weights.div(edges_.of_targets(divisors_)));
}

}  // namespace hearth::detail
