// Blocks, the neighbour sampler and batches of small graphs, with the five layers on them.
#include <ATen/Parallel.h>
#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/gatv2_conv.hpp>
#include <hearth/nn/gcn_conv.hpp>
#include <hearth/nn/sage_conv.hpp>
#include <hearth/nn/transformer_conv.hpp>
#include <hearth/ops/graph_batch.hpp>
#include <hearth/train/loading.hpp>
#include <hearth/train/neighbor_sampler.hpp>

#include <set>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

constexpr int64_t kNodes = 300;
constexpr int64_t kChannels = 6;

/// With loops, repeated edges, a hub, and a node 0 that no edge reaches.
Graph skewed_graph() {
  at::manual_seed(0);
  const Tensor edges = at::stack(
      {at::randint(kNodes, {3000}, at::kLong), at::randint(1, kNodes, {3000}, at::kLong)});
  edges[1].slice(0, 0, 900, 3).fill_(5);
  edges.slice(1, 1000, 1010).fill_(7);
  return {edges, kNodes};
}

Tensor ids(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }

std::set<int64_t> set_of(const Tensor& values) {
  const Tensor flat = values.contiguous();
  return {flat.const_data_ptr<int64_t>(), flat.const_data_ptr<int64_t>() + flat.numel()};
}

bool same(const SampledBatch& a, const SampledBatch& b) {
  return a.nodes.equal(b.nodes) &&
         a.blocks.front().edge_index().equal(b.blocks.front().edge_index());
}

template <class F>
void for_each_layer(const F& body) {
  body(nn::GATConv(nn::GATConvOptions(kChannels, 3).heads(2)));
  body(nn::GATv2Conv(nn::GATv2ConvOptions(kChannels, 3).heads(2).share_weights(true)));
  body(nn::TransformerConv(nn::TransformerConvOptions(kChannels, 3).heads(2)));
  body(nn::SAGEConv(kChannels, kChannels));
  body(nn::GCNConv(kChannels, kChannels));
}

TEST(Block, HasLoopsForItsTargetsAlone) {
  const Graph block = Graph::block(torch::tensor({{3, 1, 2}, {0, 1, 1}}), 4, 2);
  EXPECT_TRUE(block.is_block() && !block.is_bipartite());
  EXPECT_TRUE(
      block.with_self_loops().edge_index().equal(torch::tensor({{3, 2, 0, 1}, {0, 1, 0, 1}})));
  EXPECT_TRUE(block.in_degrees().equal(ids({1, 2})));
  EXPECT_ERROR(Graph::block(block.edge_index(), 4, 5), "num_dst is 5; expected at most 4");
  EXPECT_ERROR(Graph::block(block.edge_index(), 4, 1), "edge_index[1][1] is 1");
}

TEST(Block, IsPlannedOnAGpuAsOnTheHost) {
  // Node 2 is no target and sends as many edges as a piece holds. A loop would make it a hub.
  const Tensor edges = at::stack({at::full({256}, 2, at::kLong), at::zeros({256}, at::kLong)});
  const std::vector<Tensor> expected = Graph::block(edges, 3, 2).with_self_loops().plan();
  const Route card = gpu_routes().front();
  const auto entered = card.enter();
  expect_all_close(Graph::block(edges, 3, 2).with_self_loops().plan(), expected, 0);
}

TEST(Block, TakesItsPlansToAnotherDevice) {
  const SampledBatch batch =
      sample_neighbors(skewed_graph(), ids({5, 7}), {.fanout = {4, 4}, .plan_self_loops = true}, 0);
  // Nothing can be planned on this device, which holds no values.
  const Graph moved = batch.to(at::kMeta).blocks.front().with_self_loops();
  EXPECT_TRUE(moved.is_block());
  EXPECT_TRUE(moved.plan().front().is_meta());
  EXPECT_EQ(moved.num_edges(), batch.blocks.front().with_self_loops().num_edges());
}

