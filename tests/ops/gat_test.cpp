#include <hearth/ops/detail/gat_projection.hpp>
#include <hearth/ops/gat.hpp>

#include <random>

#include "gat/params.hpp"
#include "support/paths.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

struct Case {
  int64_t sources = 30;
  int64_t targets = 30;
  int64_t edges = 120;
  int64_t heads = 2;
  int64_t channels = 8;
  bool hubs = false;  ///< Gives a third of the edges to one source, and a third to one target.
  bool edge_terms = false;
  bool attention = false;
  double dropout = 0;
  double slope = 0.2;
  double score_scale = 1;
  bool strided = false;
};

std::string describe(const Case& c, at::ScalarType dtype) {
  return c10::str(dtype, ' ', c.sources, '>', c.targets, " E=", c.edges, " H=", c.heads,
                  " C=", c.channels, " hubs=", c.hubs, " terms=", c.edge_terms,
                  " attention=", c.attention, " p=", c.dropout, " strided=", c.strided);
}

/// The one table of cases that every path runs, and some random ones.
std::vector<Case> cases() {
  std::vector<Case> all;
  for (const CaseLine& c : CaseLine::read("gat")) {
    all.push_back({c.count("sources"), c.count("targets"), c.count("edges"), c.count("heads"),
                   c.count("channels"), c.flag("hubs"), c.flag("edge_terms"), c.flag("attention"),
                   c.number("dropout"), c.number("slope"), c.number("score_scale"),
                   c.flag("strided")});
  }
  std::mt19937 random(5);
  const auto up_to = [&](uint32_t n) { return static_cast<int64_t>(random() % n) + 1; };
  for (int i = 0; i < 12; ++i) {
    all.push_back({up_to(20), up_to(20), up_to(90), up_to(9), up_to(70), false, i % 2 == 0,
                   i % 3 == 0, i % 4 == 0 ? 0.25 : 0});
  }
  return all;
}

struct Inputs {
  Inputs(const Case& c, at::ScalarType dtype) {
    const auto ids = [&](int64_t count) {
      return at::randint(std::max<int64_t>(count, 1), {c.edges}, at::kLong);
    };
    edges = at::stack({ids(c.sources), ids(c.targets)});
    if (c.hubs) {
      edges[0].slice(0, 0, c.edges, 3).fill_(1);
      edges[1].slice(0, 1, c.edges, 3).fill_(2);
    }
    const auto values = [&](at::IntArrayRef shape, double scale, at::ScalarType type) {
      const Tensor t = (at::randn(shape) * scale).to(type);
      return c.strided ? at::stack({t, t}, -1).select(-1, 0) : t;
    };
    const auto sums = dtype == at::kDouble ? at::kDouble : at::kFloat;
    tensors = {values({c.sources, c.heads, c.channels}, 1, dtype),
               values({c.sources, c.heads}, c.score_scale, sums),
               values({c.targets, c.heads}, c.score_scale, sums),
               c.edge_terms ? values({c.edges, c.heads}, 1, dtype) : Tensor(),
               c.edge_terms ? values({c.edges}, 1, sums) : Tensor()};
  }

  [[nodiscard]] std::vector<Tensor> run(const Case& c, c10::Device device,
                                        std::optional<at::ScalarType> dtype = {}) const {
    const Graph graph(edges.to(device), c.sources, c.targets);
    const auto in = leaves(tensors, device, dtype);
    const GATAggregateOptions options{in[3], in[4], c.slope, c.dropout};
    at::manual_seed(11);
    if (!c.attention)
      return with_gradients({gat_aggregate(in[0], in[1], in[2], graph, options)}, in);
    const auto [out, attention] = gat_aggregate_with_attention(in[0], in[1], in[2], graph, options);
    return with_gradients({out, attention}, in);
  }

  Tensor edges;
  std::vector<Tensor> tensors;
};

class Gat : public OnEveryPath {
 protected:
  static Tensor on_device(const Tensor& tensor) { return tensor.to(device()); }
};
RUN_ON_EVERY_PATH(Gat);

TEST_P(Gat, MatchesFloat64OnEveryCase) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    if (!takes(dtype)) continue;
    for (const Case& c : cases()) {
      SCOPED_TRACE(describe(c, dtype));
      const Inputs inputs(c, dtype);
      const auto actual = inputs.run(c, device());
      expect_route("gat_aggregate");
      EXPECT_EQ(actual[0].scalar_type(), dtype);
      const PathGuard reference(Path::Composite);
      expect_all_close(actual, inputs.run(c, device(), at::kDouble), tolerance_for(dtype));
    }
  }
}

