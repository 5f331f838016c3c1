#include <hearth/train/fused_adam.hpp>
#include <hearth/train/schedule.hpp>
#include <torch/autograd.h>

#include "cli/workloads/dqn.hpp"
#include "cli/workloads/mamba2.hpp"
#include "cli/workloads/ppo.hpp"
#include "cli/workloads/tft.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

using namespace workloads;

/// Noise in every feature, for a test to plant its answer in.
Market noise_market() {
  at::set_num_threads(1);
  at::manual_seed(0);
  Market market(generated_bars(), at::kCPU);
  market.features.normal_();
  return market;
}

/// Each return is 1 or -1, and the range of the bar before it tells which. The best trader earns 1
/// a step, less the cost of turning round half the time.
Market foretold_market() {
  Market market = noise_market();
  const Tensor sign = market.features.select(1, 1).sign_();
  market.returns().copy_(sign.roll(1));
  return market;
}

Score trained(Workload& workload, int steps, int64_t batch, double rate) {
  FusedAdam optimizer(workload.parameters(), rate);
  WarmupCosine schedule(optimizer, {.warmup_steps = 20, .total_steps = steps, .final_ratio = 0.1});
  for (int i = 0; i < steps; ++i) {
    workload.advance();
    optimizer.zero_grad();
    workload.loss(batch).backward();
    optimizer.step();
    schedule.step();
  }
  workload.eval();
  const at::NoGradGuard no_grad;
  return *workload.score();
}

TEST(Workloads, DqnLearnsTheBestPolicyAndItsValue) {
  Dqn dqn(foretold_market(), /*discount=*/0.5);
  EXPECT_NEAR(trained(dqn, 600, 128, 2e-3).value, 1 - Trading::kCost, 0.01);
  EXPECT_NEAR(dqn.mean_value(), (1 - Trading::kCost) / (1 - 0.5), 0.1);
}

TEST(Workloads, PpoLearnsTheBestPolicy) {
  Ppo ppo(foretold_market());
  EXPECT_NEAR(trained(ppo, 500, 256, 2e-3).value, 1 - Trading::kCost, 0.01);
}

TEST(Workloads, PpoSumsAdvantagesUpToACutAndClipsOnlyGains) {
  const Tensor sums = advantages(at::tensor({1.0, 2.0, 4.0, 8.0}).unsqueeze(1),
                                 at::tensor({0.0, 1.0, 0.0, 0.0}).unsqueeze(1), 0.5);
  EXPECT_TRUE(close(sums.flatten(), at::tensor({2, 2, 8, 8})));
  const Tensor ratio = at::tensor({1.5, 1.5, 0.5, 0.5}).requires_grad_();
  clipped_objective(ratio, at::tensor({4.0, -4.0, 4.0, -4.0}), 0.2).backward();
  EXPECT_TRUE(close(ratio.grad(), at::tensor({0, -1, 1, 0})));
}

TEST(Workloads, TheChunkedStateSpaceEqualsTheRecurrence) {
  for (const int64_t length : {1, 8, 21}) {
    const auto random = [](at::IntArrayRef shape) {
      return at::rand(shape, at::kDouble).requires_grad_();
    };
    const std::vector in{random({2, length, 3, 4}), random({2, length, 3}), random({2, length, 5}),
                         random({2, length, 5})};
    Tensor state = at::zeros({2, 3, 4, 5}, at::kDouble);
    std::vector<Tensor> steps;
    for (int64_t t = 0; t < length; ++t) {
      const auto now = [&](int i) { return in[i].select(1, t); };
      state =
          (-now(1)).exp().view({2, 3, 1, 1}) * state + at::einsum("bhp,bn->bhpn", {now(0), now(2)});
      steps.push_back(at::einsum("bhpn,bn->bhp", {state, now(3)}));
    }
    const Tensor plain = at::stack(steps, 1);
    const Tensor chunked = chunked_state_space(in[0], -in[1], in[2], in[3], 8);
    EXPECT_TRUE(close(chunked, plain, 1e-12));
    const auto gradients = [&](const Tensor& y) {
      return at::flatten_dense_tensors(torch::autograd::grad({y.square().sum()}, in));
    };
    EXPECT_TRUE(close(gradients(chunked), gradients(plain), 1e-12));
  }
}

