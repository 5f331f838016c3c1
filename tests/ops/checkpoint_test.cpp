#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <hearth/ops/path.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <torch/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/rnn.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using Tensors = std::vector<Tensor>;
using torch::autograd::grad;

struct NoisyImpl : torch::nn::Module, Checkpointable {
  Tensor forward(const Tensor& x) { return checkpointed(&NoisyImpl::run, x); }
  Tensor run(const Tensor& x) {
    ++calls;
    return at::dropout(norm(linear(x)).tanh(), 0.3, is_training());
  }

  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(6, 6));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(6));
  int calls = 0;
};
TORCH_MODULE(Noisy);

/// The output, the gradients, the buffers and the next random number of a module used twice.
Tensors outcome(const std::function<Tensor(Noisy, const Tensor&)>& call, int expected_calls,
                Precision precision = Precision::FP32) {
  at::manual_seed(0);
  Noisy block;
  const Tensor x = at::randn({8, 6});  // It needs no gradient.
  Tensor out;
  {
    const AutocastGuard autocast(at::kCPU, precision);
    out = call(block, call(block, x));
  }
  (out * at::randn({8, 6})).sum().backward();
  EXPECT_EQ(block->calls, expected_calls);
  Tensors all = block->buffers();
  for (const Tensor& p : block->parameters()) all.push_back(p.grad());
  all.insert(all.end(), {out, at::rand({1})});
  return all;
}

void expect_close(const Tensors& actual, const Tensors& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(close(actual[i], expected[i], tolerance)) << i;
}

TEST(Checkpoint, IsExactWithDropoutAndBatchNormAndUpdatesStatisticsOnce) {
  const Tensors plain = outcome([](Noisy m, const Tensor& x) { return m(x); }, 2);
  const auto as_module = [](const Noisy& m, const Tensor& x) { return checkpoint(m, x); };
  const auto as_function = [](Noisy m, const Tensor& x) {
    return checkpoint([m, x]() mutable { return m(x); });
  };
  const auto nested = [&](const Noisy& m, const Tensor& x) {
    return checkpoint(as_function, m, x);
  };
  expect_close(outcome(as_module, 4), plain, 0);
  expect_close(outcome(as_function, 4), plain, 0);
  expect_close(outcome(nested, 6), plain, 0);
}

TEST(Checkpoint, ReplaysAutocastAndTheForcedPath) {
  const Tensor w = at::randn({4, 4}).requires_grad_();
  std::vector<std::pair<at::ScalarType, Path>> seen;
  Tensor out;
  {
    const AutocastGuard autocast(at::kCPU, Precision::BF16);
    const PathGuard path(Path::Composite);
    const auto function = [&](const Tensor& x) {
      Tensor y = fused_rms_norm(x, w[0]).mm(w);
      seen.emplace_back(y.scalar_type(), last_path().path);
      return y;
    };
    out = checkpoint(function, checkpoint(function, at::randn({3, 4})).to(at::kFloat));
    EXPECT_TRUE(at::autocast::is_autocast_cache_enabled());
  }
  out.sum().backward();
  EXPECT_EQ(seen, decltype(seen)(4, {at::kBFloat16, Path::Composite}));
  EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
}

TEST(Checkpoint, ReachesCapturedTensorsOnceAndHasSecondDerivatives) {
  const auto run = [](bool checkpointed) {
    at::manual_seed(0);
    const Tensor a = at::randn({5}, at::kDouble).requires_grad_();
    const Tensor untouched = at::randn({5}, at::kDouble).requires_grad_();
    int hooks = 0;
    a.register_hook([&](const Tensor& /*grad*/) { ++hooks; });
    const Tensor b = a.exp();  // Captured, and computed from the argument.
    const auto function = [=](const Tensor& x, double scale) {
      return std::tuple((x * b).sin() * scale * untouched, Tensors{x, x.argmax(), b.cos()});
    };
    const auto [first, rest] = checkpointed ? checkpoint(function, a, 2.0) : function(a, 2.0);
    const Tensor slope = grad({(first + rest[0]).sum()}, {a}, {}, true, /*create_graph=*/true)[0];
    EXPECT_EQ(hooks, 1);
    EXPECT_FALSE(untouched.grad().defined());
    return Tensors{slope, grad({slope.square().sum()}, {a})[0]};
  };
  expect_close(run(true), run(false), 1e-12);
}

