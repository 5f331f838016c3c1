// These hold for any number of ranks. test_ranks.py starts them on two and three.
#include <hearth/distributed/ddp.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/train/batch_size.hpp>
#include <hearth/train/sharded_sampler.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include "support/one_weight.hpp"
#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

struct Branches : torch::nn::Module {
  explicit Branches(uint64_t seed) {
    at::manual_seed(seed);
    for (const char* name : {"shared", "rare", "never"}) {
      layers.push_back(register_module(name, torch::nn::Linear(3, 3)));
    }
    register_buffer("count", at::randint(1000, {2}));
  }

  /// Only sample 0 uses the rare layer.
  Tensor loss(const Tensor& samples) {
    const Tensor x = (samples.unsqueeze(1) * at::arange(1, 4)).sin();
    Tensor total = checkpoint(layers[0], x).to(at::kFloat).square().sum();
    if (samples.eq(0).any().item<bool>()) total = total + layers[1](at::ones({3})).square().sum();
    return total / samples.numel();
  }

  [[nodiscard]] Tensor weights() const {
    return at::flatten_dense_tensors(parameters()).detach().clone();
  }

  std::vector<torch::nn::Linear> layers;
};

struct Ranks : ::testing::Test {
  ProcessGroup group{{.timeout = std::chrono::seconds(120), .bind_to_numa = true}};
  int rank = group.rank();
  int size = group.world_size();
  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
  Branches model{static_cast<uint64_t>(rank)};
  DistributedDataParallel ddp{group, model, {.bucket_bytes = 40}};
  FusedAdamW optimizer{model.parameters(), 0.05};
  // The same training in one process.
  Branches twin{0};
  FusedAdamW twin_optimizer{twin.parameters(), 0.05};

  bool alike(const Tensor& t) {
    return group.reduce(t, Reduce::Min).equal(group.reduce(t, Reduce::Max));
  }
};

TEST_F(Ranks, StartAlikeAndReduceMetrics) {
  EXPECT_TRUE(model.weights().equal(twin.weights()));
  EXPECT_TRUE(model.buffers()[0].equal(twin.buffers()[0]));
  EXPECT_EQ(group.local_rank(), rank);
  EXPECT_EQ(hw.hardware().ranks.count, size);
  group.barrier();
  EXPECT_EQ(group.reduce(rank + 1.0, Reduce::Sum), size * (size + 1) / 2);
  EXPECT_EQ(group.reduce(rank + 1.0, Reduce::Mean), (size + 1) / 2.0);
  EXPECT_EQ(group.reduce(at::tensor({rank}), Reduce::Max).item<int>(), size - 1);
  EXPECT_EQ(group.mean(rank == 0 ? 4 : NAN, rank == 0 ? 3 : 0), 4);
}

TEST_F(Ranks, EqualOneProcessOnUnevenSharesWithAccumulationAndUnusedParameters) {
  TrainStep step(hw, ddp, optimizer, {.clip_norm = 1, .accumulation_steps = 2});
  TrainStep twin_step(hw, twin, twin_optimizer, {.clip_norm = 1});
  const ShardedSampler whole(
      15, {.global_batch_size = 7});  // The last batch leaves ranks with nothing.
  const ShardedSampler shard(15, {.global_batch_size = 7, .rank = rank, .world_size = size});
  const auto exchanges = [&] { return size > 1 ? group.native()->getSequenceNumberForGroup() : 0; };
  for (int64_t i = 0; i < 7; ++i) {
    const uint64_t before = exchanges();
    StepResult result;
    for (const Tensor& part : shard.indices(i).tensor_split(2)) {
      result = step([&] { return model.loss(part); }, static_cast<double>(part.numel()));
      EXPECT_EQ(exchanges() > before, size > 1 && result.window_ended);
    }
    EXPECT_TRUE(
        close(result.grad_norm, twin_step([&] { return twin.loss(whole.indices(i)); }).grad_norm));
  }
  EXPECT_TRUE(close(model.weights(), twin.weights()));
  EXPECT_TRUE(alike(model.weights()));
}

