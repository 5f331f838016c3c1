#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/train_step.hpp>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <numbers>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using Tensors = std::vector<Tensor>;
using torch::optim::AdamOptions;
using torch::optim::AdamWOptions;

/// Contiguous, channels-last, with gaps, float64, and one that never gets a gradient.
Tensors awkward_parameters() {
  at::manual_seed(0);
  const c10::Device device = test_device();
  Tensors all{at::randn({37}, device),
              at::randn({4, 3, 2, 5}, device).contiguous(at::MemoryFormat::ChannelsLast),
              at::randn({6, 8}, device).slice(1, 0, 8, 2).detach(),
              at::randn({5}, at::device(device).dtype(at::kDouble)), at::randn({2}, device)};
  for (Tensor& p : all) p.requires_grad_();
  return all;
}

void take_steps(torch::optim::Optimizer& optimizer, const Tensors& parameters, int count) {
  for (int i = 0; i < count; ++i) {
    for (size_t p = 0; p + 1 < parameters.size(); ++p) {
      parameters[p].mutable_grad() = (parameters[p].detach() * 3).sin().contiguous();
    }
    optimizer.step();
  }
}

template <class Optimizer, class Options>
Tensors trained(const Options& second_group) {
  Tensors p = awkward_parameters();
  std::vector<torch::optim::OptimizerParamGroup> groups{Tensors{p[0], p[4]}};
  groups.emplace_back(Tensors{p[1], p[2], p[3]}, std::make_unique<Options>(second_group));
  Optimizer optimizer(groups, Options(0.01));
  take_steps(optimizer, p, 12);
  return p;
}

void expect_close(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 2e-6)) << i;
}

TEST(FusedAdam, EqualsLibTorchsInAnyLayout) {
  for (const bool amsgrad : {false, true}) {
    const auto adam = AdamOptions(0.03).betas({0.8, 0.9}).weight_decay(0.1).amsgrad(amsgrad);
    expect_close(trained<FusedAdam>(adam), trained<torch::optim::Adam>(adam));
    const auto adamw = AdamWOptions(0.03).eps(1e-3).weight_decay(0.3).amsgrad(amsgrad);
    expect_close(trained<FusedAdamW>(adamw), trained<torch::optim::AdamW>(adamw));
  }
}

TEST(FusedAdam, SharesItsSavedStateWithLibTorchs) {
  const Tensors straight = awkward_parameters();
  torch::optim::AdamW reference(straight, 0.01);
  take_steps(reference, straight, 9);

  const Tensors p = awkward_parameters();
  torch::optim::AdamW first(p, 0.01);
  FusedAdamW second(p);
  torch::optim::AdamW third(p);
  const auto hand_over = [&](torch::optim::Optimizer& from, torch::optim::Optimizer& to) {
    take_steps(from, p, 3);
    std::stringstream stream;
    torch::save(from, stream);
    torch::load(to, stream);
  };
  hand_over(first, second);
  hand_over(second, third);
  take_steps(third, p, 3);
  expect_close(p, straight);
}

TEST(FusedAdam, RefusesBadInputAndTellsAutogradOfItsWrites) {
  const Tensor w = at::ones({3}).requires_grad_();
  EXPECT_ERROR(FusedAdam({w}, AdamOptions(-1)), "lr is -1");
  FusedAdam optimizer({w});
  const Tensor stale = w.square().sum();
  w.sum().backward();
  optimizer.step();
  EXPECT_ERROR(stale.backward(), "modified by an inplace");
  w.mutable_grad() = at::ones({3}).to_sparse();
  EXPECT_ERROR(optimizer.step(), "sparse");
}

