// neighbor_aggregate, gatv2_aggregate and transformer_aggregate on every route.
#include <hearth/ops/aggregate.hpp>
#include <hearth/ops/graph_attention.hpp>

#include "support/paths.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

/// One call of an op, which can be repeated in any type.
struct GraphCall {
  const char* op;
  Graph graph;
  std::vector<Tensor> inputs;
  std::function<std::vector<Tensor>(const std::vector<Tensor>&, const Graph&)> call;

  [[nodiscard]] std::vector<Tensor> run(c10::Device device,
                                        std::optional<at::ScalarType> dtype = {}) const {
    const auto in = leaves(inputs, device, dtype);
    at::manual_seed(11);
    return with_gradients(call(in, graph.to(device)), in);
  }
};

Graph random_graph(int64_t sources, int64_t targets, int64_t count, bool hubs) {
  const auto ids = [&](int64_t below) {
    return at::randint(std::max<int64_t>(below, 1), {count}, at::kLong);
  };
  const Tensor edges = at::stack({ids(sources), ids(targets)});
  if (hubs) {
    edges[0].slice(0, 0, count, 3).fill_(1);
    edges[1].slice(0, 1, count, 3).fill_(2);
  }
  return {edges, sources, targets};
}

Graph graph_of(const CaseLine& c) {
  return random_graph(c.count("sources"), c.count("targets"), c.count("edges"), c.flag("hubs"));
}

Tensor laid_out(const CaseLine& c, const Tensor& t) {
  return c.flag("strided") ? at::stack({t, t}, -1).select(-1, 0) : t;
}

GraphCall aggregate_call(const CaseLine& c, const Graph& graph, at::ScalarType dtype) {
  const std::map<std::string, Aggregation> kinds{
      {"sum", Aggregation::Sum}, {"mean", Aggregation::Mean}, {"max", Aggregation::Max}};
  const auto sums = dtype == at::kDouble ? at::kDouble : at::kFloat;
  const Tensor x = at::randn({graph.num_src(), c.count("channels")});
  const auto factors = [&](int64_t count) {
    return c.flag("factors") ? laid_out(c, at::randn({count}).to(sums)) : Tensor();
  };
  const auto call = [reduce = kinds.at(c.word("reduce")), source_scale = factors(graph.num_src()),
                     target_scale = factors(graph.num_dst())](const std::vector<Tensor>& in,
                                                              const Graph& on) {
    const auto like_weights = [&](const Tensor& scale) {
      return scale.defined() ? scale.to(in[1].options()) : scale;
    };
    return std::vector{neighbor_aggregate(
        in[0], on, {reduce, in[1], like_weights(source_scale), like_weights(target_scale)})};
  };
  return {"neighbor_aggregate",
          graph,
          {laid_out(c, (c.flag("ties") ? x.round() : x).to(dtype)), factors(graph.num_edges())},
          call};
}

GraphCall attention_call(const CaseLine& c, const Graph& graph, at::ScalarType dtype) {
  const int64_t heads = c.count("heads");
  const int64_t channels = c.count("channels");
  const int64_t edge_dim = c.count("edge_dim");
  const bool additive = c.flag("additive");
  const auto values = [&](at::IntArrayRef shape, int64_t terms = 1) {
    return laid_out(c, (at::randn(shape) / std::sqrt(terms)).to(dtype));
  };
  const auto call = [c, additive](const std::vector<Tensor>& in, const Graph& on) {
    const double dropout = c.number("dropout");
    const bool weights = c.flag("attention");
    const GraphAttentionOutput result =
        additive ? gatv2_aggregate(in[0], in[1], in[2], on,
                                   {in[3], in[4], c.number("slope"), dropout, weights})
                 : transformer_aggregate(in[1], in[0], in[2], on,
                                         {in[3], in[4], std::nullopt, dropout, weights});
    return weights ? std::vector{result.out, result.attention} : std::vector{result.out};
  };
  return {
      additive ? "gatv2_aggregate" : "transformer_aggregate",
      graph,
      {values({graph.num_src(), heads, channels}), values({graph.num_dst(), heads, channels}),
       additive ? values({heads, channels}, channels) : values({graph.num_src(), heads, channels}),
       edge_dim > 0 ? values({graph.num_edges(), edge_dim}) : Tensor(),
       edge_dim > 0 ? values({heads * channels, edge_dim}, edge_dim) : Tensor()},
      call};
}

