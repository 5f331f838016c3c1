// What the graph ops' composite forms share. They hold one message for each edge and channel.
#pragma once

#include "ops/graph/plan.hpp"

namespace hearth::detail {

/// A plan's edges in `by_target` order, as int64 vectors.
struct EdgeList {
  /// `type` is the one to compute in.
  EdgeList(const GraphPlan& plan, at::ScalarType type);

  /// For each edge, the row of its source, of its target, or its own row in the caller's order.
  [[nodiscard]] Tensor of_sources(const Tensor& values) const { return rows(values, sources); }
  [[nodiscard]] Tensor of_targets(const Tensor& values) const { return rows(values, targets); }
  [[nodiscard]] Tensor of_edges(const Tensor& values) const { return rows(values, ids); }

  /// Zeros with a row for each target, each shaped as a row of `per_edge`.
  [[nodiscard]] Tensor zeros_by_target(const Tensor& per_edge) const;
  [[nodiscard]] Tensor sum_by_target(const Tensor& per_edge) const;
  /// For a matrix. A target without edges gets `otherwise`, and so does one whose values are lower.
  [[nodiscard]] Tensor max_by_target(const Tensor& per_edge, double otherwise) const;

  Tensor sources;
  Tensor targets;
  Tensor ids;
  c10::SymInt target_count;
  at::ScalarType type;

 private:
  [[nodiscard]] Tensor rows(const Tensor& values, const Tensor& index) const {
    return values.to(type).index_select(0, index);
  }
};

/// The softmax of `scores` [edges, heads] over each target's edges, not yet divided by its sums.
class EdgeSoftmax {
 public:
  /// `edges` must outlive this.
  EdgeSoftmax(const EdgeList& edges, const Tensor& scores, const Tensor& seed, double dropout_p);

  /// The sum of `weights` times `messages` [edges, heads, channels] for each target, divided.
  [[nodiscard]] Tensor average(const Tensor& weights, const Tensor& messages) const;
  /// `weights` divided, in the caller's order of edges.
  [[nodiscard]] Tensor attention(const Tensor& weights) const;

  Tensor exponentials;
  Tensor kept;  ///< The same after dropout.

 private:
  const EdgeList& edges_;
  Tensor divisors_;
};

}  // namespace hearth::detail