/// Counts the reads of a tensor's value that are not part of another op.
struct Reads {
  Reads() {
    count = 0;
    const auto enter = [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
      count += static_cast<int>(depth++ == 0 && std::string_view(op.name()) == "aten::item");
      return nullptr;
    };
    const auto leave = [](const at::RecordFunction&, at::ObserverContext*) { --depth; };
    handle = at::addThreadLocalCallback(
        at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
  }
  ~Reads() { at::removeCallback(handle); }

  static inline int count = 0;
  static inline int depth = 0;
  at::CallbackHandle handle;
};

/// The weight after good steps with overflows between them, and how often the host read a value.
template <class Optimizer>
std::pair<Tensor, int> scaled_run() {
  HardwareManager hw({.device = test_device(), .precision = Precision::FP16});
  torch::nn::Module model;
  const Tensor w = model.register_parameter("w", at::linspace(1, 2, 4));
  hw.prepare_model(model);
  Optimizer optimizer(model.parameters(), 0.1);
  TrainStep step(hw, model, optimizer, {.scaler = {.init_scale = 64}, .schedule = {{2, 6}}});
  int reads = 0;
  {
    const Reads watch;
    for (int i = 0; i < 8; ++i) step([&] { return w.square().sum() * (i % 2 == 0 ? NAN : 1); });
    reads = Reads::count;
  }
  EXPECT_EQ(step.schedule().position(), 4);
  EXPECT_EQ(step.scaler().get_scale(), 4);
  return {w, reads};
}

TEST(FusedAdam, SkipsAndFollowsTheScheduleWithoutReadingTheDevice) {
  const auto [fused, fused_reads] = scaled_run<FusedAdamW>();
  const auto [plain, plain_reads] = scaled_run<torch::optim::AdamW>();
  EXPECT_TRUE(close(fused, plain, 1e-6));
  EXPECT_EQ(fused_reads, 0);
  EXPECT_GE(plain_reads, 8);
}

TEST(FusedAdam, SkipsAnOverflowItselfWhereLibTorchsOpWouldNot) {
  struct LikeMps : detail::DeviceBackend {
    [[nodiscard]] bool accepts(c10::Device device) const override { return device.is_cpu(); }
    [[nodiscard]] bool fused_adam_skips() const override { return false; }
    void synchronize(c10::Device /*device*/) const override {}
  } const backend;
  static int op_calls = 0;
  const at::CallbackHandle counter = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        op_calls += std::string_view(call.name()) == "aten::_fused_adam_" ? 1 : 0;
        return nullptr;
      }));
  detail::install_backend(&backend);
  const auto restore = c10::make_scope_exit([&] {
    detail::install_backend(nullptr);
    at::removeCallback(counter);
  });
  const Tensor weight = at::ones({3}).requires_grad_();
  FusedAdam optimizer({weight}, AdamOptions(0.25));
  weight.mutable_grad() = at::full({3}, std::numeric_limits<float>::infinity());
  detail::DeviceOptimizer& on_device = optimizer;
  on_device.step_unless(at::ones({}));
  EXPECT_EQ(op_calls, 0);
  weight.mutable_grad() = at::ones({3});
  on_device.step_unless(at::zeros({}));
  EXPECT_EQ(op_calls, 1);
  EXPECT_TRUE(close(weight, at::full({3}, 0.75)));  // A first step, which moves by the rate.
}

TEST(WarmupCosine, FollowsAFusedOptimizersRateAndLetsGoOfIt) {
  const Tensor w = at::zeros({1}).requires_grad_();
  FusedAdam optimizer({w}, 2.0);
  {
    WarmupCosine schedule(optimizer, {.total_steps = 1});
    optimizer.param_groups()[0].options().set_lr(3);
    EXPECT_EQ(schedule.learning_rate(), 3);
    schedule.step();
    EXPECT_EQ(schedule.learning_rate(), 0);
  }
  w.sum().backward();
  optimizer.step();
  EXPECT_NEAR(w.item<double>(), -3, 1e-5);
}

TEST(WarmupCosine, RisesFallsAndStays) {
  torch::optim::SGD optimizer({at::zeros({1}).requires_grad_()}, 2.0);
  WarmupCosine schedule(optimizer, {.warmup_steps = 3, .total_steps = 7, .final_ratio = 0.1});
  const double quarter = 0.9 * std::cos(std::numbers::pi / 4);
  for (const double rate : {0.5, 1.0, 1.5, 2.0, 1.1 + quarter, 1.1, 1.1 - quarter, 0.2, 0.2}) {
    EXPECT_NEAR(optimizer.param_groups()[0].options().get_lr(), rate, 1e-12);
    EXPECT_NEAR(schedule.learning_rate(), rate, 1e-12);
    schedule.step(at::ones({}));
    schedule.step();
  }
  EXPECT_ERROR(WarmupCosine(optimizer, {}), "total_steps is 0");
}

}  // namespace
}  // namespace hearth::testing