TEST_P(Gat, SumsTheTargetsGradientsInEachWayThatTheCpuHas) {
  if (GetParam().path != Path::CpuKernel) GTEST_SKIP() << "only the CPU kernel has several ways";
  for (const auto& [targets, parts] : {std::pair{50'000, 0}, {500, 2}}) {
    const Case c{300, targets, 70'000, 3, 2, /*hubs=*/true};
    kernels::gat::Problem sizes;
    sizes.by_target.rows = c.targets;
    sizes.edges = c.edges;
    sizes.heads = c.heads;
    EXPECT_EQ(kernels::gat::scatter_parts(sizes), parts);
    const Inputs inputs(c, at::kFloat);
    const auto actual = inputs.run(c, device());
    expect_route("gat_aggregate");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, inputs.run(c, device(), at::kDouble), tolerance_for(at::kFloat));
  }
}

TEST_P(Gat, KeepsANanWithinItsRow) {
  // Rows of every length up to 40, so that each ends at another place in the kernel's runs.
  const Tensor targets = at::repeat_interleave(at::arange(41));
  const Graph graph(on_device(at::stack({at::arange(targets.numel()), targets})), targets.numel(),
                    41);
  for (const int64_t heads : {1, 2, 4, 8}) {
    const Tensor x = on_device(at::randn({targets.numel(), heads, 4}));
    const Tensor score_src = on_device(at::randn({targets.numel(), heads}));
    const auto even_rows = [&](double in_odd_rows) {
      const Tensor score_dst = at::zeros({41, heads});
      score_dst.slice(0, 1, 41, 2).fill_(in_odd_rows);
      const auto in = leaves({score_dst}, device());
      const auto results = with_gradients({gat_aggregate(x, score_src, in[0], graph)}, in);
      expect_route("gat_aggregate");
      return std::vector{results[0].slice(0, 0, 41, 2), results[1].slice(0, 0, 41, 2)};
    };
    expect_all_close(even_rows(NAN), even_rows(0), 0);
  }
}

TEST_P(Gat, FindsALayersScores) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kDouble}) {
    for (const auto& shape : {std::pair{1, 7}, {11, 3}, {2, 40}, {8, 16}}) {
      const int64_t heads = shape.first;
      const int64_t channels = shape.second;
      if (!takes(dtype)) continue;
      SCOPED_TRACE(c10::str(dtype, ' ', heads, " x ", channels));
      const std::vector<Tensor> tensors{
          at::randn({is_emulated() ? 21 : 700, heads, channels}).to(dtype),
          at::randn({1, heads, channels}).to(dtype),
          heads == 2 ? Tensor() : at::randn({1, heads, channels}).to(dtype)};
      const auto run = [&](at::ScalarType type) {
        const auto in = leaves(tensors, device(), type);
        // The projection only drops the padding, which makes its result the less to read.
        const int64_t width = heads * channels;
        const auto [features, src, dst] = detail::gat_project(
            at::pad(in[0].flatten(1), {0, 2 * width}),
            at::eye(width, 3 * width, in[0].options().requires_grad(false)), in[1], in[2]);
        return with_gradients(dst.defined() ? std::vector{src, dst} : std::vector{src}, in);
      };
      const auto actual = run(dtype);
      expect_route("gat_scores");
      const PathGuard reference(Path::Composite);
      expect_all_close(actual, run(at::kDouble), tolerance_for(dtype));
    }
  }
}

TEST_P(Gat, GivesTheValuesWorkedOutByHand) {
  // Two edges into node 0, with scores ln 1 and ln 3. Node 1 has none.
  const Graph graph(on_device(torch::tensor({{0, 1}, {0, 0}})), 2);
  const auto [out, attention] = gat_aggregate_with_attention(
      on_device(torch::tensor({8.0, 4.0}).view({2, 1, 1})),
      on_device(torch::tensor({1.0, 3.0}).log().view({2, 1})), on_device(at::zeros({2, 1})), graph,
      {.edge_weight = on_device(torch::tensor({1.0, 2.0}))});
  expect_route("gat_aggregate");
  EXPECT_TRUE(close(out.flatten(), torch::tensor({0.25 * 8 + 0.75 * 2 * 4, 0.0})));
  EXPECT_TRUE(close(attention.flatten(), torch::tensor({0.25, 0.75})));
}

