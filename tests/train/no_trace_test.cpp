// A step that is skipped or throws leaves no trace, and steps keep out of each other's windows.
#include <torch/optim/sgd.h>

#include "support/one_weight.hpp"
#include "support/small_run.hpp"
#include "support/waits.hpp"
#include "train/compile.hpp"
#include "train/fake_graph.hpp"

namespace hearth::testing {
namespace {

Tensor poisoned(SmallModel& model) {
  return model.forward(at::full({4, 3}, NAN, model.linear->weight.options())).sum();
}

TEST(NoTrace, OfANaNBatchOrAnOverflowInBatchNorm) {
  for (const Precision precision : {Precision::FP32, Precision::FP16}) {
    SmallRun run(0, precision);
    const Tensor before = run.weights();
    EXPECT_TRUE(run.step([&] { return poisoned(run.model); }).skipped());
    EXPECT_TRUE(run.step([&] { return run.loss() * 1e30 * 1e30; }).skipped());
    run.step.set_accumulation_steps(3);
    run.step([&] { return run.loss(); });
    run.step([&] { return poisoned(run.model); });
    EXPECT_TRUE(run.step.flush().skipped());
    EXPECT_TRUE(close(run.weights(), before, 0));
  }
}

TEST(NoTrace, OfACallOrAWindowThatThrows) {
  SmallRun run;
  const Tensor at_start = run.weights();
  run.step.set_accumulation_steps(2);
  run.step([&] { return run.loss(); });
  const Tensor after_one = run.weights();
  EXPECT_FALSE(close(after_one, at_start, 0));
  EXPECT_ERROR(run.step([&] { return run.loss().detach(); }), "no gradient");
  EXPECT_TRUE(close(run.weights(), after_one, 0));
  EXPECT_EQ(run.step.pending(), 1);
  const Hook hook = run.step.on_gradients([](const Tensor&) { TORCH_CHECK(false, "refused"); });
  EXPECT_ERROR(run.step([&] { return run.loss(); }), "refused");
  EXPECT_TRUE(close(run.weights(), at_start, 0));
  EXPECT_EQ(run.step.pending(), 0);
}

TEST(NoTrace, InAReplayedStep) {
  detail::emulate_graph_capture(capture_fake_graph);
  SmallRun run;
  CompiledStep compiled = compile_model(run.step, [&](const std::vector<Tensor>& in) {
    return run.model.forward(in[0]).sin().sum();
  });
  for (int i = 0; i < 5; ++i) compiled({at::randn({4, 3}, run.hw.device())});
  const Tensor before = run.weights();
  EXPECT_TRUE(compiled({at::full({4, 3}, NAN, run.hw.device())}).skipped());
  EXPECT_TRUE(compiled.report().applied) << compiled.report().reason;
  EXPECT_TRUE(close(run.weights(), before, 0));
  EXPECT_EQ(run.model.norm->num_batches_tracked.item<int64_t>(), 5);
  detail::emulate_graph_capture({});
}

struct WithBuffer : ::testing::Test {
  /// Takes a step in which `change` runs, and returns whether it was skipped.
  bool train(const std::function<void()>& change, double factor = 1) {
    const auto loss = [&] {
      change();
      return model.w.sum() * factor;
    };
    return step(loss).skipped();
  }

  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
  OneWeight model;
  FusedAdam optimizer{model.parameters(), 0.1};
  TrainStep step{hw, model, optimizer};
};

TEST_F(WithBuffer, ABufferOfAnySizeIsPutBackWheneverItFirstChanges) {
  for (const int64_t size : {10, 100'000}) {
    const Tensor buffer = model.register_buffer(c10::str("b", size), at::zeros({size}));
    const auto bump = [&] { buffer.add_(1); };
    train([] {});
    buffer.fill_(5);  // Between steps, so it counts.
    train([] {});
    EXPECT_TRUE(train(bump, NAN));
    EXPECT_FALSE(train(bump));
    EXPECT_TRUE(train(bump, NAN));
    EXPECT_TRUE(train([&] { buffer.set_data(at::ones({size})); }, NAN));
    EXPECT_TRUE(train([&] { buffer.set_data(at::ones({3})); }, NAN));
    EXPECT_TRUE(close(buffer, at::full({size}, 6), 0));
  }
}

TEST_F(WithBuffer, ASparseOneIsPutBack) {
  const Tensor buffer = model.register_buffer("edges", at::eye(3).to_sparse());
  EXPECT_TRUE(train([&] { buffer.mul_(2); }, NAN));
  EXPECT_TRUE(close(buffer.to_dense(), at::eye(3), 0));
}

TEST_F(WithBuffer, UnusualOnesArePutBackOrLeftAlone) {
  static constexpr std::array kMean{1.F, 2.F, 3.F};
  model.register_buffer("read_only", at::from_blob(const_cast<float*>(kMean.data()), {3}));
  model.register_buffer("conjugate", at::ones({2}, at::kComplexFloat).conj());
  const Tensor empty = model.register_buffer("empty", at::empty({0}));
  const Tensor rows = model.register_buffer("rows", at::eye(3).to_sparse_csr());
  torch::nn::BatchNorm1d in_the_loss(2);
  step.protect_buffers(*in_the_loss);
  const auto change = [&] {
    empty.set_data(at::full({2}, NAN));
    rows.mul_(2);
    in_the_loss(at::full({2, 2}, NAN));
  };
  EXPECT_TRUE(train(change, NAN));
  EXPECT_EQ(empty.numel(), 0);
  EXPECT_TRUE(close(rows.to_dense(), at::eye(3), 0));
  EXPECT_TRUE(close(in_the_loss->running_mean, at::zeros({2}), 0));
}

TEST_F(WithBuffer, ConstantOnesCostNoCopyAndNoWaitAndKeepTheirVersions) {
  const Tensor small = model.register_buffer("small", at::zeros({10}));
  model.register_buffer("large", at::zeros({1 << 20}));
  model.register_buffer("huge", at::zeros({17 << 20}));
  model.register_buffer("expanded", at::zeros({1}).expand({5}));
  const uint64_t at_first = hw.memory_stats().allocated;
  const int64_t version = small._version();
  train([] {});
  const uint64_t before = hw.memory_stats().allocated;
  EXPECT_LT(before - at_first, 5 << 20);
  hw.reset_peak_memory();
  {
    const HostWaits waits;
    step([&] { return model.w.sum() * NAN; });
    step([&] { return model.w.sum(); });
    // On the CPU, LibTorch's fused op reads its own scalars. It is all that does.
    const int64_t with_buffers = waits.count();
    OneWeight bare;
    FusedAdam bare_optimizer(bare.parameters(), 0.1);
    TrainStep bare_step(hw, bare, bare_optimizer);
    const int64_t set_up = waits.count();
    bare_step([&] { return bare.w.sum() * NAN; });
    bare_step([&] { return bare.w.sum(); });
    EXPECT_EQ(with_buffers, waits.count() - set_up);
  }
  EXPECT_LT(hw.memory_stats().peak - before, 1 << 20);
  EXPECT_EQ(small._version(), version);
}

TEST_F(WithBuffer, AHugeOneIsPutBackFromTheStartOrWarnedOf) {
  const Tensor early = model.register_buffer("early", at::zeros({17 << 20}));
  const Tensor late = model.register_buffer("late", at::zeros({17 << 20}));
  const LoggedWarnings warnings;
  train([&] { early.add_(1); }, NAN);
  EXPECT_EQ(warnings.text, "");
  train([&] { early.add_(1), late.add_(1); }, NAN);
  EXPECT_THAT(warnings.text, HasSubstr("changed for the first time"));
  train([&] { late.add_(1); }, NAN);
  EXPECT_EQ(early.max().item<float>(), 0);
  EXPECT_EQ(late.max().item<float>(), 1);
}

TEST(NoTrace, OfOneStepsLossInAnothersWindow) {
  HardwareManager hw({.device = "cpu", .precision = Precision::FP32});
  OneWeight generator;
  OneWeight critic;
  torch::optim::SGD generator_optimizer(generator.parameters(), 0.1);
  torch::optim::SGD critic_optimizer(critic.parameters(), 0.1);
  TrainStep generator_step(hw, generator, generator_optimizer, {.accumulation_steps = 2});
  TrainStep critic_step(hw, critic, critic_optimizer, {.accumulation_steps = 3});
  for (int call = 0; call < 2; ++call) {
    critic_step([&] { return (critic.w + 10 * generator.w).sum(); });
    generator_step([&] { return (generator.w + 10 * critic.w).sum(); });
  }
  torch::optim::SGD idle(generator.parameters(), 0);
  hw.backward_and_step((generator.w * critic.w).sum(), idle);
  critic_step.flush();
  EXPECT_FLOAT_EQ(generator.value(), 0.9);
  EXPECT_FLOAT_EQ(critic.value(), 0.9);
}

TEST(NoTrace, WhereOneStepIsCalledWithinAnother) {
  HardwareManager hw({.device = "cpu", .precision = Precision::FP32});
  OneWeight generator;
  OneWeight critic;
  torch::optim::SGD generator_optimizer(generator.parameters(), 0.1);
  torch::optim::SGD critic_optimizer(critic.parameters(), 0.1);
  TrainStep generator_step(hw, generator, generator_optimizer, {.accumulation_steps = 2});
  TrainStep critic_step(hw, critic, critic_optimizer, {.accumulation_steps = 2});
  for (int call = 0; call < 2; ++call) {
    generator_step([&] {
      critic_step([&] { return (critic.w + 10 * generator.w).sum(); });
      return (generator.w + 10 * critic.w).sum();
    });
  }
  EXPECT_FLOAT_EQ(generator.value(), 0.9);
  EXPECT_FLOAT_EQ(critic.value(), 0.9);
}

TEST(NoTrace, WhereTwoWindowsHoldTheSameWeight) {
  HardwareManager hw({.device = "cpu", .precision = Precision::FP32});
  OneWeight model;
  torch::optim::SGD first(model.parameters(), 0.1);
  torch::optim::SGD second(model.parameters(), 0.01);
  TrainStep first_step(hw, model, first, {.accumulation_steps = 2});
  TrainStep second_step(hw, model, second, {.accumulation_steps = 2});
  for (int call = 0; call < 2; ++call) {
    first_step([&] { return model.w.sum(); });
    second_step([&] { return model.w.sum() * 3; });
  }
  EXPECT_FLOAT_EQ(model.value(), 0.87);
}

TEST(NoTrace, InTheBuffersOfAnotherStepsModel) {
  SmallRun critic;
  OneWeight generator;
  critic.hw.prepare_model(generator);
  torch::optim::SGD optimizer(generator.parameters(), 0.1);
  TrainStep step(critic.hw, generator, optimizer,
                 {.accumulation_steps = 2, .skip_nonfinite = true});
  const Tensor before = critic.weights();
  for (int call = 0; call < 2; ++call) step([&] { return poisoned(critic.model) * generator.w; });
  EXPECT_TRUE(close(critic.weights(), before, 0));
  critic.optimizer.zero_grad();
  step.rehearse([&] { step([&] { return critic.loss() * generator.w; }); });
  EXPECT_TRUE(close(critic.weights(), before, 0));
  EXPECT_FALSE(critic.model.linear->weight.grad().defined());
  step([&] { return critic.loss() * generator.w; });
  EXPECT_EQ(critic.model.norm->num_batches_tracked.item<int64_t>(), 1);
}

}  // namespace
}  // namespace hearth::testing
