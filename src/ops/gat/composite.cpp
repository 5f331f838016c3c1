// GAT aggregation in plain ATen calls. It holds one message per edge, head and channel.
#include <ATen/ops/arange.h>
#include <ATen/ops/leaky_relu.h>

#include "ops/gat/gat.hpp"

namespace hearth::detail {

Gat::Results Gat::composite() const {
  const GraphPlan graph = this->graph();
  record_stream(plan);
  const at::ScalarType type = accumulator_type(x.scalar_type());
  const Tensor& edge_ids = graph.get(GraphPlan::ByTarget, GraphPlan::EdgeIds);
  const Tensor sources = graph.get(GraphPlan::ByTarget, GraphPlan::Neighbors).to(at::kLong);
  const Tensor targets = graph.get(GraphPlan::BySource, GraphPlan::Neighbors)
                             .index_select(0, graph.source_positions())
                             .to(at::kLong);
  const auto rows = [&](const Tensor& values, const Tensor& index) {
    return values.to(type).index_select(0, index);
  };

  Tensor scores = rows(score_src, sources).add(rows(score_dst, targets));
  if (edge_score.defined()) scores = scores.add(rows(edge_score, edge_ids));
  scores = at::leaky_relu(scores, negative_slope);

  const c10::SymIntArrayRef per_target = score_dst.sym_sizes();  // [targets, heads]
  const Tensor row_maxima =
      scores.new_full_symint(per_target, lowest_score(type))
          .scatter_reduce(0, targets.unsqueeze(1).expand_as(scores), scores.detach(), "amax");
  const Tensor exponentials = scores.sub(rows(row_maxima, targets)).exp();
  const Tensor sums = scores.new_zeros_symint(per_target).index_add(0, targets, exponentials);
  const Tensor divisors = sums.masked_fill(sums.eq(0), 1);
  Tensor kept = exponentials;
  if (dropout_p > 0) {
    const Tensor heads = at::arange(x.sym_size(1), edge_ids.options());
    kept = kept.mul(dropout_factors(edge_ids.unsqueeze(1), heads, seed, dropout_p, type));
  }

  Tensor weights = kept;
  if (edge_weight.defined()) {
    weights = weights.mul(rows(edge_weight.flatten(), edge_ids).unsqueeze(1));
  }
  // Dividing last spares a hub's long sum the rounding of its tiny weights.
  const Tensor out = scores.new_zeros_symint({per_target[0], x.sym_size(1), x.sym_size(2)})
                         .index_add(0, targets, rows(x, sources).mul(weights.unsqueeze(2)))
                         .div(divisors.unsqueeze(2))
                         .to(x.scalar_type());
  if (!with_attention) return {.out = out};
  const Tensor attention = kept.div(rows(divisors, targets));
  return {
      .out = out,
      .attention = scores.new_zeros_symint(scores.sym_sizes()).index_copy(0, edge_ids, attention)};
}

}  // namespace hearth::detail
