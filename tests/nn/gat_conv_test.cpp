// Agreement with PyG is in parity/test_gat.py. These are the cases where Hearth differs or adds.
#include <hearth/nn/gat_conv.hpp>
#include <hearth/runtime/autocast.hpp>
#include <torch/csrc/autograd/autograd.h>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

using nn::GATConv;
using nn::GATConvOptions;

Tensor random_edges(int64_t nodes, int64_t edges) {
  return at::randint(nodes, {2, edges}, at::kLong);
}

/// One channel and one head, with W = 1 and equal attention.
GATConv averaging_layer(const GATConvOptions& options = {1, 1}) {
  GATConv conv(options);
  for (const auto& parameter : conv->named_parameters()) {
    parameter.value().data().fill_(parameter.key().starts_with("lin") ? 1 : 0);
  }
  return conv;
}

TEST(GATConv, NodesWithoutEdgesGetTheBiasAndZeroGradients) {
  for (const int64_t nodes : {3, 0}) {
    GATConv conv(GATConvOptions(4, 2).heads(2).add_self_loops(false).edge_dim(3));
    conv->bias.data().normal_();
    const Tensor x = at::randn({nodes, 4}).requires_grad_();
    const Tensor out = conv(x, at::zeros({2, 0}, at::kLong), at::zeros({0, 3}));
    EXPECT_TRUE(close(out, conv->bias.expand({nodes, 4}), 0));
    out.sum().backward();
    EXPECT_TRUE(close(x.grad(), at::zeros_like(x), 0));
    for (const auto& p : conv->named_parameters()) {
      const Tensor expected = at::full_like(p.value(), p.key() == "bias" ? nodes : 0);
      EXPECT_TRUE(close(p.value().grad(), expected, 0)) << p.key();
    }
  }
}

TEST(GATConv, BipartiteInputGetsNoLoops) {
  const std::pair x{torch::tensor({{10.0}, {20.0}}), at::zeros({3, 1})};
  const Tensor edges = torch::tensor({{0}, {1}});
  const Tensor expected = torch::tensor({{0.0}, {10.0}, {0.0}});
  EXPECT_TRUE(close(averaging_layer()(x, edges), expected));
  EXPECT_TRUE(close(averaging_layer({{1, 1}, 1})(x, Graph(edges, 2, 3)), expected));
  EXPECT_TRUE(close(averaging_layer()(std::pair(x.first, Tensor()), Graph(edges, 2, 3)), expected));
}

TEST(GATConv, ReturnsAttentionWithOneLoopPerNode) {
  const auto result = averaging_layer()->forward_with_attention(
      torch::tensor({{2.0}, {4.0}}), torch::tensor({{1, 0, 1}, {1, 1, 1}}));
  EXPECT_TRUE(result.edge_index.equal(torch::tensor({{0, 0, 1}, {1, 0, 1}})));
  EXPECT_TRUE(close(result.attention, torch::tensor({{0.5}, {1.0}, {0.5}})));
  EXPECT_TRUE(close(result.out, torch::tensor({{2.0}, {3.0}})));
}

TEST(GATConv, TakesWeightsWithoutAnEmptyTensorBeforeThem) {
  GATConv conv(3, 2);
  const Tensor x = at::randn({5, 3});
  const Tensor edges = torch::tensor({{0, 1, 2}, {1, 2, 4}});
  const Tensor weight = torch::tensor({2.0, 3.0, 4.0});
  const Tensor expected = conv(x, edges, Tensor(), weight);
  EXPECT_FALSE(close(conv(x, edges), expected));
  EXPECT_TRUE(close(conv->forward_weighted(x, edges, weight), expected));
  EXPECT_TRUE(close(conv->forward_weighted(x, Graph(edges, 5), weight), expected));
}

TEST(GATConv, EdgeWeightsScaleMessagesAndLoopsWeighOne) {
  GATConv conv = averaging_layer();
  const Tensor x = torch::tensor({{2.0}, {4.0}});
  const Tensor edges = torch::tensor({{1, 0}, {1, 1}});
  const Tensor weight = torch::tensor({100.0, 3.0});
  const Tensor expected = torch::tensor({{2.0}, {(3 * 2 + 4) / 2.0}});
  EXPECT_TRUE(close(conv(x, edges, Tensor(), weight), expected));
  EXPECT_TRUE(close(conv(x, edges, Tensor(), weight.unsqueeze(1)), expected));
  EXPECT_ERROR(conv(x, edges, Tensor(), weight.unsqueeze(0)), "edge_weight has shape [1, 2]");
}