TEST(Checkpoint, RefusesWhatCannotBeRepeated) {
  const Tensor w = at::ones({3}).requires_grad_();
  const auto scale = [&](const Tensor& x) { return (x * w).sum(); };
  const Tensor x = at::ones({3});
  const Tensor stale = checkpoint(scale, x);
  x.add_(1);
  EXPECT_ERROR(stale.backward(), "changed in place");
  EXPECT_ERROR(checkpoint([](const Tensor& t) { return t.add_(1); }, x), "changed in place");

  const Tensor once = checkpoint(scale, x);
  once.backward();
  EXPECT_ERROR(once.backward(), "retain_graph");
  EXPECT_ERROR(checkpoint([&] { return w * w.detach().clone().requires_grad_(); }).sum().backward(),
               "other tensors");
  Noisy block;
  const Tensor out = checkpoint(block, at::randn({4, 6}));
  block->eval();
  EXPECT_ERROR(out.sum().backward(), "between train() and eval()");
}

template <class Rnn>
void expect_same_in_segments(Rnn rnn, int64_t segment) {
  const Tensor x = at::randn({11, 11, 3}).requires_grad_();
  Tensors wanted = rnn->parameters();
  wanted.push_back(x);
  const auto gradients = [&](const auto& result) {
    Tensor loss = at::zeros({});
    for (const Tensor& part : detail::tensors_in(result)) loss = loss + part.square().sum();
    return grad({loss}, wanted);
  };
  expect_close(gradients(checkpoint_rnn(rnn, x, {}, segment)), gradients(rnn(x)), 1e-5);
}

TEST(Checkpoint, CutsRecurrentLayersInTime) {
  expect_same_in_segments(torch::nn::LSTM(torch::nn::LSTMOptions(3, 5).num_layers(2)), 0);
  expect_same_in_segments(torch::nn::GRU(torch::nn::GRUOptions(3, 5).batch_first(true)), 2);
  const torch::nn::GRU both_ways(torch::nn::GRUOptions(3, 5).bidirectional(true));
  EXPECT_ERROR(checkpoint_rnn(both_ways, at::zeros({4, 2, 3})), "bidirectional");
}

struct Stack : torch::nn::Module {
  Stack() {
    for (int i = 0; i < 12; ++i) {
      blocks.push_back(register_module(
          std::to_string(i),
          nn::TransformerBlock(nn::TransformerBlockOptions(32, 2, 96).dropout(0.1))));
    }
  }
  std::vector<nn::TransformerBlock> blocks;
  nn::GATConv conv = register_module("conv", nn::GATConv(nn::GATConvOptions(32, 6).dropout(0.2)));
  Noisy own = register_module("own", Noisy());
};

TEST(Checkpoint, TheConfigSwitchSavesMemoryAndKeepsTheGradients) {
  const auto run = [](bool on) {
    const HardwareManager hw({.device = test_device(), .gradient_checkpointing = on});
    at::manual_seed(0);
    Stack model;
    hw.prepare_model(model);
    EXPECT_EQ(model.own->checkpointing(), on);
    EXPECT_FALSE(model.blocks[0]->ffn->checkpointing());
    Tensor x = hw.prepare_data(at::randn({4, 128, 32}));
    const uint64_t before = hw.memory_stats().allocated;
    for (auto& block : model.blocks) x = block(x);
    x = model.own(model.conv(x.flatten(0, 1), hw.prepare_data(at::randint(512, {2, 900}))));
    const uint64_t held = hw.memory_stats().allocated - before;
    return std::pair(held, grad({x.square().sum()}, model.parameters()));
  };
  const auto [plain_bytes, plain] = run(false);
  const auto [bytes, checkpointed] = run(true);
  EXPECT_LT(bytes * 8, plain_bytes);
  expect_close(checkpointed, plain, 1e-6);
}

}  // namespace
}  // namespace hearth::testing
