#include <hearth/bench/stability.hpp>
#include <torch/optim/sgd.h>

#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

/// A linear regression by SGD, on batches of two with noisy labels.
struct NoisyRegression {
  NoisyRegression(uint64_t seed, double rate, Precision precision = Precision::FP32)
      : hw({.device = "cpu", .precision = precision}),
        model((at::manual_seed(seed), 8), 1),
        optimizer(model->parameters(), rate),
        step(hw, *model, optimizer, {.skip_nonfinite = false}),
        validator(step) {}

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      const Tensor x = at::randn({2, 8});
      step([&] { return at::mse_loss(model(x), 2 * x.sum(1, true) + at::randn({2, 1})); });
    }
  }

  HardwareManager hw;
  torch::nn::Linear model;
  torch::optim::SGD optimizer;
  TrainStep step;
  StabilityValidator validator;
};

TEST(StabilityValidator, FindsNothingInNoisyHealthyRuns) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    NoisyRegression run(seed, 0.01);
    run.train(20);
    EXPECT_EQ(run.validator.trend(), LossTrend::Unknown);
    run.train(180);
    EXPECT_EQ(run.validator.trend(), LossTrend::Converging);
    run.train(500);
    EXPECT_EQ(run.validator.trend(), LossTrend::Flat);
    EXPECT_TRUE(run.validator.findings().empty());
  }
}

TEST(StabilityValidator, SeesARunDivergeBeforeItIsNaN) {
  NoisyRegression run(0, 0.3);
  run.train(45);
  EXPECT_EQ(run.validator.trend(), LossTrend::Diverging);
  EXPECT_FALSE(run.validator.stable());
  const auto kinds = [&](Instability kind) {
    return std::ranges::count(run.validator.findings(), kind, &StabilityFinding::kind);
  };
  EXPECT_EQ(run.validator.findings().at(0).parameter, "weight");
  EXPECT_EQ(kinds(Instability::ExplodingGradient), 2);
  EXPECT_EQ(kinds(Instability::NonFiniteLoss), 0);
  run.train(600);
  EXPECT_EQ(kinds(Instability::NonFiniteLoss), 1);
  EXPECT_EQ(kinds(Instability::NonFiniteGradient), 2);
  EXPECT_EQ(run.validator.trend(), LossTrend::Diverging);
}

TEST(StabilityValidator, TakesLossScalingsOverflowsAsNormal) {
  NoisyRegression run(0, 0.01, Precision::FP16);
  run.train(50);
  EXPECT_LT(run.step.scaler().get_scale(), 65536);
  EXPECT_TRUE(run.validator.findings().empty());
}

TEST(StabilityValidator, NamesTheLayerWhereGradientsVanish) {
  at::manual_seed(0);
  torch::nn::Module deep;
  std::vector<torch::nn::Linear> layers;
  for (int i = 0; i < 16; ++i)
    layers.push_back(deep.register_module(std::to_string(i), torch::nn::Linear(4, 4)));
  StabilityValidator validator(deep, {.vanishing_steps = 3});
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(validator.findings().empty());
    Tensor x = at::randn({4, 4});
    for (auto& layer : layers) x = layer(x).sigmoid();
    deep.zero_grad();
    x.mean().backward();
    validator.check(x.mean());
  }
  EXPECT_EQ(validator.findings().at(0).kind, Instability::VanishingGradient);
  EXPECT_EQ(validator.findings().at(0).parameter, "0.weight");
  EXPECT_EQ(std::ranges::count(validator.findings(), "15.weight", &StabilityFinding::parameter), 0);
  EXPECT_TRUE(validator.stable());
}

}  // namespace
}  // namespace hearth::testing