TEST(Sampler, DrawsDistinctEdgesOfTheGraphAndTrimsEachLayer) {
  const Graph graph = skewed_graph();
  const std::vector<int64_t> fanout{12, 3, 2};
  const SampledBatch batch =
      sample_neighbors(graph, ids({5, 0, 7, 99}), {.fanout = fanout, .with_edge_ids = true}, 1);
  EXPECT_TRUE(batch.seed_nodes().equal(ids({5, 0, 7, 99})));
  EXPECT_EQ(set_of(batch.nodes).size(), batch.nodes.numel());
  EXPECT_EQ(set_of(batch.edge_ids).size(), batch.edge_ids.numel());
  ASSERT_EQ(batch.blocks.size(), fanout.size());
  int64_t targets = 4;
  int64_t drawn_before = 0;
  for (size_t hop = 0; hop < fanout.size(); ++hop) {
    const Graph& block = batch.blocks[fanout.size() - 1 - hop];
    ASSERT_EQ(block.num_dst(), targets);
    const Tensor in_graph =
        graph.edge_index().index_select(1, batch.edge_ids.narrow(0, 0, block.num_edges()));
    EXPECT_TRUE(batch.nodes.index({block.edge_index()}).equal(in_graph));
    const Tensor degrees = graph.in_degrees().index({batch.nodes.slice(0, drawn_before, targets)});
    EXPECT_TRUE(block.in_degrees().slice(0, drawn_before).equal(degrees.clamp_max(fanout[hop])));
    EXPECT_EQ(set_of(at::cat({block.edge_index()[0], at::arange(targets, at::kLong)})).size(),
              block.num_src());
    drawn_before = std::exchange(targets, block.num_src());
  }
  EXPECT_EQ(targets, batch.nodes.numel());
}

TEST(Sampler, MakesEverySetOfNeighboursEquallyLikely) {
  // Each of many targets has the same five sources, of which two make one of ten sets.
  constexpr int64_t kTargets = 20'000;
  const Tensor edges = at::arange(5 * kTargets, at::kLong);
  const Graph graph(at::stack({edges % 5, edges.floor_divide(5)}), kTargets);
  const auto sets = [&](uint64_t seed) {
    const SampledBatch batch =
        sample_neighbors(graph, at::arange(kTargets, at::kLong), {.fanout = {2}}, seed);
    return at::pow(2, batch.blocks[0].edge_index()[0]).view({kTargets, 2}).sum(1);
  };
  const Tensor counts = sets(3).bincount();
  const Tensor seen = counts.masked_select(counts > 0).to(at::kDouble);
  ASSERT_EQ(seen.numel(), 10);
  constexpr double kChiSquareLimit = 27.9;  // 9 degrees of freedom, one chance in a thousand
  EXPECT_LT(((seen - kTargets / 10).square().sum() / (kTargets / 10)).item<double>(),
            kChiSquareLimit);
  // Neither the next seed nor the next node repeats a draw more often than chance does.
  EXPECT_NEAR(sets(3).eq(sets(4)).to(at::kDouble).mean().item<double>(), 0.1, 0.01);
  EXPECT_NEAR(sets(3).roll(-1).eq(sets(4)).to(at::kDouble).mean().item<double>(), 0.1, 0.01);
}

TEST(Sampler, DependsOnTheSeedAndTheStepAlone) {
  const Graph graph = skewed_graph();
  const auto sampler = [&](uint64_t seed) {
    return NeighborSampler(graph, at::arange(kNodes, at::kLong), {.fanout = {3, 3}},
                           {.global_batch_size = kNodes, .shuffle = false, .seed = seed});
  };
  at::set_num_threads(1);
  const SampledBatch expected = sampler(1).sample(7);
  at::set_num_threads(3);
  at::manual_seed(99);
  const NeighborSampler used = sampler(1);
  EXPECT_FALSE(same(used.sample(8), expected));
  EXPECT_TRUE(same(used.sample(7), expected));
  EXPECT_FALSE(same(sampler(2).sample(7), expected));
}

TEST(Sampler, GivesEachSeedNodeToOneRankInAnEpoch) {
  const Graph graph = skewed_graph();
  const Tensor train = at::arange(10, 43, at::kLong);
  std::vector<Tensor> seen;
  for (int rank = 0; rank < 3; ++rank) {
    const NeighborSampler sampler(graph, train, {.fanout = {2}},
                                  {.global_batch_size = 8, .rank = rank, .world_size = 3});
    for (int64_t step = 0; step < sampler.steps_per_epoch(); ++step)
      seen.push_back(sampler.sample(step).seed_nodes());
  }
  EXPECT_TRUE(std::get<0>(at::cat(seen).sort()).equal(train));
}

TEST(Sampler, FeedsAPrefetcher) {
  const HardwareManager hw({.device = test_device().str()});
  const NeighborSampler sampler(skewed_graph(), at::arange(40, at::kLong), {.fanout = {3, 2}},
                                {.global_batch_size = 16});
  Prefetcher<SampledBatch> batches(hw, [&, step = 0]() mutable {
    return step < 4 ? std::optional(sampler.sample(step++)) : std::nullopt;
  });
  int64_t step = 0;
  for (const SampledBatch& batch : batches) {
    EXPECT_EQ(batch.blocks.back().device(), hw.device());
    EXPECT_TRUE(same(batch.to(at::kCPU), sampler.sample(step++)));
  }
  EXPECT_EQ(step, 4);
}

