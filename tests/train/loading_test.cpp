#include <hearth/train/loading.hpp>
#include <hearth/train/sharded_sampler.hpp>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/samplers/sequential.h>
#include <torch/data/transforms/stack.h>

#include "support/child_process.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

TEST(TuneLoader, UsesTheProcessorsLeftOver) {
  HardwareInfo machine{.cpu = {.physical_cores = 6, .allowed_cores = 6, .allowed_cpus = 6}};
  const auto workers = [&](const HardwareConfig& config, size_t set = 0) {
    return tune_loader(machine, decide_settings(machine, config),
                       torch::data::DataLoaderOptions().workers(set))
        .workers();
  };
  EXPECT_EQ(workers({}), 0);
  EXPECT_EQ(workers({.threads = 4}), 2);
  EXPECT_EQ(workers({.threads = 4}, 5), 5);
  machine.accelerators.push_back({.architecture = "sm_90", .memory_bytes = 1 << 30});
  EXPECT_EQ(workers({}), 5);
  machine.cpu.cgroup_cpu_limit = 3;
  EXPECT_EQ(workers({}), 2);
}

TEST(Prefetcher, GivesATunedLoadersBatchesInOrderWithTheShortLastOne) {
  const HardwareManager hw({.device = test_device()});
  const HardwareInfo roomy{.cpu = {.allowed_cpus = 4}};
  const auto options =
      tune_loader(roomy, {}, torch::data::DataLoaderOptions(3).enforce_ordering(false));
  EXPECT_EQ(options.workers(), 3);
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      torch::data::datasets::TensorDataset(at::arange(200))
          .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
      options);
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<Tensor> seen;
    for (auto& batch : prefetch(hw, *loader)) seen.push_back(batch.data);
    EXPECT_TRUE(at::cat(seen).equal(at::arange(200, hw.device())));
    EXPECT_EQ(seen.back().numel(), 2);
  }
}

TEST(Prefetcher, PassesAnExceptionOnAfterTheBatchesBeforeIt) {
  const HardwareManager hw({.device = test_device()});
  Prefetcher<Tensor> batches(hw, [made = 0]() mutable {
    if (made == 2) throw std::out_of_range("row 2");
    return at::full({1}, made++);
  });
  EXPECT_EQ(batches.next()->item<int>(), 0);
  EXPECT_EQ(batches.next()->item<int>(), 1);
  EXPECT_THROW(batches.next(), std::out_of_range);
  EXPECT_FALSE(batches.next());
}

TEST(Prefetcher, RunsAheadByItsDepthAndStopsAnEndlessSource) {
  const HardwareManager hw({.device = "cpu"});
  std::atomic<int> made = 0;
  {
    Prefetcher<int> batches(hw, [&] { return ++made; }, 3);
    EXPECT_EQ(batches.next(), 1);
    while (made < 4) std::this_thread::yield();
  }
  EXPECT_EQ(made, 4);
}

TEST(Prefetcher, AForkedChildCanAllocateWhileItsSourceDoes) {
  const HardwareManager hw({.device = "cpu"});
  const auto allocate = [] {
    std::vector<Tensor> held;  // So many that they reach each of the allocator's mutexes.
    for (int i = 0; i < 400; ++i) held.push_back(at::empty({i % 2 == 0 ? 1 : 1 << 18}, at::kByte));
    return 0;
  };
  std::atomic<bool> forking = true;
  Prefetcher<int> batches(hw, [&] {
    while (forking) allocate();
    return 1;
  });
  allocate();
  int status = 0;
  for (int i = 0; i < 300 && status == 0; ++i) status = in_child(allocate);
  forking = false;
  EXPECT_EQ(status, 0);
}

TEST(Prefetcher, InAForkedChildItThrowsAndCanBeDestroyed) {
  const HardwareManager hw({.device = "cpu"});
  auto batches = std::make_unique<Prefetcher<int>>(hw, [] { return 1; });
  EXPECT_EQ(batches->next(), 1);
  const auto use_and_destroy = [&] {
    const std::string error = error_of([&] { batches->next(); });
    batches.reset();
    return error.ends_with("make a new one after fork") ? 0 : 1;
  };
  EXPECT_EQ(in_child(use_and_destroy), 0);
  EXPECT_EQ(batches->next(), 1);
}

Tensor global_batch(int64_t samples, ShardedSamplerOptions options, int64_t step) {
  std::vector<Tensor> shares;
  for (; options.rank < options.world_size; ++options.rank) {
    shares.push_back(ShardedSampler(samples, options).indices(step));
    EXPECT_THAT(shares[0].numel() - shares.back().numel(), ::testing::AnyOf(0, 1));
  }
  return at::cat(shares);
}

TEST(ShardedSampler, CoversEachEpochOnceOnAnyNumberOfRanks) {
  for (const int64_t samples : {1, 2, 17, 64, 1001}) {
    const ShardedSampler one(samples, {.global_batch_size = 8, .seed = 3});
    std::array<std::vector<Tensor>, 2> epochs;
    for (int64_t step = 0; step < 2 * one.steps_per_epoch(); ++step) {
      const Tensor batch = one.indices(step);
      epochs.at(step / one.steps_per_epoch()).push_back(batch);
      EXPECT_TRUE(global_batch(samples, {.global_batch_size = 8, .seed = 3, .world_size = 3}, step)
                      .equal(batch));
    }
    for (const auto& epoch : epochs) EXPECT_TRUE(at::cat(epoch).msort().equal(at::arange(samples)));
    EXPECT_TRUE(samples < 17 || !at::cat(epochs[0]).equal(at::cat(epochs[1])));
  }
  const ShardedSampler plain(10, {.global_batch_size = 4, .shuffle = false, .drop_last = true});
  EXPECT_TRUE(plain.indices(3).equal(at::arange(4, 8)));
  EXPECT_ERROR(ShardedSampler(3, {.global_batch_size = 4, .drop_last = true}), "leaves no batch");
}

TEST(ShardedSampler, KeepsTheOrderThatStoredRunsDependOn) {
  const Tensor batch = ShardedSampler(1000, {.global_batch_size = 4, .seed = 5}).indices(300);
  EXPECT_EQ(c10::str(at::IntArrayRef(batch.data_ptr<int64_t>(), 4)), "[258, 307, 640, 439]");
}

}  // namespace
}  // namespace hearth::testing
