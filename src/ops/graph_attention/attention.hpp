// The aggregations of GATv2 and of the graph transformer, as one op. skeleton/op.hpp says what each
// member is for, and kernels/graph_attention/params.hpp has the mathematics.
#pragma once

#include "ops/graph/plan.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth::detail {

/// GATv2 gives `att` and no `value`. Its `x_src` is the key, and its `x_dst` the query.
struct EdgeAttention {
  Tensor key = {};
  Tensor query = {};
  Tensor value = {};
  Tensor att = {};
  Tensor edge_attr = {};
  Tensor edge_projection = {};
  Tensor seed = {};
  std::vector<Tensor> plan = {};
  double scale = 1;
  double negative_slope = 0;
  double dropout_p = 0;
  bool with_attention = false;

  struct Results {
    Tensor out = {};
    Tensor attention = {};
    Tensor stats = {};  ///< The softmax's statistics, for each target and head.
  };

  static Signature<EdgeAttention> signature() {
    using Op = EdgeAttention;
    return {.name = "graph_attention",
            .inputs = {{"key", &Op::key},
                       {"query", &Op::query},
                       {"value", &Op::value},
                       {"att", &Op::att},
                       {"edge_attr", &Op::edge_attr},
                       {"edge_projection", &Op::edge_projection},
                       {"seed", &Op::seed}},
            .attributes = {{"plan", &Op::plan},
                           {"scale", &Op::scale},
                           {"negative_slope", &Op::negative_slope},
                           {"dropout_p", &Op::dropout_p},
                           {"with_attention", &Op::with_attention}},
            .results = {{"out", &Results::out, Gradient::Always, Saved::Yes},
                        {"attention", &Results::attention, Gradient::IfUsed, Saved::Yes},
                        {"stats", &Results::stats, Gradient::None, Saved::Yes}}};
  }

  [[nodiscard]] bool is_additive() const { return att.defined(); }
  /// Its errors use the names of the public op.
  [[nodiscard]] ArgumentCheck argument_check() const {
    return is_additive() ? ArgumentCheck("gatv2_aggregate", "x_src", key)
                         : ArgumentCheck("transformer_aggregate", "key", key);
  }
  [[nodiscard]] GraphPlan graph() const { return {argument_check(), plan}; }

  // In op.cpp.
  void autocast();
  void check() const;
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] Results composite() const;
  [[nodiscard]] TrialCall<EdgeAttention> trial() const;

  // In launch.cpp.
  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const;
  static Families families() { return {Family::graph_attention}; }
  void forward(const KernelLaunch& launch, const Results& results) const;
  [[nodiscard]] EdgeAttention backward(const KernelLaunch& launch,
                                       const Backward<EdgeAttention>& given) const;
};

}  // namespace hearth::detail