TEST(Sampler, NamesTheBadValue) {
  const Graph graph = skewed_graph();
  const auto sample = [&](const Tensor& seeds, const std::vector<int64_t>& fanout) {
    return NeighborSampler(graph, seeds, {.fanout = fanout}, {});
  };
  EXPECT_ERROR(sample(ids({1, 300}), {2}), "seed_nodes[1] is 300; expected 0 <= id < 300");
  EXPECT_ERROR(sample(ids({-4}), {2}), "seed_nodes[0] is -4");
  EXPECT_ERROR(sample(ids({8, 9, 8}), {2}), "seed_nodes[0] and seed_nodes[2] are both 8");
  EXPECT_ERROR(sample(ids({}), {2}), "seed_nodes is empty");
  EXPECT_ERROR(sample(at::ones({3}, at::kBool), {2}), "pass mask.nonzero()");
  EXPECT_ERROR(sample(ids({1}), {2, 0}), "fanout[1] is 0");
  EXPECT_ERROR(sample(ids({1}), {-2}), "fanout[0] is -2");
  EXPECT_ERROR(sample(ids({1}), {}), "fanout is empty");
  EXPECT_ERROR(
      sample_neighbors(Graph(graph.edge_index(), kNodes, kNodes), ids({1}), {.fanout = {1}}, 0),
      "bipartite");
}

TEST(GraphLayers, GiveTheWholeGraphsResultWhenAllNeighboursAreSampled) {
  const Graph graph = skewed_graph();
  const Tensor x = at::randn({kNodes, kChannels});
  for_each_layer([&](auto layer) {
    SCOPED_TRACE(c10::str(layer));
    for (const Tensor& seeds : {ids({7, 0, 5, 200}), ids({})}) {
      const SampledBatch batch =
          sample_neighbors(graph, seeds, {.fanout = {kAllNeighbors, kAllNeighbors}}, 0);
      Tensor hidden = x.index_select(0, batch.nodes);
      for (const Graph& block : batch.blocks) hidden = layer(hidden, block);
      expect_all_close(with_gradients({hidden}, layer->parameters()),
                       with_gradients({layer(layer(x, graph), graph).index_select(0, seeds)},
                                      layer->parameters()),
                       1e-4);
    }
  });
}

TEST(GraphLayers, SampledGcnIsUnbiased) {
  const Graph graph = skewed_graph();
  const Tensor x = at::rand({kNodes, 2}) + 1;
  const Tensor seeds = ids({5, 20, 21, 0});
  for (const bool loops : {true, false}) {
    constexpr int kDraws = 400;
    Tensor mean = at::zeros({4, 2});
    for (int seed = 0; seed < kDraws; ++seed) {
      const SampledBatch batch = sample_neighbors(graph, seeds, {.fanout = {3}}, seed);
      mean += gcn_aggregate(x.index_select(0, batch.nodes), batch.blocks[0],
                            {.add_self_loops = loops}) /
              kDraws;
    }
    EXPECT_TRUE(at::allclose(
        mean, gcn_aggregate(x, graph, {.add_self_loops = loops}).index_select(0, seeds), 0.03));
  }
}

TEST(GraphLayers, TheManualsWeightsForSampledBlocksAreUnbiased) {
  constexpr int kDraws = 400;
  const Graph graph = skewed_graph();
  const Tensor x = at::rand({kNodes, 2}) + 1;
  const Tensor normalized = at::rand({graph.num_edges()}) + 1;
  const Tensor seeds = ids({5, 20, 21, 0});
  Tensor mean = at::zeros({4, 2});
  for (int seed = 0; seed < kDraws; ++seed) {
    const auto batch = sample_neighbors(graph, seeds, {.fanout = {3}, .with_edge_ids = true}, seed);
    const Graph& block = batch.blocks[0];
    const Tensor targets = block.edge_index()[1];
    const Tensor weights = normalized.index({batch.edge_ids.slice(0, 0, block.num_edges())}) *
                           graph.in_degrees().index({batch.nodes.index({targets})}) /
                           block.in_degrees().index({targets});
    mean += neighbor_aggregate(x.index({batch.nodes}), block, {.edge_weight = weights}) / kDraws;
  }
  EXPECT_TRUE(at::allclose(
      mean, neighbor_aggregate(x, graph, {.edge_weight = normalized}).index({seeds}), 0.03));
}

TEST(GraphLayers, ACloneKeepsItsUnusedSkipFrozen) {
  const nn::TransformerConv layer(nn::TransformerConvOptions(2, 2).root_weight(false));
  EXPECT_FALSE(layer->clone()->named_parameters()["lin_skip.weight"].requires_grad());
}