const std::map<std::string, decltype(&aggregate_call)> kTables{{"aggregate", aggregate_call},
                                                               {"graph_attention", attention_call}};

class GraphOps : public OnEveryPath {
 protected:
  static Tensor on_device(const Tensor& tensor) { return tensor.to(device()); }
};
RUN_ON_EVERY_PATH(GraphOps);

TEST_P(GraphOps, MatchFloat64OnEveryCase) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    if (!takes(dtype)) continue;
    for (const auto& [table, make] : kTables) {
      for (const CaseLine& c : CaseLine::read(table)) {
        SCOPED_TRACE(c10::str(dtype, ' ', table, ' ', c.text()));
        const GraphCall call = make(c, graph_of(c), dtype);
        const auto actual = call.run(device());
        expect_route(call.op);
        EXPECT_EQ(actual[0].scalar_type(), dtype);
        const PathGuard reference(Path::Composite);
        expect_all_close(actual, call.run(device(), at::kDouble), tolerance_for(dtype));
      }
    }
  }
}

TEST_P(GraphOps, RepeatBitForBitOnAnyNumberOfThreads) {
  if (GetParam().path == Path::Composite) GTEST_SKIP() << "keeps only LibTorch's guarantees";
  // On the CPU, that is many tasks, and several chunks of the edge features' gradient.
  const int64_t size = is_emulated() ? 1 : 100;
  const Graph graph = random_graph(20 * size, 20 * size, 900 * size, /*hubs=*/true);
  for (const auto& [table, make] : kTables) {
    for (const CaseLine& c : CaseLine::read(table)) {
      if (!c.flag("hubs")) continue;
      SCOPED_TRACE(c.text());
      const GraphCall call = make(c, graph, at::kFloat);
      // In the emulator, LibTorch's GEMM finds the edge projection's gradient, and its sums follow
      // the threads.
      const size_t from_gemm = is_emulated() && table == "graph_attention" ? 1 : 0;
      const ThreadCount one(1);
      auto alone = call.run(device());
      expect_route(call.op);
      const ThreadCount three(3);
      emulator::options().reverse ^= true;  // Exposes sums that depend on the order of blocks.
      auto shared = call.run(device());
      emulator::options().reverse ^= true;
      if (!is_emulated()) {
        expect_all_close(call.run(device()), shared, 0);
        const PathGuard reference(Path::Composite);
        expect_all_close(shared, call.run(device(), at::kDouble), 1e-3);
      }
      alone.resize(alone.size() - from_gemm);
      shared.resize(alone.size());
      expect_all_close(shared, alone, 0);
    }
  }
}

TEST_P(GraphOps, GiveTheValuesWorkedOutByHand) {
  // Three edges into node 0. Node 1 has none.
  const Graph graph(on_device(torch::tensor({{0, 1, 2}, {0, 0, 0}})), 3, 2);
  const auto column = [](const std::vector<float>& values) {
    return on_device(torch::tensor(values).view({-1, 1}));
  };
  const Tensor x = column({-2, -5, -2}).requires_grad_();
  EXPECT_TRUE(close(neighbor_aggregate(x, graph, {.reduce = Aggregation::Mean}), column({-3, 0})));
  expect_route("neighbor_aggregate");
  const Tensor maxima = neighbor_aggregate(x, graph, {.reduce = Aggregation::Max});
  expect_route("neighbor_aggregate");
  EXPECT_TRUE(close(maxima, column({-2, 0})));
  EXPECT_TRUE(close(torch::autograd::grad({maxima.sum()}, {x})[0], column({0.5, 0, 0.5})));

  // Both give the scores ln 1, ln 2 and ln 5.
  const Tensor logs = column({1, 2, 5}).log().unsqueeze(1);
  const Tensor weights = column({0.125, 0.25, 0.625});
  const Tensor ones = column({1, 1}).unsqueeze(1);
  const GraphAttentionOutput dots = transformer_aggregate(
      ones, logs, column({8, 4, 16}).unsqueeze(1), graph, {.with_attention = true});
  expect_route("transformer_aggregate");
  EXPECT_TRUE(close(dots.attention, weights));
  EXPECT_TRUE(close(dots.out.flatten(1), column({12, 0})));
  const GraphAttentionOutput sums = gatv2_aggregate(
      -logs - 1, ones, column({-2}), graph, {.negative_slope = 0.5, .with_attention = true});
  expect_route("gatv2_aggregate");
  EXPECT_TRUE(close(sums.attention, weights));
}

