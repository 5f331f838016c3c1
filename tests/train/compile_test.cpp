#include "train/compile.hpp"

#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <torch/optim/sgd.h>

#include "support/small_run.hpp"
#include "train/fake_graph.hpp"

namespace hearth::testing {
namespace {

using Tensors = std::vector<Tensor>;

/// On the CPU, makes steps record their ops and replay them, as they do on a card.
struct Graphs {
  Graphs() {
    if (test_device().is_cuda()) return;
    detail::emulate_graph_capture(capture_fake_graph);
  }
  ~Graphs() { detail::emulate_graph_capture({}); }
};

TEST(CompiledStep, EqualsTheOrdinaryStepThroughOtherShapesAndAReload) {
  const Graphs graphs;
  const TempFolder folder;
  const auto train = [&](bool compile) {
    SmallRun run(0, Precision::FP16);
    int host_calls = 0;
    const auto loss = [&](const Tensors& in) {
      ++host_calls;
      return run.model.linear(in[0]).square().mean();
    };
    CompiledStep compiled = compile_model(run.step, loss);
    Tensors losses;
    for (int i = 0; i < 14; ++i) {
      const Tensor x = run.hw.prepare_data(at::randn({i == 5 ? 2 : 8, 3}));
      losses.push_back((compile ? compiled({x}) : run.step([&] { return loss({x}); })).loss);
      EXPECT_EQ(compiled.report().applied, compile && ((i >= 3 && i <= 7) || i >= 11)) << i;
      if (i != 7) continue;
      run.state.save(folder.path() / "run");
      run.state.load(folder.path() / "run");
      run.model.norm->eval();
    }
    EXPECT_EQ(run.step.steps(), 14);
    EXPECT_EQ(host_calls, compile ? 9 : 14);  // Twice three to warm up and one to record; step 5.
    return at::cat({at::stack(losses), run.weights()});
  };
  EXPECT_TRUE(close(train(true), train(false), 1e-3));
}

TEST(CompiledStep, DrawsNewDropoutAndUpdatesBuffersInEachReplay) {
  const Graphs graphs;
  const auto train = [&](bool compile) {
    SmallRun run;
    const auto loss = [&](const Tensors&) { return run.loss(); };
    CompiledStep compiled = compile_model(run.step, loss);
    for (int i = 0; i < 8; ++i) compile ? compiled({}) : run.step([&] { return loss({}); });
    EXPECT_EQ(compiled.report().applied, compile) << compiled.report().reason;
    return run.weights();
  };
  EXPECT_TRUE(close(train(true), train(false), 1e-3));
}

TEST(CompiledStep, KeepsTheHostValuesThatItRecorded) {
  const Graphs graphs;
  SmallRun run;
  int offset = 0;
  CompiledStep compiled =
      compile_model(run.step, [&](const Tensors&) { return run.loss() * 0 + offset; });
  std::vector<float> losses;
  for (; offset < 6; ++offset) losses.push_back(compiled({}).loss.item<float>());
  EXPECT_THAT(losses, ::testing::ElementsAre(0, 1, 2, 3, 3, 3));
}

TEST(CompiledStep, SaysWhyItDoesNotApplyAndStillTrains) {
  SmallRun<torch::optim::SGD> plain;
  const auto loss = [&](const Tensors&) { return plain.loss(); };
  if (test_device().is_cpu()) {
    EXPECT_THAT(compile_model(plain.step, loss).report().reason, HasSubstr("only CUDA and ROCm"));
  }
  const Graphs graphs;
  CompiledStep compiled = compile_model(plain.step, loss);
  EXPECT_TRUE(compiled({}).stepped());
  EXPECT_ERROR(compiled({plain.model.linear->bias}), "needs a gradient");
  EXPECT_THAT(compiled.report().reason, HasSubstr("use FusedAdam"));
}

TEST(CompiledStep, FallsBackWhenRecordingFails) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "a GPU does not record through the emulation";
  const Graphs graphs;
  detail::emulate_graph_capture([](const auto&) -> std::function<void()> {
    throw std::runtime_error("operation not permitted when stream is capturing");
  });
  SmallRun run;
  CompiledStep compiled = compile_model(run.step, [&](const Tensors&) { return run.loss(); });
  for (int i = 0; i < 6; ++i) compiled({});
  EXPECT_EQ(run.step.steps(), 6);
  EXPECT_THAT(compiled.report().reason,
              HasSubstr("could not be recorded: operation not permitted"));
}

TEST(CompiledStep, SurvivesAGraphThatTheDriverRefuses) {
  if (!test_device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  SmallRun run;
  CompiledStep refused = compile_model(run.step, [&](const Tensors&) {
    const Tensor loss = run.loss();
    return loss * (loss.item<float>() > 0 ? 1 : 2);  // A capture cannot wait for the device.
  });
  for (int i = 0; i < 6; ++i) EXPECT_TRUE(refused({}).loss.isfinite().item<bool>());
  EXPECT_THAT(refused.report().reason, HasSubstr("could not be recorded"));
  CompiledStep compiled = compile_model(run.step, [&](const Tensors&) { return run.loss(); });
  for (int i = 0; i < 6; ++i) EXPECT_TRUE(compiled({}).loss.isfinite().item<bool>());
  EXPECT_TRUE(compiled.report().applied) << compiled.report().reason;
  EXPECT_EQ(run.step.steps(), 12);
}

TEST(CompiledModel, RunsTheTraceOnlyWhereItIsRight) {
  const HardwareManager hw({.device = test_device(), .precision = Precision::FP32});
  SmallModel model;
  hw.prepare_model(model);
  int calls = 0;
  const auto forward = [&](const Tensors& in) {
    ++calls;
    usleep(20'000);  // Host work that a trace leaves out, so that it wins on any machine.
    return model.forward(in[0]);
  };
  const Tensor x = hw.prepare_data(at::randn({5, 3}));
  CompiledModel compiled = compile_model(hw, model, forward, {at::ones_like(x)});
  ASSERT_TRUE(compiled.report().applied) << compiled.report().reason;
  EXPECT_TRUE(model.is_training() && model.linear->weight.requires_grad());

  model.eval();
  calls = 0;
  EXPECT_TRUE(close(compiled({x}), model.forward(x)));
  EXPECT_EQ(calls, 0);
  EXPECT_TRUE(close(compiled({x.slice(0, 1)}), model.forward(x.slice(0, 1))));
  EXPECT_EQ(calls, 1);

  load_weights(model, weights_of(SmallModel()));
  EXPECT_TRUE(close(compiled({x}), model.forward(x)));
  EXPECT_THAT(compiled.report().reason, HasSubstr("compile it again"));
  model.train();
  EXPECT_TRUE(compiled({x}).requires_grad());
}

TEST(CompiledModel, RejectsATraceThatFrozeAValue) {
  const HardwareManager hw({.device = test_device()});
  torch::nn::Module none;
  const auto forward = [](const Tensors& in) { return in[0] * in[0].sum().item<double>(); };
  CompiledModel compiled = compile_model(hw, none, forward, {hw.prepare_data(at::ones({3}))});
  EXPECT_THAT(compiled.report().reason, HasSubstr("other outputs"));
  none.eval();
  EXPECT_EQ(compiled({hw.prepare_data(at::full({3}, 2.0))})[0].item<int>(), 12);
}

TEST(CompiledModel, GivesTheOutputsOfHearthsOwnBlocks) {
  const HardwareManager hw({.device = test_device(), .precision = Precision::FP32});
  nn::TransformerBlock block(nn::TransformerBlockOptions(16, 2, 32).rotary(true));
  hw.prepare_model(*block);
  nn::GATConv conv(16, 16);
  hw.prepare_model(*conv);
  const AttentionMask mask = AttentionMask::causal();
  const Graph graph(hw.prepare_data(at::randint(1600, {2, 4000})), 1600);
  const auto forward = [&](const Tensors& in) {
    usleep(100'000);
    return conv(block(in[0], mask).flatten(0, 1), graph);
  };
  const Tensor x = hw.prepare_data(at::randn({100, 16, 16}));
  torch::nn::Module both;
  both.register_module("block", block);
  both.register_module("conv", conv);
  both.eval();
  const auto plans_inside = [&](const Tensors& in) {
    return block(in[0], AttentionMask::key_padding(torch::tensor({9})));
  };
  EXPECT_THAT(compile_model(hw, both, plans_inside, {x}).report().reason,
              HasSubstr("make it once"));
  CompiledModel compiled = compile_model(hw, both, forward, {at::randn_like(x)});
  EXPECT_TRUE(compiled.report().applied) << compiled.report().reason;
  EXPECT_TRUE(close(compiled({x}), forward({x})));
}

}  // namespace
}  // namespace hearth::testing