TEST(GraphLayers, CanBeClonedCheckpointedAndChangedInPlace) {
  const Graph graph = skewed_graph();
  const Tensor x = at::randn({kNodes, kChannels});
  for_each_layer([&]<class Layer>(Layer layer) {
    SCOPED_TRACE(c10::str(layer));
    Layer copy(std::dynamic_pointer_cast<typename Layer::Impl>(layer->clone()));
    copy->set_checkpointing(true);
    expect_all_close(with_gradients({copy(x, graph.edge_index()).relu_()}, copy->parameters()),
                     with_gradients({layer(x, graph).relu_()}, layer->parameters()), 0);
  });
}

TEST(GraphLayers, RefuseWhatTheyWouldIgnore) {
  const Graph graph = skewed_graph();
  const Tensor x = at::randn({kNodes, kChannels});
  const Tensor attr = at::ones({graph.num_edges(), 2});
  EXPECT_ERROR(nn::GATv2Conv(kChannels, 2)(x, graph, attr),
               "GATv2Conv: edge_attr was given, but the layer was built without edge_dim");
  EXPECT_ERROR(nn::TransformerConv(nn::TransformerConvOptions(kChannels, 2).edge_dim(2))(x, graph),
               "no edge_attr was given");
  EXPECT_ERROR(nn::SAGEConv(5, 2)(x, graph),
               "SAGEConv: the source features have shape [300, 6]; expected [300, 5]");
  EXPECT_ERROR(nn::GCNConv(nn::GCNConvOptions(2, 2).normalize(false).add_self_loops(true)),
               "add_self_loops needs normalize");
  const SampledBatch batch = sample_neighbors(graph, ids({5}), {.fanout = {2}}, 0);
  EXPECT_ERROR(
      nn::GCNConv(kChannels, 2)(x.index_select(0, batch.nodes), batch.blocks[0], at::ones({2})),
      "weighted degrees");
}

std::vector<GraphData> three_graphs() {
  const auto graph = [](int64_t nodes, const Tensor& edges, int64_t label) {
    return GraphData{at::randn({nodes, kChannels}), edges, at::randn({edges.size(1), 2}),
                     at::full({}, label, at::kLong)};
  };
  return {graph(3, torch::tensor({{0, 2}, {1, 1}}), 4), graph(0, at::zeros({2, 0}, at::kLong), 5),
          graph(2, torch::tensor({{1, 0}, {0, 0}}, at::kInt), 6)};
}

TEST(GraphBatch, GivesEachGraphItsOwnResult) {
  const std::vector<GraphData> graphs = three_graphs();
  const GraphBatch batch = batch_graphs(graphs);
  EXPECT_TRUE(batch.graph.edge_index().equal(torch::tensor({{0, 2, 4, 3}, {1, 1, 3, 3}})));
  EXPECT_TRUE(batch.graph_of_node().equal(ids({0, 0, 0, 2, 2})));
  EXPECT_TRUE(batch.y.equal(ids({4, 5, 6})));
  nn::GATv2Conv layer(nn::GATv2ConvOptions(kChannels, 4).edge_dim(2));
  const Tensor together = layer(batch.x, batch.graph, batch.edge_attr);
  const Tensor sums = global_pool(together, batch, Aggregation::Sum);
  const Tensor means = global_pool(together, batch.graph_of_node(), 3, Aggregation::Mean);
  const Tensor maxima = global_pool(together, batch, Aggregation::Max);
  for (const int64_t k : {0, 2}) {
    const Tensor alone = layer(graphs[k].x, graphs[k].edge_index, graphs[k].edge_attr);
    expect_all_close({sums[k], means[k], maxima[k]}, {alone.sum(0), alone.mean(0), alone.amax(0)},
                     1e-5);
  }
  EXPECT_TRUE(close(at::stack({sums[1], means[1], maxima[1]}), at::zeros({3, 4})));
}

TEST(GraphBatch, NamesTheGraphAtFault) {
  const auto with = [](Tensor GraphData::* field, const Tensor& value) {
    std::vector<GraphData> graphs = three_graphs();
    graphs[2].*field = value;
    return batch_graphs(graphs);
  };
  EXPECT_ERROR(with(&GraphData::edge_index, torch::tensor({{1, 0}, {2, 0}})),
               "graph 2: edge_index[1][0] is 2");
  EXPECT_ERROR(with(&GraphData::edge_attr, at::ones({3, 2})),
               "graph 2: edge_attr has shape [3, 2]");
  EXPECT_ERROR(with(&GraphData::x, at::ones({2, 5})), "graph 2: x is");
  EXPECT_ERROR(with(&GraphData::y, {}), "graph 2 lacks y");
  EXPECT_ERROR(global_pool(at::ones({2, 1}), ids({0, 3}), 3, Aggregation::Sum),
               "graph_of_node[1] is 3");
}

}  // namespace
}  // namespace hearth::testing
