#include <hearth/ops/norm.hpp>
#include <hearth/ops/path.hpp>
#include <hearth/train/batch_size.hpp>
#include <hearth/train/recommendations.hpp>

#include <set>

#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

TEST(BatchSize, GivesASizeThatReallyRan) {
  SmallRun run;
  for (const auto& [limit, margin, expected] : std::vector<std::tuple<int64_t, double, int64_t>>{
           {100, 0, 100}, {100, 0.1, 90}, {3, 0.1, 2}, {1, 0.1, 1}, {5000, 0.1, 1000}}) {
    for (const int64_t start : {1, 32}) {
      std::set<int64_t> ran;
      const auto loss = [&](int64_t size) {
        TORCH_CHECK_WITH(OutOfMemoryError, size <= limit, "full");
        ran.insert(size);
        return run.loss();
      };
      const auto found =
          find_batch_size(run.step, loss, {.start = start, .max = 1000, .margin = margin});
      EXPECT_EQ(found.batch_size, expected);
      EXPECT_TRUE(ran.contains(expected));
    }
  }
  EXPECT_ERROR(find_batch_size(run.step, [](int64_t) -> Tensor { throw std::bad_alloc(); }),
               "not even one sample fits");
}

TEST(BatchSize, LeavesTheRunAsItWasEvenAfterAnError) {
  SmallRun twin(0, Precision::FP16);
  twin.train(8);

  SmallRun run(0, Precision::FP16);
  const auto loss = [&](int64_t size) {
    run.model.train();
    TORCH_CHECK(size < 64, "a bug");
    return run.loss(size + 1);
  };
  find_batch_size(run.step, loss, {.max = 8});
  EXPECT_TRUE(run.optimizer.state().empty());
  run.train(4);
  run.model.norm->eval();
  run.model.linear->bias.mutable_grad() = at::ones({4}, test_device());
  EXPECT_ERROR(find_batch_size(run.step, loss), "a bug");
  EXPECT_TRUE(run.model.is_training() && !run.model.norm->is_training());
  EXPECT_EQ(run.model.linear->bias.grad().sum().item<int>(), 4);
  run.model.train();
  run.train(4);
  EXPECT_TRUE(run.weights().equal(twin.weights()));
}

double fraction_for(double bytes) {
  const Settings all =
      decide_settings(probe_hardware(), {.device = test_device(), .memory_fraction = 1});
  return bytes / static_cast<double>(all.memory_budget.value);
}

TEST(BatchSize, MeetsARealBudgetWithTheOptimizersState) {
  HardwareManager hw({.device = test_device(), .memory_fraction = fraction_for(200e6)});
  torch::nn::Linear model(1000, 4000);
  hw.prepare_model(*model);
  FusedAdam optimizer(model->parameters());
  const auto train = [&](int64_t size) {
    const Tensor row = model(at::ones({1, 1000}, hw.device()));
    hw.backward_and_step(row.expand({size, 4000}).exp().sin().mean(), optimizer);
  };
  TrainingState state;
  const int64_t size =
      find_batch_size(hw, state.add("model", *model).add("adam", optimizer), train, {.start = 256})
          .batch_size;
  for (int i = 0; i < 3; ++i) train(size);
  EXPECT_THROW(train(2 * size), c10::OutOfMemoryError);
}

TEST(BatchSize, StopsWhereThroughputFalls) {
  HardwareManager hw({.device = "cpu"});
  TrainingState state;
  // Work that is flat up to 16 samples, and then far steeper than the batch.
  const auto train = [](int64_t size) { usleep(size <= 16 ? 4000 : 1000 * size); };
  const auto found = find_batch_size(hw, state, train, {.goal = BatchGoal::Throughput, .start = 4});
  EXPECT_EQ(found.batch_size, 16);
  EXPECT_LE(found.trials.back().batch_size, 128);
}

TEST(BatchSize, SplitsAWantedBatch) {
  for (const auto& [wanted, micro, calls] : std::vector<std::tuple<int64_t, int64_t, int64_t>>{
           {10, 10, 1}, {256, 86, 3}, {180, 90, 2}}) {
    const BatchSplit split = BatchSizeResult{90}.split(wanted);
    EXPECT_EQ(std::pair(split.micro_batch, split.accumulation_steps), std::pair(micro, calls));
  }
}

TEST(BatchSize, RecognisesOutOfMemoryAndNothingElse) {
  for (const char* message :
       {"CUDA out of memory. Tried to allocate 2 GiB", "HIP out of memory.",
        "CUDA error: out of memory", "MPS backend out of memory (MPS allocated: 1 GB)",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED", "CUDA driver error: out of memory",
        "NVML_SUCCESS == nvmlInit_v2_() INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"}) {
    EXPECT_TRUE(is_out_of_memory(std::runtime_error(message))) << message;
  }
  EXPECT_FALSE(is_out_of_memory(std::runtime_error("CUDA error: an illegal memory access")));
  EXPECT_FALSE(is_out_of_memory(std::runtime_error(
      "NVML_SUCCESS == nvmlInit_v2_() INTERNAL ASSERT FAILED at PeerToPeerAccess.cpp")));
  try {
    (void)at::empty({int64_t{1} << 58});
    ADD_FAILURE();
  } catch (const c10::Error& error) {
    EXPECT_TRUE(is_out_of_memory(error)) << error.what();
  }
}

std::set<std::string> topics(const std::vector<Recommendation>& found) {
  std::set<std::string> all;
  for (const Recommendation& item : found) all.insert(item.topic);
  return all;
}

TEST(Recommend, SaysNothingOfAHealthyRunAndNamesEachFault) {
  SmallRun run;
  const Tensor before = run.weights();
  EXPECT_TRUE(recommend(run.step, [&] { return run.loss(); }).empty());

  const HardwareManager strained({.device = test_device(),
                                  .memory_fraction = fraction_for(100e6),
                                  .threads = 2 * run.hw.hardware().cpu.logical_cpus});
  const auto found = recommend(run.step, [&] {
    const PathGuard slow(Path::Composite);
    const Tensor large = at::empty({90'000'000}, at::device(test_device()).dtype(at::kByte));
    return run.loss() + fused_rms_norm(run.model.norm->weight, run.model.norm->weight).sum();
  });
  EXPECT_EQ(topics(found), (std::set<std::string>{"memory", "threads", "slow path"}));
  EXPECT_TRUE(run.weights().equal(before));
}

TEST(Recommend, NamesAnEmulatedPrecision) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "this is about the CPU";
  SmallRun run(0, Precision::FP16);
  EXPECT_EQ(topics(recommend(run.step, [&] { return run.loss(); })).contains("precision"),
            !native_precisions(run.hw.hardware().cpu).fp16);
}

}  // namespace
}  // namespace hearth::testing
