// The public GAT ops: checks, autocast and the choice of a path.
#include <hearth/ops/gat.hpp>
#include <torch/library.h>

#include <bit>

#include "ops/first_use.hpp"
#include "ops/gat/gat.hpp"

namespace hearth {
namespace detail {

GraphPlan GatArguments::checked_plan() const {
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
  return graph;
}

namespace {

std::tuple<Tensor, Tensor> run_on(Path path, const GatArguments& a, bool with_attention) {
  static const auto forward = find_op<GatForward>("hearth::_gat_forward");
  if (path == Path::Composite) return gat_composite(a, with_attention);
  const auto [out, attention, stats] =
      forward.call(a.x, a.score_src, a.score_dst, a.plan, if_defined(a.edge_score),
                   if_defined(a.edge_weight), a.negative_slope, a.dropout_p, if_defined(a.seed),
                   with_attention, static_cast<int64_t>(path));
  return {out, attention};
}

/// Every feature at once, with a hub on each side, and lane groups as wide as the caller's.
Trial trial_like(const Tensor& x) {
  if (!holds_data(x)) return {};
  const int64_t pack = x.size(2) * x.element_size() % 16 == 0 ? 16 / x.element_size() : 1;
  const auto lanes = static_cast<int64_t>(std::bit_ceil(std::min<uint64_t>(x.size(2) / pack, 128)));
  // Without whole packs, an odd count that needs as many lanes.
  const int64_t channels = pack > 1 || lanes <= 2 ? lanes * pack : lanes - 1;
  return {static_cast<int>(channels),
          [channels, dtype = x.scalar_type()](Path path, c10::Device device) {
            constexpr int64_t kEdges = 600;
            TrialData data(path, device, dtype);
            const Tensor edges = data.integers(8, {2, kEdges}).clamp_max_(3);
            const std::vector<Tensor> plan = plan_graph(edges, 5, 6);
            const auto [out, attention] =
                run_on(path,
                       {data.input({5, 3, channels}), data.input({5, 3}), data.input({6, 3}), plan,
                        data.input({kEdges, 3}, 2), data.input({kEdges}), -0.5, 0.25, data.seed()},
                       true);
            return data.results({out, attention});
          }};
}

/// Why no kernel takes features of this shape, or nothing.
const char* obstacle_in(const Tensor& x) {
  if (x.sym_size(1) == 0 || x.sym_size(2) == 0) return "x has no heads or no channels";
  if (holds_data(x) && x.size(1) * x.size(2) > std::numeric_limits<int32_t>::max())
    return "x has 2^31 or more values for each node";
  return "";
}

std::tuple<Tensor, Tensor> aggregate(GatArguments a, bool with_attention) {
  std::ignore = a.checked_plan();
  const Path path = choose_path("gat_aggregate", a.x, trial_like(a.x), obstacle_in(a.x));
  a.seed = draw_seed(a.dropout_p, a.x).value_or(Tensor());
  return run_on(path, a, with_attention);
}

/// Under autocast the features are gathered in half precision, and the softmax stays in float32.
template <bool WithAttention, bool Autocast>
auto public_op(const Tensor& x, const Tensor& score_src, const Tensor& score_dst,
               at::TensorList plan, const OptionalTensor& edge_score,
               const OptionalTensor& edge_weight, double negative_slope, double dropout_p) {
  GatArguments a{x,
                 score_src,
                 score_dst,
                 plan,
                 edge_score.value_or(Tensor()),
                 edge_weight.value_or(Tensor()),
                 negative_slope,
                 dropout_p};
  if constexpr (Autocast) {
    a.x = to_autocast_type(x);
    for (Tensor* t : {&a.score_src, &a.score_dst, &a.edge_score, &a.edge_weight}) *t = to_float(*t);
  }
  const NoAutocast no_autocast;
  auto results = aggregate(std::move(a), WithAttention);
  if constexpr (WithAttention) {
    return results;
  } else {
    return std::get<0>(std::move(results));
  }
}

template <bool WithAttention>
void define(torch::Library& library, const char* name, const char* results) {
  library.def(c10::str(name,
                       "(Tensor x, Tensor score_src, Tensor score_dst, Tensor[] plan, "
                       "Tensor? edge_score=None, Tensor? edge_weight=None, "
                       "float negative_slope=0.2, float dropout_p=0.0) -> ",
                       results)
                  .c_str(),
              &public_op<WithAttention, false>, {at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : kAutocastKeys) {
    library.impl(name, torch::dispatch(key, &public_op<WithAttention, true>));
  }
}

template <bool WithAttention>
auto call(const char* name, const Tensor& x, const Tensor& score_src, const Tensor& score_dst,
          const Graph& graph, const GATAggregateOptions& options) {
  static const auto op = find_op<decltype(public_op<WithAttention, false>)>(name);
  return op.call(x, score_src, score_dst, graph.plan(), if_defined(options.edge_score),
                 if_defined(options.edge_weight), options.negative_slope, options.dropout_p);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  define<false>(m, "gat_aggregate", "Tensor");
  define<true>(m, "gat_aggregate_with_attention", "(Tensor, Tensor)");
}

}  // namespace detail

at::Tensor gat_aggregate(const at::Tensor& x, const at::Tensor& score_src,
                         const at::Tensor& score_dst, const Graph& graph,
                         const GATAggregateOptions& options) {
  return detail::call<false>("hearth::gat_aggregate", x, score_src, score_dst, graph, options);
}

std::tuple<at::Tensor, at::Tensor> gat_aggregate_with_attention(
    const at::Tensor& x, const at::Tensor& score_src, const at::Tensor& score_dst,
    const Graph& graph, const GATAggregateOptions& options) {
  return detail::call<true>("hearth::gat_aggregate_with_attention", x, score_src, score_dst, graph,
                            options);
}

}  // namespace hearth
