// GAT aggregation in plain ATen calls. It holds one message per edge, head and channel.
#include <ATen/ops/arange.h>
#include <ATen/ops/leaky_relu.h>

#include "ops/gat/gat.hpp"

namespace hearth::detail {

std::tuple<Tensor, Tensor> gat_composite(const GatArguments& arguments, bool with_attention) {
  const NoAutocast no_autocast;
  const GraphPlan plan = arguments.checked_plan();
  record_stream(arguments.plan);
  const Tensor& x = arguments.x;
  const at::ScalarType type = accumulator_type(x.scalar_type());
  const Tensor& edge_ids = plan.get(GraphPlan::ByTarget, GraphPlan::EdgeIds);
  const Tensor sources = plan.get(GraphPlan::ByTarget, GraphPlan::Neighbors).to(at::kLong);
  const Tensor targets = plan.get(GraphPlan::BySource, GraphPlan::Neighbors)
                             .index_select(0, plan.source_positions())
                             .to(at::kLong);
  const auto rows = [&](const Tensor& values, const Tensor& index) {
    return values.to(type).index_select(0, index);
  };

  Tensor z = rows(arguments.score_src, sources).add(rows(arguments.score_dst, targets));
  if (arguments.edge_score.defined()) z = z.add(rows(arguments.edge_score, edge_ids));
  z = at::leaky_relu(z, arguments.negative_slope);

  const c10::SymIntArrayRef per_target = arguments.score_dst.sym_sizes();
  const Tensor top = z.new_full_symint(per_target, lowest_score(type))
                         .scatter_reduce(0, targets.unsqueeze(1).expand_as(z), z.detach(), "amax");
  const Tensor exponentials = z.sub(rows(top, targets)).exp();
  const Tensor sums = z.new_zeros_symint(per_target).index_add(0, targets, exponentials);
  const Tensor divisors = sums.masked_fill(sums.eq(0), 1);
  Tensor kept = exponentials;
  if (arguments.dropout_p > 0) {
    const Tensor heads = at::arange(x.sym_size(1), edge_ids.options());
    kept = kept.mul(
        dropout_factors(edge_ids.unsqueeze(1), heads, arguments.seed, arguments.dropout_p, type));
  }

  Tensor weights = kept;
  if (arguments.edge_weight.defined()) {
    weights = weights.mul(rows(arguments.edge_weight.flatten(), edge_ids).unsqueeze(1));
  }
  // Dividing last spares a hub's long sum the rounding of its tiny weights.
  const Tensor out = z.new_zeros_symint({per_target[0], x.sym_size(1), x.sym_size(2)})
                         .index_add(0, targets, rows(x, sources).mul(weights.unsqueeze(2)))
                         .div(divisors.unsqueeze(2))
                         .to(x.scalar_type());
  if (!with_attention) return {out, Tensor()};
  const Tensor attention = kept.div(rows(divisors, targets));
  return {out, z.new_zeros_symint(z.sym_sizes()).index_copy(0, edge_ids, attention)};
}

}  // namespace hearth::detail
