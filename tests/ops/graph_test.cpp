// A graph and a GAT layer on a GPU: the plan, the host's waits and the layer's launches.
#include <hearth/nn/gat_conv.hpp>
#include <hearth/runtime/autocast.hpp>

#include "emulator/device.hpp"
#include "support/paths.hpp"
#include "support/waits.hpp"

namespace hearth::testing {
namespace {

using ::testing::ElementsAre;

constexpr int64_t kNodes = 12;

/// An emulated card, unless the tests have a real one.
std::unique_ptr<emulator::ScopedCard> enter_gpu() {
  if (test_device().is_cuda()) return nullptr;
  return std::make_unique<emulator::ScopedCard>(*emulator::cards().front());
}

/// With loops, a hub on each side, a node that its added loop makes a hub, and one that is a hub
/// only by its own loops.
Tensor awkward_edges() {
  const auto repeated = [](int64_t source, int64_t target, int64_t count) {
    return torch::tensor({{source}, {target}}).repeat({1, count});
  };
  const Tensor edges = at::cat({repeated(0, 1, 600), repeated(2, 3, 256), repeated(4, 4, 300),
                                at::randint(5, kNodes, {2, 50}, at::kLong)},
                               1);
  return edges.index_select(1, at::randperm(edges.size(1), at::kLong));
}

Tensor few_edges() { return at::randint(kNodes, {2, 30}, at::kLong); }

TEST(GraphOnAGpu, IsPlannedAsOnTheHost) {
  for (const Tensor& edges :
       {awkward_edges(), few_edges().to(at::kInt), at::zeros({2, 0}, at::kLong)}) {
    const auto plans = [&](const Graph& graph, const Graph& bipartite) {
      std::vector<Tensor> all{graph.without_loop_rows(graph.edge_index()[0])};
      for (const Graph& each : {graph, graph.with_self_loops(), bipartite})
        std::ranges::copy(each.plan(), std::back_inserter(all));
      return all;
    };
    const auto expected = plans(Graph(edges, kNodes), Graph(edges, kNodes + 3, kNodes));
    const auto gpu = enter_gpu();
    const Tensor there = edges.to(test_device());
    expect_all_close(plans(Graph(there, kNodes), Graph(there, kNodes + 3, kNodes)), expected, 0);
  }
}

TEST(GraphOnAGpu, NamesBadEdges) {
  const auto gpu = enter_gpu();
  const Tensor edges = torch::tensor({{0, 1, 2}, {1, 5, 0}}).to(test_device());
  EXPECT_ERROR(Graph(edges, 5), "edge_index[1][1] is 5");
  EXPECT_ERROR(Graph(edges, 2, 6), "edge_index[0][2] is 2");
  EXPECT_ERROR(Graph(-edges, 6), "edge_index[0][1] is -1");
  EXPECT_ERROR(Graph(edges, 0), "edge_index[0][0] is 0");
}

TEST(GraphOnAGpu, IsNotPlannedDuringACapture) {
  const emulator::ScopedCard card(*emulator::cards().front());
  const Graph graph(few_edges(), kNodes);
  emulator::options().capturing = true;
  EXPECT_ERROR(graph.plan(), "run a step before it");
  emulator::options().capturing = false;
  EXPECT_FALSE(graph.plan().empty());
}

/// A layer whose first-use checks are over.
class LayerOnAGpu : public ::testing::Test {
 protected:
  LayerOnAGpu() {
    conv->to(test_device());
    step(few_edges().to(test_device()));
  }

  void step(const nn::Edges& edges, const Tensor& weight = {}) {
    conv(x, edges, Tensor(), weight).sum().backward();
    EXPECT_EQ(last_path().path, Path::GpuKernel);
  }

  std::unique_ptr<emulator::ScopedCard> gpu = enter_gpu();
  nn::GATConv conv{nn::GATConvOptions(6, 8).heads(2).dropout(0.5)};
  Tensor x = at::randn({kNodes, 6}, test_device());
};

TEST_F(LayerOnAGpu, ANewGraphCostsOneWaitAndOneSort) {
  for (const bool plain : {false, true}) {
    for (const Tensor& on_host : {few_edges(), few_edges(), awkward_edges()}) {
      const Tensor edges = on_host.to(test_device());
      const Tensor weight = at::ones({edges.size(1)}, test_device());
      const HostWaits waits;
      step(plain ? nn::Edges(edges) : Graph(edges, kNodes), weight);
      EXPECT_THAT(waits.names(), ElementsAre("hearth::read_on_host"));
      EXPECT_EQ(waits.calls("aten::sort"), 1);
    }
  }
}

TEST_F(LayerOnAGpu, EdgesWrittenIntoOneTensorCostOneWait) {
  const Tensor edges = few_edges().to(test_device());
  step(edges);
  edges.copy_(few_edges());
  const HostWaits waits;
  step(edges);
  EXPECT_EQ(waits.count(), 1);
  EXPECT_EQ(waits.calls("aten::sort"), 1);
}

TEST_F(LayerOnAGpu, KnownEdgesAreNotPlannedAgain) {
  const Tensor edges = awkward_edges().to(test_device());
  const Graph graph(edges, kNodes);
  step(graph);
  step(edges);
  for (const auto& [again, count] :
       {std::pair<nn::Edges, int>{graph, 0}, {edges, 1}, {edges.clone(), 1}}) {
    const HostWaits waits;
    step(again);
    EXPECT_EQ(waits.count(), count);
    EXPECT_EQ(waits.calls("aten::sort"), 0);
  }
}

TEST_F(LayerOnAGpu, ForwardIsOneProductAndTwoOps) {
  const Graph graph(few_edges().to(test_device()), kNodes);
  const AutocastGuard autocast(test_device().type(), Precision::FP16);
  conv(x, graph);
  const HostWaits seen;
  EXPECT_EQ(conv(x, graph).scalar_type(), at::kHalf);
  EXPECT_EQ(seen.calls("hearth::_gat_scores_forward"), 1 + 1);  // Above and below autograd.
  EXPECT_EQ(seen.calls("aten::mm"), 1 + 1);                     // Above and below autocast.
  for (const char* extra : {"aten::eye", "aten::mul", "aten::bmm", "aten::cat"})
    EXPECT_EQ(seen.calls(extra), 0) << extra;
}

TEST_F(LayerOnAGpu, EachReaderOfAPlanRecordsItsStream) {
  const Graph graph(few_edges().to(test_device()), kNodes);
  const auto in = leaves({at::ones({kNodes, 2, 8}), at::ones({kNodes, 2})}, test_device());
  gat_aggregate(in[0], in[1], in[1], graph);
  for (const auto& [path, readers] : {std::pair{Path::GpuKernel, 2}, {Path::Composite, 1}}) {
    const PathGuard guard(path);
    const HostWaits seen;
    gat_aggregate(in[0], in[1], in[1], graph).sum().backward();
    EXPECT_EQ(seen.calls("hearth::record_stream"), readers);
  }
}

}  // namespace
}  // namespace hearth::testing