TEST_P(Gat, RepeatsBitForBitOnAnyNumberOfThreads) {
  if (GetParam().path == Path::Composite) GTEST_SKIP() << "keeps only LibTorch's guarantees";
  const int64_t size = is_emulated() ? 1 : 140;
  const Case c{60 * size, 60 * size, 1000 * size, 4, 16, true, true, true, 0.2};
  const Inputs inputs(c, at::kFloat);
  const ThreadCount one(1);
  const auto alone = inputs.run(c, device());
  const ThreadCount three(3);
  emulator::options().reverse ^= true;  // Exposes sums that depend on the order of blocks.
  expect_all_close(inputs.run(c, device()), alone, 0);
}

TEST_P(Gat, AHalfPrecisionStarSumsToOne) {
  constexpr int64_t kLeaves = 70'000;
  const Graph star(on_device(at::stack({at::arange(kLeaves), at::zeros(kLeaves, at::kLong)})),
                   kLeaves, 1);
  const auto ones = [](at::IntArrayRef shape) { return on_device(at::ones(shape, at::kHalf)); };
  const Tensor out = gat_aggregate(ones({kLeaves, 1, 2}), ones({kLeaves, 1}), ones({1, 1}), star);
  expect_route("gat_aggregate");
  EXPECT_TRUE(close(out, at::ones({1, 1, 2}), 0));
}

TEST_P(Gat, CarriesEveryHalfPrecisionValueUnchanged) {
  for (const auto dtype : {at::kHalf, at::kBFloat16}) {
    for (const int64_t channels : {2, 4, 8, 64}) {
      const Tensor bits = at::arange(-32768, 32768, is_emulated() ? 64 : 1, at::kShort);
      const Tensor x = bits.view(dtype).view({-1, 1, channels});
      const Graph loops(on_device(at::arange(x.size(0)).repeat({2, 1})), x.size(0));
      const Tensor scores = on_device(at::zeros({x.size(0), 1}));
      const Tensor out = gat_aggregate(on_device(x), scores, scores, loops).cpu();
      EXPECT_TRUE(out.eq(x).logical_or(out.isnan().logical_and(x.isnan())).all().item<bool>());
    }
  }
}

TEST_P(Gat, MaskedEdgesGiveZerosAndFiniteGradients) {
  const Case c{.edge_terms = true};
  Inputs inputs(c, at::kFloat);
  inputs.tensors[3].masked_fill_(inputs.edges[1].lt(10).unsqueeze(1), -INFINITY);
  const auto results = inputs.run(c, device());
  EXPECT_TRUE(close(results[0].slice(0, 0, 10), at::zeros({10, c.heads, c.channels}), 0));
  for (const Tensor& result : results) EXPECT_TRUE(result.isfinite().all().item<bool>());
}

TEST_P(Gat, NaNScoresReachTheOutput) {
  const Case c;
  Inputs inputs(c, at::kFloat);
  inputs.tensors[1][inputs.edges[0][0].item<int64_t>()].fill_(NAN);
  EXPECT_TRUE(
      inputs.run(c, device())[0][inputs.edges[1][0].item<int64_t>()].isnan().all().item<bool>());
}

TEST_P(Gat, DropoutIsUnbiasedUncorrelatedAndFresh) {
  constexpr int64_t kEdges = 4000;
  const Graph graph(on_device(at::zeros({2, kEdges}, at::kLong)), 1);
  const Tensor zeros = on_device(at::zeros({1, 8}));
  const auto draw = [&] {
    return std::get<1>(gat_aggregate_with_attention(zeros.unsqueeze(2), zeros, zeros, graph,
                                                    {.dropout_p = 0.3})) *
           kEdges;
  };
  const Tensor first = draw();
  EXPECT_NEAR(first.eq(0).to(at::kFloat).mean().item<double>(), 0.3, 0.01);
  EXPECT_NEAR(first.mean().item<double>(), 1, 0.015);
  // Between heads, between neighbouring edges and between calls.
  const Tensor correlation = at::cat({first, first.roll(1, 0), draw()}, 1).t().corrcoef().cpu();
  EXPECT_TRUE(close(correlation, at::eye(24), 0.07));
}

TEST_P(Gat, TakesFeaturesAtAnyAlignment) {
  const Inputs inputs({}, at::kFloat);
  const auto t = leaves(inputs.tensors, device());
  const Tensor shifted = at::constant_pad_nd(t[0].flatten(), {1, 0}).slice(0, 1).view_as(t[0]);
  const Graph graph(on_device(inputs.edges), 30);
  EXPECT_TRUE(
      close(gat_aggregate(shifted, t[1], t[2], graph), gat_aggregate(t[0], t[1], t[2], graph), 0));
}