TEST(Workloads, Mamba2LearnsAMemoryLongerThanItsConvolutions) {
  Market market = noise_market();
  market.features = at::randn({300'000, Market::kFeatures});  // too many to learn by heart
  market.split = 200'000;
  // A fading sum of earlier ranges. The convolutions reach 7 steps, which leaves 23% of it.
  Tensor sum = at::zeros({market.rows()});
  for (int64_t lag = 1; lag < 60; ++lag)
    sum += std::pow(0.9, lag) * market.features.select(1, 1).roll(lag);
  // The returns are an input too, so noise hides what they would give away.
  market.returns().copy_(sum / sum.std() + at::randn_like(sum));
  Mamba2 mamba(market);
  const Score score = trained(mamba, 300, 4, 6e-3);
  EXPECT_NEAR(score.value, 1, 0.13);
  EXPECT_NEAR(score.rule_value, 2, 0.3);
}

TEST(Workloads, TftLearnsTheQuantilesAndWhichVariableMatters) {
  Market market = noise_market();
  market.returns().copy_(market.features.select(1, 2).roll(1) + 0.3 * at::randn({market.rows()}));
  Tft tft(market);
  const Score score = trained(tft, 500, 16, 8e-3);
  EXPECT_LT(score.value, 0.9 * score.rule_value);
  const at::NoGradGuard no_grad;
  const Tensor rows = market.test_stretches(tft.context(), Tft::kHorizon);
  const Tensor guess = tft.predict(rows);
  const Tensor share_below = tft.truth(rows).lt(guess).to(at::kFloat).flatten(0, 1).mean(0);
  EXPECT_TRUE(close(share_below, at::tensor({0.1, 0.5, 0.9}), 0.08)) << share_below;
  EXPECT_NEAR(
      (guess.select(1, 0).select(1, 2) - guess.select(1, 0).select(1, 0)).mean().item<double>(),
      2 * 1.28 * 0.3, 0.25);
  EXPECT_EQ(tft.importance(rows).argmax().item<int>(), 2);
}

TEST(Workloads, TrainingNeverSeesTheTestPeriod) {
  data::BarSeries bars = generated_bars();
  for (Tensor* column :
       {&bars.time, &bars.open, &bars.high, &bars.low, &bars.close, &bars.volume}) {
    *column = column->slice(0, 0, Market::kFewestBars).clone();
  }
  const int64_t first_test_bar = Market(bars, at::kCPU).split + 1;
  for (const Tensor& column : {bars.open, bars.high, bars.low, bars.close, bars.volume})
    column.slice(0, first_test_bar).fill_(NAN);
  const Market market(bars, at::kCPU);
  for (const std::shared_ptr<Workload>& workload : std::vector<std::shared_ptr<Workload>>{
           std::make_shared<Dqn>(market), std::make_shared<Ppo>(market),
           std::make_shared<Mamba2>(market), std::make_shared<Tft>(market)}) {
    EXPECT_TRUE(std::isnan(trained(*workload, 20, 64, 1e-3).value));
    EXPECT_TRUE(at::flatten_dense_tensors(workload->parameters()).isfinite().all().item<bool>())
        << workload->name();
  }
}

TEST(Workloads, APredictionDoesNotDependOnLaterBars) {
  const Market market = noise_market();
  Mamba2 mamba(market);
  Tft tft(market);
  tft.eval();
  const Tensor rows = at::arange(tft.context() + Tft::kHorizon).unsqueeze(0);
  const auto predictions = [&] {
    return at::cat(
        {mamba.predict(market.features.index({rows})).slice(1, 0, tft.context()).flatten(),
         tft.predict(rows).flatten()});
  };
  const Tensor before = predictions();
  market.features.slice(0, tft.context()).normal_();
  EXPECT_TRUE(close(predictions(), before, 0));
}

}  // namespace
}  // namespace hearth::testing
