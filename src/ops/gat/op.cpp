// GAT aggregation above its kernels: the public ops and their checks.
#include <hearth/ops/gat.hpp>

#include "ops/gat/gat.hpp"
#include "ops/graph/trial.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kGatAggregate("gat_aggregate");

template <bool WithAttention>
auto aggregate(const Tensor& x, const Tensor& score_src, const Tensor& score_dst,
               at::TensorList plan, const OptionalTensor& edge_score,
               const OptionalTensor& edge_weight, double negative_slope, double dropout_p) {
  Gat call = prepared(Gat{.x = x,
                          .score_src = score_src,
                          .score_dst = score_dst,
                          .edge_score = or_undefined(edge_score),
                          .edge_weight = or_undefined(edge_weight),
                          .plan = plan.vec(),
                          .negative_slope = negative_slope,
                          .dropout_p = dropout_p,
                          .with_attention = WithAttention});
  call.seed = draw_seed(dropout_p, x);
  const Gat::Results results = run_on(path_for(kGatAggregate, call), call);
  if constexpr (WithAttention) {
    return std::tuple(results.out, results.attention);
  } else {
    return results.out;
  }
}

const std::string kGatParameters =
    "(Tensor x, Tensor score_src, Tensor score_dst, Tensor[] plan, Tensor? edge_score=None, "
    "Tensor? edge_weight=None, float negative_slope=0.2, float dropout_p=0.0)";

const PrivateOps<Gat> kGatOps;
const PublicOp kAggregateOp("gat_aggregate" + kGatParameters + " -> Tensor", &aggregate<false>,
                            {at::Tag::nondeterministic_seeded});
const PublicOp kAggregateWithAttentionOp("gat_aggregate_with_attention" + kGatParameters +
                                             " -> (Tensor, Tensor)",
                                         &aggregate<true>, {at::Tag::nondeterministic_seeded});

}  // namespace

/// The features are gathered in half precision, and the softmax stays in float32.
void Gat::autocast() {
  x = to_autocast_type(x);
  for (Tensor* t : {&score_src, &score_dst, &edge_score, &edge_weight}) *t = to_float(*t);
}

void Gat::check() const {
  const ArgumentCheck check("gat_aggregate", "x", x);
  const GraphPlan graph(check, plan);
  check.rank("x", x, 3, "[sources, heads, channels]");
  const c10::SymInt heads = x.sym_size(1);
  const c10::SymInt sources = graph.rows(GraphPlan::BySource);
  check.shape("x", x, {sources, heads, x.sym_size(2)}, "one row per source node of the graph");
  check.same_or_accumulator_type("score_src", score_src);
  check.shape("score_src", score_src, {sources, heads}, "one value per source node and head");
  check.same_or_accumulator_type("score_dst", score_dst);
  check.shape("score_dst", score_dst, {graph.rows(GraphPlan::ByTarget), heads},
              "one value per target node and head");
  const c10::SymInt edges = graph.edges();
  if (edge_score.defined()) {
    check.same_or_accumulator_type("edge_score", edge_score);
    check.shape("edge_score", edge_score, {edges, heads}, "one value per edge and head");
  }
  if (edge_weight.defined()) {
    check.same_or_accumulator_type("edge_weight", edge_weight);
    check_weight_shape(check.op(), edge_weight, edges);
  }
  check.probability("dropout_p", dropout_p);
}

std::string Gat::obstacle() const {
  if (x.sym_size(1) == 0 || x.sym_size(2) == 0) return "x has no heads or no channels";
  if (holds_data(x) && x.size(1) * x.size(2) > std::numeric_limits<int32_t>::max())
    return "x has 2^31 or more values for each node";
  return {};
}

TrialCall<Gat> Gat::trial() const {
  const int64_t channels = trial_channels(x.size(2), values_per_load(x, x.size(2)));
  return {{channels}, [channels](TrialData& data) {
            constexpr int64_t kHeads = 3;
            return Gat{.x = data.input({TrialGraph::kSources, kHeads, channels}),
                       .score_src = data.input({TrialGraph::kSources, kHeads}),
                       .score_dst = data.input({TrialGraph::kTargets, kHeads}),
                       .edge_score = data.input({TrialGraph::kEdges, kHeads}, /*scale=*/2),
                       .edge_weight = data.input({TrialGraph::kEdges}),
                       .seed = data.seed(),
                       .plan = TrialGraph::plan(data),
                       .negative_slope = -0.5,
                       .dropout_p = 0.25,
                       .with_attention = true};
          }};
}

}  // namespace detail

at::Tensor gat_aggregate(const at::Tensor& x, const at::Tensor& score_src,
                         const at::Tensor& score_dst, const Graph& graph,
                         const GATAggregateOptions& options) {
  return detail::kAggregateOp(
      x, score_src, score_dst, graph.plan(), detail::if_defined(options.edge_score),
      detail::if_defined(options.edge_weight), options.negative_slope, options.dropout_p);
}

std::tuple<at::Tensor, at::Tensor> gat_aggregate_with_attention(
    const at::Tensor& x, const at::Tensor& score_src, const at::Tensor& score_dst,
    const Graph& graph, const GATAggregateOptions& options) {
  return detail::kAggregateWithAttentionOp(
      x, score_src, score_dst, graph.plan(), detail::if_defined(options.edge_score),
      detail::if_defined(options.edge_weight), options.negative_slope, options.dropout_p);
}

}  // namespace hearth
