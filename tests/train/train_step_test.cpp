#include <hearth/train/train_step.hpp>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

/// A linear regression that starts the same every time.
struct Regression {
  explicit Regression(Precision precision, const TrainStepOptions& options = {})
      : hw({.device = test_device(), .precision = precision}),
        model(make_model(hw)),
        x(hw.prepare_data(at::randn({12, 4}))),
        y(hw.prepare_data(at::randn({12, 1}))),
        optimizer(model->parameters(), 0.1),
        step(hw, *model, optimizer, options) {}

  static torch::nn::Linear make_model(const HardwareManager& hw) {
    at::manual_seed(0);
    torch::nn::Linear model(4, 1);
    hw.prepare_model(*model);
    return model;
  }

  Tensor loss(int64_t begin = 0, int64_t end = 12) {
    return at::mse_loss(model(x.slice(0, begin, end)), y.slice(0, begin, end));
  }
  StepResult train(int64_t begin = 0, int64_t end = 12, double weight = 1) {
    return step([&] { return loss(begin, end); }, weight);
  }
  StepResult train_on_nan() {
    return step([&] { return loss() * NAN; });
  }
  [[nodiscard]] Tensor weights() const { return at::cat({model->weight[0], model->bias}).detach(); }

  HardwareManager hw;
  torch::nn::Linear model;
  Tensor x;
  Tensor y;
  torch::optim::SGD optimizer;
  TrainStep step;
};

TEST(TrainStep, EqualsTheLoopWrittenByHand) {
  Regression by_hand(Precision::FP32);
  for (int i = 0; i < 5; ++i) {
    by_hand.optimizer.zero_grad();
    by_hand.loss().backward();
    by_hand.optimizer.step();
  }
  for (const Precision precision : {Precision::FP32, Precision::FP16, Precision::BF16}) {
    Regression run(precision, {.scaler = {.init_scale = 1024}});
    run.loss().backward();  // A stale gradient, which must not count.
    for (int i = 0; i < 5; ++i) EXPECT_TRUE(run.train().stepped());
    EXPECT_TRUE(
        close(run.weights(), by_hand.weights(), precision == Precision::FP32 ? 1e-6 : 1e-2));
    EXPECT_EQ(run.step.scaler().is_enabled(), precision == Precision::FP16);
    EXPECT_FALSE(run.model->weight.grad().defined());
  }
}

TEST(TrainStep, PartialAndUnevenWindowsAreWeightedRightly) {
  Regression whole(Precision::FP32);
  whole.train();
  Regression partial(Precision::FP32, {.accumulation_steps = 5});
  for (int64_t begin = 0; begin < 12; begin += 4)
    EXPECT_FALSE(partial.train(begin, begin + 4).stepped());
  EXPECT_TRUE(partial.step.flush().stepped());
  EXPECT_FALSE(partial.step.flush().stepped());
  EXPECT_TRUE(close(partial.weights(), whole.weights()));

  Regression uneven(Precision::FP32, {.accumulation_steps = 2});
  uneven.train(0, 9, 9);
  EXPECT_TRUE(uneven.train(9, 12, 3).stepped());
  EXPECT_TRUE(close(uneven.weights(), whole.weights()));
}

TEST(TrainStep, WarnsOfAnotherModelsOptimizer) {
  Regression run(Precision::FP32);
  torch::nn::Linear other = Regression::make_model(run.hw);
  std::string logged;
  const LogLevel level = log_level();
  set_log_level(LogLevel::Warning);
  set_log_sink([&](LogLevel, std::string_view message) { logged += message; });
  const TrainStep right(run.hw, *run.model, run.optimizer);
  EXPECT_EQ(logged, "");
  const TrainStep wrong(run.hw, *other, run.optimizer);
  EXPECT_THAT(logged, ::testing::HasSubstr("none of the model's parameters"));

  // As after add_lora: what the optimizer holds is frozen, and the model has new parameters.
  logged.clear();
  for (const Tensor& parameter : run.model->parameters()) parameter.set_requires_grad(false);
  run.model->register_parameter("adapter", at::zeros({1}));
  const TrainStep stale(run.hw, *run.model, run.optimizer);
  EXPECT_THAT(logged, ::testing::HasSubstr("none of the model's parameters"));
  set_log_sink({});
  set_log_level(level);
}