TEST(GatArguments, BadEdgesAreNamedWithTheirPosition) {
  EXPECT_ERROR(Graph(torch::tensor({{0, 1, 2}, {1, 5, 0}}), 5), "edge_index[1][1] is 5");
  EXPECT_ERROR(Graph(torch::tensor({{0, 1, -3}, {1, 1, 0}}), 5), "edge_index[0][2] is -3");
  EXPECT_ERROR(Graph(torch::tensor({{2}, {2}}), 3, 2), "< 2, the number of target nodes");
  EXPECT_ERROR(Graph(at::zeros({7, 2}, at::kLong), 5), "has shape [7, 2]; expected [2, E]");
  EXPECT_ERROR(Graph(at::zeros({2, 7}), 5), "has type Float");
  EXPECT_ERROR(Graph(at::zeros({2, 0}, at::kLong), -1), "the node count is -1");
  EXPECT_ERROR(Graph(Tensor(), 1), "must be a dense tensor");
}

TEST(GatArguments, BadTensorsAreNamed) {
  const Graph graph(at::randint(4, {2, 5}, at::kLong), 4);
  const Tensor x = at::ones({4, 2, 3});
  const Tensor s = at::ones({4, 2});
  EXPECT_ERROR(
      gat_aggregate(x, s, s, graph, {.edge_weight = at::ones({5, 3})}),
      "gat_aggregate: edge_weight has shape [5, 3]; expected [5] or [5, 1], one value per edge");
  EXPECT_ERROR(gat_aggregate(x, s, s, graph, {.edge_score = at::ones({5})}),
               "edge_score has shape [5]");
  EXPECT_ERROR(gat_aggregate(at::ones({3, 2, 3}), s, s, graph), "x has shape [3, 2, 3]");
  EXPECT_ERROR(gat_aggregate(s, s, s, graph), "[sources, heads, channels]");
  EXPECT_ERROR(gat_aggregate(x, s, at::ones({5, 2}), graph), "score_dst has shape [5, 2]");
  EXPECT_ERROR(gat_aggregate(x.to(at::kInt), s, s, graph), "x has type Int");
  EXPECT_ERROR(gat_aggregate(x, s.to(at::kDouble), s, graph), "score_src has type Double");
  EXPECT_ERROR(gat_aggregate(x, s.to(at::kMeta), s, graph), "score_src is on meta");
  EXPECT_ERROR(gat_aggregate(x, s, s, graph, {.dropout_p = 1.5}), "dropout_p is 1.5");
}

TEST(GatArguments, Int32EdgesAndColumnWeightsChangeNothing) {
  const Inputs in({.edge_terms = true}, at::kFloat);
  const auto run = [&](const Tensor& edges, const Tensor& weight) {
    const auto t = leaves({in.tensors[0], in.tensors[1], in.tensors[2], weight}, at::kCPU);
    auto all = with_gradients(
        {gat_aggregate(t[0], t[1], t[2], Graph(edges, 30), {.edge_weight = t[3]})}, t);
    all.back() = all.back().flatten();
    return all;
  };
  expect_all_close(run(in.edges.to(at::kInt), in.tensors[4].unsqueeze(1)),
                   run(in.edges, in.tensors[4]), 0);
}

TEST(GatPaths, TheKernelIsTheDefaultAndAnImpossiblePathThrows) {
  const Inputs inputs({}, at::kFloat);
  std::ignore = inputs.run({}, at::kCPU);
  EXPECT_EQ(last_path().path, Path::CpuKernel);
  const PathGuard guard(Path::GpuKernel);
  EXPECT_ERROR(inputs.run({}, at::kCPU), "the gpu path was forced, but");
}

TEST(Graph, KeepsItsOwnEdgesAndOneLoopPerNode) {
  const Tensor edges = torch::tensor({{0, 1, 1, 2}, {1, 1, 1, 0}});
  const Graph graph(edges, 3);
  edges.fill_(99);
  EXPECT_TRUE(graph.with_self_loops().edge_index().equal(
      torch::tensor({{0, 2, 0, 1, 2}, {1, 0, 0, 1, 2}})));
  EXPECT_TRUE(graph.without_loop_rows(at::arange(4)).equal(torch::tensor({0, 3})));
  EXPECT_EQ(&graph.with_self_loops().plan(), &graph.with_self_loops().plan());
}

}  // namespace
}  // namespace hearth::testing
