// GAT aggregation in plain ATen calls.
#include "ops/graph/composite.hpp"

#include <ATen/ops/leaky_relu.h>

#include "ops/gat/gat.hpp"

namespace hearth::detail {

Gat::Results Gat::composite() const {
  const EdgeList edges(graph(), accumulator_type(x.scalar_type()));
  Tensor scores = edges.of_sources(score_src).add(edges.of_targets(score_dst));
  if (edge_score.defined()) scores = scores.add(edges.of_edges(edge_score));
  const EdgeSoftmax softmax(edges, at::leaky_relu(scores, negative_slope), seed, dropout_p);
  Tensor weights = softmax.kept;
  if (edge_weight.defined())
    weights = weights.mul(edges.of_edges(edge_weight.flatten()).unsqueeze(1));
  return {.out = softmax.average(weights, edges.of_sources(x)).to(x.scalar_type()),
          .attention = with_attention ? softmax.attention(softmax.kept) : Tensor()};
}

}  // namespace hearth::detail
