// GATv2's and the graph transformer's aggregation: the public ops and their checks.
#include <ATen/ops/leaky_relu.h>
#include <hearth/ops/graph_attention.hpp>

#include <cmath>

#include "graph_attention/params.hpp"
#include "ops/graph/composite.hpp"
#include "ops/graph/trial.hpp"
#include "ops/graph_attention/attention.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kGatv2Aggregate("gatv2_aggregate");
const OpName kTransformerAggregate("transformer_aggregate");

/// The result, and the attention weights if they were asked for.
using OutAndAttention = std::tuple<Tensor, OptionalTensor>;

OutAndAttention run_edge_attention(const OpName& name, EdgeAttention call) {
  call.seed = draw_seed(call.dropout_p, call.key);
  const EdgeAttention::Results results = run_on(path_for(name, call), call);
  return {results.out, if_defined(results.attention)};
}

OutAndAttention run_gatv2(const Tensor& x_src, const Tensor& x_dst, const Tensor& att,
                          at::TensorList plan, const OptionalTensor& edge_attr,
                          const OptionalTensor& edge_projection, double negative_slope,
                          double dropout_p, bool with_attention) {
  TORCH_CHECK(att.defined(), "gatv2_aggregate: att is undefined; expected [heads, channels]");
  return run_edge_attention(kGatv2Aggregate,
                            prepared(EdgeAttention{.key = x_src,
                                                   .query = x_dst,
                                                   .att = att,
                                                   .edge_attr = or_undefined(edge_attr),
                                                   .edge_projection = or_undefined(edge_projection),
                                                   .plan = plan.vec(),
                                                   .negative_slope = negative_slope,
                                                   .dropout_p = dropout_p,
                                                   .with_attention = with_attention}));
}

OutAndAttention run_transformer(const Tensor& query, const Tensor& key, const Tensor& value,
                                at::TensorList plan, const OptionalTensor& edge_attr,
                                const OptionalTensor& edge_projection, std::optional<double> scale,
                                double dropout_p, bool with_attention) {
  EdgeAttention call = prepared(EdgeAttention{.key = key,
                                              .query = query,
                                              .value = value,
                                              .edge_attr = or_undefined(edge_attr),
                                              .edge_projection = or_undefined(edge_projection),
                                              .plan = plan.vec(),
                                              .dropout_p = dropout_p,
                                              .with_attention = with_attention});
  const int64_t channels = std::max<int64_t>(key.sym_size(2).guard_int(__FILE__, __LINE__), 1);
  call.scale = scale.value_or(1 / std::sqrt(static_cast<double>(channels)));
  return run_edge_attention(kTransformerAggregate, std::move(call));
}

const PrivateOps<EdgeAttention> kEdgeAttentionOps;
const PublicOp kGatv2Op(
    "gatv2_aggregate(Tensor x_src, Tensor x_dst, Tensor att, Tensor[] plan, Tensor? "
    "edge_attr=None, "
    "Tensor? edge_projection=None, float negative_slope=0.2, float dropout_p=0.0, "
    "bool with_attention=False) -> (Tensor, Tensor?)",
    run_gatv2, {at::Tag::nondeterministic_seeded});
const PublicOp kTransformerOp(
    "transformer_aggregate(Tensor query, Tensor key, Tensor value, Tensor[] plan, "
    "Tensor? edge_attr=None, Tensor? edge_projection=None, float? scale=None, float dropout_p=0.0, "
    "bool with_attention=False) -> (Tensor, Tensor?)",
    run_transformer, {at::Tag::nondeterministic_seeded});

}  // namespace

/// The features are gathered in half precision, and all else stays in float32.
void EdgeAttention::autocast() {
  for (Tensor* t : {&key, &query, &value}) *t = to_autocast_type(*t);
  for (Tensor* t : {&att, &edge_attr, &edge_projection}) *t = to_float(*t);
}