TEST_P(GraphOps, ANanReachesOnlyItsOwnTargets) {
  const Graph graph(on_device(torch::tensor({{0, 1, 2, 2}, {0, 0, 0, 1}})), 3, 2);
  const Tensor x = on_device(torch::tensor({1.0F, NAN, 2.0F}).view({3, 1}).repeat({1, 8}));
  const Tensor heads = x.unsqueeze(1);
  const Tensor queries = at::ones_like(heads.narrow(0, 0, 2));
  for (const Tensor& out :
       {neighbor_aggregate(x, graph), neighbor_aggregate(x, graph, {.reduce = Aggregation::Max}),
        gatv2_aggregate(heads, queries, queries[0], graph).out,
        transformer_aggregate(queries, heads, heads, graph).out}) {
    EXPECT_TRUE(out[0].isnan().all().item<bool>());
    EXPECT_TRUE(out[1].eq(2).all().item<bool>());
  }
  expect_route("transformer_aggregate");
}

TEST_P(GraphOps, HugeScoresStayFinite) {
  const Graph graph = random_graph(9, 7, 40, /*hubs=*/false).to(device());
  const auto in =
      leaves({at::randn({9, 2, 8}) * 1e6, at::randn({7, 2, 8}) * 1e6, at::randn({2, 8})}, device());
  const auto all = with_gradients({gatv2_aggregate(in[0], in[1], in[2], graph).out,
                                   transformer_aggregate(in[1], in[0], in[0], graph).out},
                                  in);
  expect_route("transformer_aggregate");
  for (const Tensor& result : all) EXPECT_TRUE(result.isfinite().all().item<bool>());
}

TEST_P(GraphOps, AHalfPrecisionStarAveragesToOne) {
  const int64_t leaf_count = is_emulated() ? 3000 : 70'000;
  const Tensor sources = at::arange(leaf_count, at::kLong);
  const Graph star(on_device(at::stack({sources, at::zeros_like(sources)})), leaf_count, 1);
  const Tensor x = on_device(at::ones({leaf_count, 1, 4}, at::kHalf));
  const Tensor query = x.narrow(0, 0, 1);
  EXPECT_TRUE(
      close(neighbor_aggregate(x.flatten(1), star, {.reduce = Aggregation::Mean}), query[0], 1e-3));
  EXPECT_TRUE(close(transformer_aggregate(query, x, x, star).out, query, 1e-3));
  expect_route("transformer_aggregate");
}

TEST(GraphOpArguments, AreRefusedByName) {
  const Graph graph = random_graph(5, 4, 6, /*hubs=*/false);
  const Tensor x = at::ones({5, 3});
  EXPECT_ERROR(neighbor_aggregate(x.t(), graph),
               "x has shape [3, 5]; expected [5, 5], one row per source");
  EXPECT_ERROR(neighbor_aggregate(x, graph, {.edge_weight = at::ones({5})}),
               "edge_weight has shape [5]; expected [6]");
  EXPECT_ERROR(neighbor_aggregate(x, graph, {.target_scale = at::ones({5})}),
               "target_scale has shape [5]");
  EXPECT_ERROR(neighbor_aggregate(x, graph, {Aggregation::Max, at::ones({6})}),
               "a maximum takes no edge_weight");
  EXPECT_ERROR(gcn_aggregate(x, graph), "Graph::block");
  const Tensor sources = at::ones({5, 2, 3});
  const Tensor targets = at::ones({4, 2, 3});
  EXPECT_ERROR(gatv2_aggregate(sources, sources, targets[0], graph),
               "gatv2_aggregate: x_dst has shape");
  EXPECT_ERROR(gatv2_aggregate(sources, targets, x, graph), "att has shape [5, 3]");
  EXPECT_ERROR(transformer_aggregate(targets, sources, targets, graph),
               "value has shape [4, 2, 3]");
  EXPECT_ERROR(
      transformer_aggregate(targets, sources, sources, graph, {.edge_attr = at::ones({6, 2})}),
      "edge_projection is missing");
  EXPECT_ERROR(
      transformer_aggregate(targets, sources, sources, graph, {at::ones({6, 2}), at::ones({6, 3})}),
      "edge_projection has shape [6, 3]");
  EXPECT_ERROR(transformer_aggregate(targets, sources, sources, graph, {.dropout_p = 2}),
               "dropout_p is 2");
}

}  // namespace
}  // namespace hearth::testing