TEST(GATConv, AveragedHeadsHaveOneBiasPerChannel) {
  GATConv conv(GATConvOptions(4, 3).heads(5).concat(false));
  EXPECT_EQ(conv->bias.sizes(), at::IntArrayRef({3}));
  EXPECT_EQ(conv(at::randn({6, 4}), random_edges(6, 9)).sizes(), at::IntArrayRef({6, 3}));
}

TEST(GATConv, EveryParameterGetsAGradient) {
  for (auto options : {GATConvOptions(4, 3), GATConvOptions({4, 4}, 3)}) {
    GATConv conv(options.heads(2).edge_dim(2).residual(true));
    conv(at::randn({9, 4}), random_edges(9, 60), at::randn({60, 2})).square().sum().backward();
    for (const auto& p : conv->named_parameters()) {
      ASSERT_TRUE(p.value().grad().defined()) << p.key();
      EXPECT_GT(p.value().grad().norm().item<double>(), 0) << p.key();
    }
  }
}

TEST(GATConv, RefusesWhatDoesNotFit) {
  GATConv conv(4, 3);
  const Tensor edges = random_edges(6, 9);
  EXPECT_ERROR(conv(at::ones({6, 4}), edges, at::ones({9, 2})), "built without edge_dim");
  EXPECT_ERROR(conv(at::ones({6, 5}), edges), "have shape [6, 5]; expected [6, 4]");
  EXPECT_ERROR(conv(at::ones({7, 4}), Graph(edges, 6)), "have shape [7, 4]; expected [6, 4]");
  EXPECT_ERROR(GATConv(GATConvOptions(4, 3).edge_dim(2))(at::ones({6, 4}), edges, at::ones({9, 3})),
               "edge_attr has shape [9, 3]; expected [9, 2]");
  EXPECT_ERROR(GATConv(GATConvOptions(4, 3).heads(0)), "heads is 0");
  EXPECT_ERROR(GATConv(GATConvOptions(4, 3).dropout(2)), "dropout is 2");
}

TEST(GATConv, SparseFeaturesEqualDenseOnes) {
  GATConv conv(GATConvOptions(40, 35).heads(2).residual(true));
  const Tensor x = at::randn({20, 40}) * at::rand({20, 40}).lt(0.1);
  const Graph graph(random_edges(20, 70), 20);
  const auto expected = with_gradients({conv(x, graph)}, conv->parameters());
  for (const Tensor& sparse : {x.to_sparse(), x.to_sparse_csr(), x.t().to_sparse().t()}) {
    expect_all_close(with_gradients({conv(sparse, graph)}, conv->parameters()), expected, 1e-5);
  }
}

TEST(GATConv, SparseFeaturesHaveSecondDerivativesAndCheckedIndices) {
  GATConv conv(6, 4);
  const Tensor x = at::randn({5, 6}).relu();
  const Graph graph(random_edges(5, 12), 5);
  const auto second = [&](const Tensor& input) {
    const Tensor loss = conv(input, graph).square().sum();
    const auto first = torch::autograd::grad({loss}, conv->parameters(), {}, true, true);
    const Tensor total = at::flatten_dense_tensors(first).square().sum();
    return at::flatten_dense_tensors(torch::autograd::grad({total}, conv->parameters()));
  };
  expect_all_close({second(x.to_sparse())}, {second(x)}, 1e-5);
  const Tensor outside = at::_sparse_coo_tensor_unsafe(at::full({2, 1}, 5, at::kLong),
                                                       at::ones({1}), {5, 6}, at::kSparse);
  EXPECT_ERROR(conv(outside, graph), "entry 0 of the sparse features lies outside");
}

class GatLayer : public OnEveryPath {};
RUN_ON_EVERY_PATH(GatLayer);

TEST_P(GatLayer, ManyNodesMatchFloat64) {
  const int64_t nodes = is_emulated() ? 100 : 1700;
  for (const int64_t heads : {2, 8}) {
    GATConv conv(GATConvOptions(48, 8).heads(heads));
    const Graph graph(random_edges(nodes, 4000).to(device()), nodes);
    const Tensor x = at::randn({nodes, 48});
    const auto run = [&](at::ScalarType dtype) {
      conv->to(device(), dtype);
      auto inputs = conv->parameters();
      inputs.push_back(leaves({x}, device(), dtype)[0]);
      return with_gradients({conv(inputs.back(), graph)}, inputs);
    };
    const auto actual = run(at::kFloat);
    expect_route("gat_aggregate");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, run(at::kDouble), 1e-4);
  }
}

