// GAT aggregation as an op. skeleton/op.hpp says what each member is for.
#pragma once

#include "gat/params.hpp"
#include "ops/graph/plan.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth::detail {

struct Gat {
  Tensor x = {};
  Tensor score_src = {};
  Tensor score_dst = {};
  Tensor edge_score = {};
  Tensor edge_weight = {};
  Tensor seed = {};
  std::vector<Tensor> plan = {};
  double negative_slope = 0;
  double dropout_p = 0;
  bool with_attention = false;

  struct Results {
    Tensor out = {};
    Tensor attention = {};
    Tensor stats = {};  ///< The softmax's statistics, for each target and head.
  };

  static Signature<Gat> signature() {
    return {.name = "gat",
            .inputs = {{"x", &Gat::x},
                       {"score_src", &Gat::score_src},
                       {"score_dst", &Gat::score_dst},
                       {"edge_score", &Gat::edge_score},
                       {"edge_weight", &Gat::edge_weight},
                       {"seed", &Gat::seed}},
            .attributes = {{"plan", &Gat::plan},
                           {"negative_slope", &Gat::negative_slope},
                           {"dropout_p", &Gat::dropout_p},
                           {"with_attention", &Gat::with_attention}},
            .results = {{"out", &Results::out, Gradient::Always, Saved::Yes},
                        {"attention", &Results::attention, Gradient::IfUsed, Saved::Yes},
                        {"stats", &Results::stats, Gradient::None, Saved::Yes}}};
  }

  /// The plan's tensors by name.
  [[nodiscard]] GraphPlan graph() const { return {{"gat_aggregate", "x", x}, plan}; }

  // In op.cpp.
  void autocast();
  void check() const;
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] TrialCall<Gat> trial() const;

  // In composite.cpp.
  [[nodiscard]] Results composite() const;

  // In launch.cpp.
  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const;
  static Families families() { return {Family::gat}; }
  void forward(const KernelLaunch& launch, const Results& results) const;
  [[nodiscard]] Gat backward(const KernelLaunch& launch, const Backward<Gat>& given) const;
};

}  // namespace hearth::detail
