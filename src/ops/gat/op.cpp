// GAT aggregation above its kernels: the public ops and their checks.
#include <hearth/ops/gat.hpp>

#include <bit>

#include "ops/gat/gat.hpp"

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
    const bool column = edge_weight.dim() == 2 && edge_weight.sym_size(1) == 1;
    TORCH_CHECK((edge_weight.dim() == 1 || column) && edge_weight.sym_size(0) == edges,
                "gat_aggregate: edge_weight has shape ", edge_weight.sym_sizes(), "; expected [",
                edges, "] or [", edges, ", 1], one value per edge");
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
  // A group of lanes shares a head's channels. The trial's head takes as wide a group as this one.
  constexpr uint64_t kMostLoads = 128;
  const int64_t per_load = values_per_load(x, x.size(2));
  const auto loads = static_cast<int64_t>(
      std::bit_ceil(std::min(static_cast<uint64_t>(x.size(2) / per_load), kMostLoads)));
  // If this call loads single values, an odd count makes the trial do so too.
  const int64_t channels = per_load > 1 || loads <= 2 ? loads * per_load : loads - 1;
  return {{channels}, [channels](TrialData& data) {
            constexpr int64_t kSources = 5;
            constexpr int64_t kTargets = 6;
            constexpr int64_t kHeads = 3;
            constexpr int64_t kEdges = 600;
            // Most edges start and end at node 3, a hub. The nodes after it have none.
            const Tensor edges = data.integers(8, {2, kEdges}).clamp_max_(3);
            return Gat{.x = data.input({kSources, kHeads, channels}),
                       .score_src = data.input({kSources, kHeads}),
                       .score_dst = data.input({kTargets, kHeads}),
                       .edge_score = data.input({kEdges, kHeads}, /*scale=*/2),
                       .edge_weight = data.input({kEdges}),
                       .seed = data.seed(),
                       .plan = plan_graph(edges, kSources, kTargets),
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