void EdgeAttention::check() const {
  const ArgumentCheck check = argument_check();
  const GraphPlan graph(check, plan);
  const char* key_name = is_additive() ? "x_src" : "key";
  const char* query_name = is_additive() ? "x_dst" : "query";
  check.rank(key_name, key, 3, "[sources, heads, channels]");
  const c10::SymInt heads = key.sym_size(1);
  const c10::SymInt channels = key.sym_size(2);
  check.shape(key_name, key, {graph.rows(GraphPlan::BySource), heads, channels},
              "one row per source node of the graph");
  check.same_type(query_name, query);
  check.shape(query_name, query, {graph.rows(GraphPlan::ByTarget), heads, channels},
              "one row per target node, with the sources' heads and channels");
  if (is_additive()) {
    check.same_or_accumulator_type("att", att);
    check.shape("att", att, {heads, channels}, "one value per head and channel");
    TORCH_CHECK(!value.defined() && scale == 1, check.op(), ": it takes no value and no scale");
  } else {
    check.same_type("value", value);
    check.shape("value", value, key.sym_sizes(), "the shape of key");
  }
  TORCH_CHECK(edge_attr.defined() == edge_projection.defined(), check.op(), ": ",
              edge_attr.defined() ? "edge_projection" : "edge_attr",
              " is missing; edge_attr and edge_projection go together");
  if (edge_attr.defined()) {
    check.same_or_accumulator_type("edge_attr", edge_attr);
    check.rank("edge_attr", edge_attr, 2, "[edges, edge_dim]");
    check.shape("edge_attr", edge_attr, {graph.edges(), edge_attr.sym_size(1)}, "one row per edge");
    check.same_or_accumulator_type("edge_projection", edge_projection);
    check.shape("edge_projection", edge_projection, {heads * channels, edge_attr.sym_size(1)},
                "heads * channels by edge_dim");
  }
  check.probability("dropout_p", dropout_p);
}

std::string EdgeAttention::obstacle() const {
  if (key.sym_size(1) == 0 || key.sym_size(2) == 0) return "there are no heads or no channels";
  if (holds_data(key) && key.size(1) * key.size(2) > std::numeric_limits<int32_t>::max())
    return "there are 2^31 or more values for each node";
  return {};
}

EdgeAttention::Results EdgeAttention::composite() const {
  const EdgeList edges(graph(), accumulator_type(key.scalar_type()));
  Tensor keys = edges.of_sources(key);
  Tensor messages = is_additive() ? keys : edges.of_sources(value);
  if (edge_attr.defined()) {
    const Tensor projected =
        edges.of_edges(edge_attr).mm(edge_projection.to(edges.type).t()).view_as(keys);
    keys = keys.add(projected);
    if (!is_additive()) messages = messages.add(projected);
  }
  const Tensor queries = edges.of_targets(query);
  const Tensor scores = is_additive()
                            ? at::leaky_relu(keys.add(queries), negative_slope).mul(att).sum(2)
                            : keys.mul(queries).sum(2).mul(scale);
  const EdgeSoftmax softmax(edges, scores, seed, dropout_p);
  const Tensor out = softmax.average(softmax.kept, messages).to(key.scalar_type());
  if (!with_attention) return {.out = out};
  return {.out = out,
          .attention = softmax.attention(is_additive() ? softmax.kept : softmax.exponentials)};
}

TrialCall<EdgeAttention> EdgeAttention::trial() const {
  using kernels::graph_attention::kLaneValues;
  const int64_t channels =
      trial_channels(key.size(2), key.size(2) % kLaneValues == 0 ? kLaneValues : 1);
  const bool features = edge_attr.defined();
  return {{channels, features ? 1 : 0},
          [channels, features, additive = is_additive()](TrialData& data) {
            constexpr int64_t kHeads = 2;
            constexpr int64_t kEdgeDim = 3;
            const double small = 1 / std::sqrt(static_cast<double>(channels));
            return EdgeAttention{
                .key = data.input({TrialGraph::kSources, kHeads, channels}),
                .query = data.input({TrialGraph::kTargets, kHeads, channels}),
                .value = additive ? Tensor() : data.input({TrialGraph::kSources, kHeads, channels}),
                .att = additive ? data.input({kHeads, channels}, small) : Tensor(),
                .edge_attr = features ? data.input({TrialGraph::kEdges, kEdgeDim}) : Tensor(),
                .edge_projection = features ? data.input({kHeads * channels, kEdgeDim}) : Tensor(),
                .seed = data.seed(),
                .plan = TrialGraph::plan(data),
                .scale = additive ? 1 : small,
                .negative_slope = 0.5,
                .dropout_p = 0.25,
                .with_attention = true};
          }};
}

}  // namespace detail

GraphAttentionOutput gatv2_aggregate(const at::Tensor& x_src, const at::Tensor& x_dst,
                                     const at::Tensor& att, const Graph& graph,
                                     const GATv2AggregateOptions& options) {
  const auto [out, attention] =
      detail::kGatv2Op(x_src, x_dst, att, graph.plan(), detail::if_defined(options.edge_attr),
                       detail::if_defined(options.edge_projection), options.negative_slope,
                       options.dropout_p, options.with_attention);
  return {out, detail::or_undefined(attention)};
}

GraphAttentionOutput transformer_aggregate(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const Graph& graph,
                                           const TransformerAggregateOptions& options) {
  const auto [out, attention] =
      detail::kTransformerOp(query, key, value, graph.plan(), detail::if_defined(options.edge_attr),
                             detail::if_defined(options.edge_projection), options.scale,
                             options.dropout_p, options.with_attention);
  return {out, detail::or_undefined(attention)};
}

}  // namespace hearth