TEST(TrainStep, ClipsAfterUnscaling) {
  Regression exact(Precision::FP32);
  exact.loss().backward();
  const Tensor norm = at::cat({exact.model->weight.grad()[0], exact.model->bias.grad()}).norm();
  for (const double limit : {0.25, 100.0}) {
    Regression run(Precision::FP16, {.clip_norm = limit, .scaler = {.init_scale = 1024}});
    const Tensor before = run.weights();
    EXPECT_TRUE(close(run.train().grad_norm, norm, 1e-2));
    EXPECT_TRUE(close((run.weights() - before).norm() / 0.1, norm.clamp_max(limit), 1e-2));
  }
}

TEST(TrainStep, NaNLossesLeaveTheWeightsAndStayingAtTheFloorIsAnError) {
  for (const Precision precision : {Precision::FP16, Precision::FP32}) {
    Regression run(precision,
                   {.clip_norm = precision == Precision::FP16 ? 1.0 : 0.0, .skip_nonfinite = true});
    const Tensor before = run.weights();
    int errors = 0;
    for (int i = 0; i < 200; ++i) {
      const std::string error = error_of([&] { EXPECT_TRUE(run.train_on_nan().skipped()); });
      errors += static_cast<int>(error.find("100 steps in a row") != std::string::npos);
    }
    EXPECT_EQ(errors, precision == Precision::FP16 ? 1 : 2);
    EXPECT_TRUE(close(run.weights(), before, 0));
    EXPECT_EQ(run.step.scaler().get_scale(), 1);
    EXPECT_TRUE(run.train().stepped());
    EXPECT_GT((run.weights() - before).norm().item<double>(), 0.01);
  }
}

TEST(TrainStep, ChecksBf16Gradients) {
  Regression run(Precision::BF16, {.skip_nonfinite = true});
  run.model->to(at::kBFloat16);
  EXPECT_TRUE(run.train_on_nan().skipped());
  EXPECT_TRUE(run.train().stepped());
}

TEST(TrainStep, TakesSparseGradients) {
  HardwareManager hw({.device = test_device(), .precision = Precision::FP16});
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 1).sparse(true));
  hw.prepare_model(*table);
  torch::optim::SGD optimizer(table->parameters(), 1.0);
  TrainStep step(hw, *table, optimizer, {.clip_norm = 1});
  const Tensor before = table->weight.detach().clone();
  const auto result = step([&] { return table(hw.prepare_data(torch::tensor({2, 2}))).sum(); });
  EXPECT_TRUE(close(result.grad_norm, at::scalar_tensor(2)));
  EXPECT_TRUE(close((before - table->weight).flatten(), torch::tensor({0, 0, 1, 0, 0})));
}

TEST(TrainStep, RefusesBadLossesAndOptions) {
  Regression run(Precision::FP32);
  EXPECT_ERROR(run.step([&] { return run.model(run.x); }), "the loss has shape [12, 1]");
  EXPECT_ERROR(run.step([&] { return run.loss().detach(); }), "the loss has no gradient");
  EXPECT_ERROR(run.train(0, 12, -1), "weight is -1");
  EXPECT_ERROR(Regression(Precision::FP32, {.accumulation_steps = 0}), "accumulation_steps is 0");
  EXPECT_TRUE(run.train().stepped());
}

TEST(GradScaler, GrowsAndBacksOffAsPyTorchsDoes) {
  Regression run(Precision::FP32);
  GradScaler scaler({.init_scale = 8, .growth_interval = 2});
  std::vector<double> scales;
  for (const bool overflow : {false, false, false, true, false, false, true, true}) {
    run.optimizer.zero_grad();
    scaler.scale(run.loss() * (overflow ? INFINITY : 1)).backward();
    EXPECT_EQ(scaler.step(run.optimizer), !overflow);
    scaler.update();
    scales.push_back(scaler.get_scale());
  }
  EXPECT_EQ(scales, std::vector<double>({8, 16, 16, 8, 8, 16, 8, 4}));
}

TEST(GradScaler, RefusesCallsOutOfOrderAndRestoresItsState) {
  Regression run(Precision::FP32);
  GradScaler scaler;
  EXPECT_ERROR(scaler.update(), "needs a step()");
  scaler.scale(run.loss()).backward();
  scaler.unscale(run.optimizer);
  EXPECT_ERROR(scaler.unscale(run.optimizer), "already unscaled");
  scaler.step(run.optimizer);
  EXPECT_ERROR(scaler.step(run.optimizer), "already stepped");
  scaler.update();
  GradScaler restored({.init_scale = 2});
  restored.set_state(scaler.state());
  EXPECT_EQ(restored.get_scale(), 65536);
  EXPECT_EQ(restored.state().growth_tracker, 1);
  EXPECT_ERROR(GradScaler({.backoff_factor = 2}), "backoff_factor is 2");
}

}  // namespace
}  // namespace hearth::testing