TEST_F(Ranks, WithThreeAndFourBatchesFinishTogether) {
  for (const int64_t window : {1, 2}) {
    TrainStep step(hw, ddp, optimizer, {.accumulation_steps = window});
    TrainStep twin_step(hw, twin, twin_optimizer);
    const auto batches_of = [](int r) { return r == 1 ? 4 : 3; };
    for (int i = 0; i < batches_of(rank); ++i)
      step([&] { return model.loss(at::tensor({10 * rank + i})); });
    step.flush();
    for (int first = 0; first < 4; first += static_cast<int>(window)) {
      std::vector<int> samples;
      for (int r = 0; r < size; ++r) {
        for (int i = first; i < std::min<int64_t>(first + window, batches_of(r)); ++i)
          samples.push_back(10 * r + i);
      }
      if (!samples.empty()) twin_step([&] { return twin.loss(at::tensor(samples)); });
    }
    EXPECT_EQ(step.steps(), twin_step.steps());
    EXPECT_TRUE(close(model.weights(), twin.weights()));
  }
}

TEST_F(Ranks, AllSkipAnOverflowOnOne) {
  HardwareManager half({.device = "cpu", .precision = Precision::FP16});
  TrainStep step(half, ddp, optimizer, {.scaler = {.init_scale = 64}});
  const auto train = [&](double factor) {
    return step([&] { return model.loss(at::arange(1, 3)) * factor; });
  };
  EXPECT_TRUE(train(rank == size - 1 ? 1e30 : 1).skipped());
  EXPECT_TRUE(model.weights().equal(twin.weights()));
  EXPECT_EQ(step.scaler().get_scale(), 32);
  EXPECT_TRUE(train(rank + 1).stepped());
  EXPECT_TRUE(alike(model.weights()));
}

TEST_F(Ranks, AgreeOnTheSmallestBatchAndThenTrain) {
  TrainStep step(hw, ddp, optimizer);
  const auto loss = [&](int64_t batch) {
    TORCH_CHECK_WITH(OutOfMemoryError, batch <= (rank == size - 1 ? 32 : 64), "full");
    return model.loss(at::arange(batch));
  };
  EXPECT_EQ(find_batch_size(step, loss, {.margin = 0}).batch_size, 32);
  step([&] { return model.loss(at::tensor({rank + 1})); });
  TrainStep(hw, twin, twin_optimizer)([&] { return twin.loss(at::arange(1, size + 1)); });
  EXPECT_TRUE(close(model.weights(), twin.weights()));
}

TEST_F(Ranks, CountAnEmptyStepAndRefuseToGoOnAfterAnError) {
  TrainStep step(hw, ddp, optimizer);
  const auto fails = []() -> Tensor { throw std::out_of_range("a bad batch"); };
  EXPECT_FALSE(step(fails, 0).stepped());
  EXPECT_EQ(step.steps(), 1);
  EXPECT_THROW(step(fails), std::out_of_range);
  EXPECT_THAT(error_of([&] { group.barrier(); }),
              HasSubstr(size > 1 ? "out of step" : "nothing was thrown"));
}

TEST_F(Ranks, AverageSparseGradients) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 1).sparse(true));
  DistributedDataParallel wrapped(group, *table);
  wrapped.backward((table(at::tensor({rank})) * 2).sum() / 2);
  EXPECT_TRUE(close(table->weight.grad().to_dense().flatten(), at::arange(5).lt(size) / size));
}

TEST_F(Ranks, CountASparseEmbeddingAsZeroWhereItIsUnused) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 1).sparse(true));
  DistributedDataParallel wrapped(group, *table);
  torch::optim::SGD sgd(table->parameters(), 1);
  TrainStep step(hw, wrapped, sgd);
  const Tensor before = table->weight.detach().clone();
  step([&] { return (table(at::tensor({2})) * 2).sum() / 2; }, rank == 0 ? 1 : 0);
  EXPECT_TRUE(close((before - table->weight).flatten(), at::arange(5).eq(2)));
  wrapped.backward({});
  EXPECT_FALSE(table->weight.grad().defined());
}

TEST_F(Ranks, AverageWhatIsUnfrozenOrAddedLater) {
  OneWeight late;
  late.w.requires_grad_(false);
  DistributedDataParallel wrapped(group, late);
  torch::optim::SGD sgd(late.parameters(), 0.1);
  TrainStep step(hw, wrapped, sgd);
  late.w.requires_grad_(true);
  const Tensor added = at::ones({1}).requires_grad_();
  sgd.add_param_group(std::vector{added});
  step([&] { return (late.w + added).sum() * (rank + 1); });
  const double expected = 1 - 0.1 * (size + 1) / 2;
  EXPECT_NEAR(late.value(), expected, 1e-6);
  EXPECT_NEAR(added.item<double>(), expected, 1e-6);

  late.w.requires_grad_(rank == 0);  // Frozen elsewhere, it counts as zero there.
  step([&] { return (late.w + added).sum(); });
  EXPECT_NEAR(late.value(), expected - 0.1 / size, 1e-6);
}