TEST_P(GatLayer, BipartiteInputWithEdgeFeaturesMatchesFloat64) {
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    // A slope of 1, since a score that rounds across the kink would change the gradients.
    GATConv conv(GATConvOptions({9, 6}, 5).heads(3).edge_dim(8).negative_slope(1));
    conv->to(device(), dtype);
    const Graph graph(random_edges(19, 70).to(device()), 37, 19);
    const std::vector features{at::randn({37, 9}).to(dtype), at::randn({19, 6}).to(dtype),
                               at::randn({70, 8}).to(dtype)};
    const auto run = [&](at::ScalarType as) {
      conv->to(as);
      auto in = leaves(features, device(), as);
      const Tensor out = conv(std::pair(in[0], in[1]), graph, in[2]);
      std::ranges::copy(conv->parameters(), std::back_inserter(in));
      return with_gradients({out}, in);
    };
    const auto actual = run(dtype);
    expect_route("gat_aggregate");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, run(at::kDouble), 2 * tolerance_for(dtype));
  }
}

TEST_P(GatLayer, HasSecondDerivatives) {
  for (const auto& options : {GATConvOptions(6, 4), GATConvOptions({6, 6}, 4)}) {
    GATConv conv(options);
    conv->to(device());
    const Tensor x = at::randn({5, 6}, device());
    const Graph graph(random_edges(5, 12).to(device()), 5);
    const auto second = [&] {
      const Tensor loss = conv(x, graph).square().sum();
      const auto first = torch::autograd::grad({loss}, conv->parameters(), {}, true, true);
      return torch::autograd::grad({at::flatten_dense_tensors(first).square().sum()},
                                   conv->parameters());
    };
    const auto actual = second();
    expect_route("gat_aggregate");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, second(), 1e-4);
  }
}

TEST(GATConv, NoticesEdgesThatChangeInPlace) {
  GATConv conv(4, 3);
  const Tensor x = at::randn({6, 4});
  const Tensor edges = torch::tensor({{0, 1}, {2, 3}});
  const Tensor before = conv(x, edges);
  edges.mutable_data_ptr<int64_t>()[0] = 5;
  EXPECT_FALSE(close(conv(x, edges), before));
  EXPECT_TRUE(close(conv(x, edges), conv(x, Graph(edges, 6)), 0));
}

TEST(GATConv, DropsOnlyInTraining) {
  GATConv conv(GATConvOptions(4, 3).dropout(0.5));
  const Tensor x = at::randn({20, 4});
  const Graph graph(random_edges(20, 70), 20);
  EXPECT_FALSE(close(conv(x, graph), conv(x, graph)));
  conv->eval();
  EXPECT_TRUE(close(conv(x, graph), conv(x, graph), 0));
}

TEST(GATConv, TrainsAfterInferenceClonesAndAllowsInPlaceActivations) {
  GATConv conv(GATConvOptions(4, 3).bias(false));
  const Tensor x = at::randn({20, 4});
  const Graph graph(random_edges(20, 70), 20);
  {
    const c10::InferenceMode inference;
    conv(x, graph);
  }
  for (const Path path : {Path::CpuKernel, Path::Composite}) {
    const PathGuard guard(path);
    EXPECT_NO_THROW(conv(x, graph).relu_().sum().backward());
  }
  const auto copy = std::dynamic_pointer_cast<nn::GATConvImpl>(conv->clone());
  EXPECT_TRUE(close(copy->forward(x, graph), conv(x, graph), 0));
  EXPECT_FALSE(copy->att_src.is_same(conv->att_src));
}

TEST(GATConv, RunsInHalfPrecisionUnderAutocast) {
  GATConv conv(GATConvOptions(16, 8).heads(2).edge_dim(2).residual(true));
  const Tensor x = at::randn({20, 16});
  const Tensor attr = at::randn({70, 2});
  const Graph graph(random_edges(20, 70), 20);
  const auto expected = with_gradients({conv(x, graph, attr)}, conv->parameters());
  for (const Tensor& input : {x, x.to_sparse()}) {
    Tensor out;
    {
      const AutocastGuard autocast(at::kCPU, Precision::FP16);
      out = conv(input, graph, attr);
    }
    EXPECT_EQ(out.scalar_type(), at::kHalf);
    expect_all_close(with_gradients({out}, conv->parameters()), expected, 2e-2);
  }
}

}  // namespace
}  // namespace hearth::testing