TEST_F(Ranks, AverageBesideTheWrapperToo) {
  OneWeight bare;
  const DistributedDataParallel wrapped(group, bare);
  torch::optim::SGD sgd(bare.parameters(), 0.1);
  hw.backward_and_step(bare.w.sum() * (rank + 1), sgd);
  TrainStep(hw, bare, sgd)([&] { return bare.w.sum() * (rank + 1); });
  EXPECT_NEAR(bare.value(), 1 - 0.1 * (size + 1), 1e-6);
}

TEST_F(Ranks, LeaveATensorAloneThatIsEachRanksOwn) {
  OneWeight shared;
  DistributedDataParallel wrapped(group, shared);
  const Tensor own = at::ones({rank + 1}).requires_grad_();
  torch::optim::SGD sgd(std::vector{shared.w, own}, 0.1);
  const LoggedWarnings warnings;
  TrainStep(hw, wrapped, sgd)([&] { return shared.w.sum() + own.sum() * (rank + 1); });
  EXPECT_NEAR(own[0].item<double>(), 1 - 0.1 * (rank + 1), 1e-6);
  EXPECT_EQ(warnings.text.find("not averaged") != std::string::npos, size > 1);
}

TEST_F(Ranks, ClipAndSkipAlikeBesideAnExcludedTensor) {
  OneWeight shared;
  DistributedDataParallel wrapped(group, shared);
  const Tensor own = at::full({1}, rank, at::kFloat).requires_grad_();
  wrapped.exclude(own);
  torch::optim::SGD sgd(std::vector{shared.w, own}, 0.1);
  TrainStep step(hw, wrapped, sgd, {.clip_norm = 1});
  EXPECT_TRUE(step([&] { return (shared.w + own * (rank == 0 ? NAN : 1)).sum(); }).skipped());
  EXPECT_EQ(own.item<float>(), rank);
  step([&] { return (shared.w + own * rank).sum(); });
  EXPECT_NEAR(shared.value(), 1 - 0.1 / std::hypot(1, size - 1), 1e-6);
}

TEST_F(Ranks, AverageATableWhateverTheLayoutOfItsGradient) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 1).sparse(true));
  DistributedDataParallel wrapped(group, *table);
  const Tensor outside = at::zeros({5, 1}).requires_grad_();
  wrapped.include(torch::optim::SGD(std::vector{outside}, 1));
  const Tensor row = at::embedding(outside, at::tensor({rank}), -1, false, /*sparse=*/true);
  wrapped.backward((row * 2).sum() / 2 + table->weight.sum());
  EXPECT_TRUE(close(outside.grad().to_dense().flatten(), at::arange(5).lt(size) / size));
  EXPECT_TRUE(close(table->weight.grad().to_dense(), at::ones({5, 1})));
}

TEST_F(Ranks, SearchOneLineWithLbfgs) {
  OneWeight one;
  DistributedDataParallel wrapped(group, one);
  torch::optim::LBFGS lbfgs(one.parameters(),
                            torch::optim::LBFGSOptions(1).line_search_fn("strong_wolfe"));
  TrainStep(hw, wrapped, lbfgs)([&] { return (one.w - 3 * rank).square().sum(); });
  EXPECT_NEAR(one.value(), 1.5 * (size - 1), 1e-4);
  EXPECT_TRUE(alike(one.w.detach()));
}

TEST_F(Ranks, NameWhereTheirModelsDiffer) {
  if (size == 1) GTEST_SKIP() << "one rank cannot differ";
  torch::nn::Linear other(3, rank == 1 ? 5 : 4);
  EXPECT_ERROR(DistributedDataParallel(group, *other),
               "rank 0 has weight [4, 3] float on cpu where rank 1 has weight [5, 3]");
}

TEST_F(Ranks, EachGetTheirOwnRandomStateBackAndShareAFailedSave) {
  const TempFolder own;
  const std::filesystem::path folder = variable_or("HEARTH_TEST_FOLDER", own.path().c_str());
  TrainStep step(hw, ddp, optimizer);
  TrainingState state(step);
  at::manual_seed(rank);
  state.save(folder / "run");
  const Tensor next = at::rand({3});
  state.load(folder / "run");
  EXPECT_TRUE(at::rand({3}).equal(next));
  EXPECT_ERROR(state.save(folder / "run" / "below a file"), "cannot write");
  if (size == 1) return;
  EXPECT_ERROR(state.resume(rank == 0 ? folder / "run" : folder / "none"), "shared file system");
}

}  // namespace
}  // namespace hearth::testing
