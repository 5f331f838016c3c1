// What Metrics writes. metric_files_test.cpp has what becomes of the files.
#include <hearth/train/batch_size.hpp>
#include <hearth/train/metrics.hpp>
#include <hearth/train/recommendations.hpp>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "support/metric_lines.hpp"
#include "support/one_weight.hpp"
#include "support/small_run.hpp"
#include "support/waits.hpp"
#include "train/compile.hpp"
#include "train/fake_graph.hpp"

namespace hearth::testing {
namespace {

using ::testing::ElementsAre;

constexpr MetricsOptions kOnRequest{.flush_steps = 1000, .flush_seconds = INFINITY};

/// The weight has fallen by each step's gradient times its rate.
struct SgdRun {
  explicit SgdRun(const TrainStepOptions& options = {}) : step(hw, model, optimizer, options) {}

  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
  OneWeight model;
  torch::optim::SGD optimizer{model.parameters(), 0.5};
  TrainStep step;
  TempFolder folder;
};

template <class Optimizer>
void expect_each_steps_numbers() {
  const TempFolder folder;
  SmallRun<Optimizer> run(0, Precision::FP16);
  run.step.scaler().set_state({.scale = 4});
  std::map<std::string, Series> expected;
  {
    const Metrics metrics(run.step, folder.path(), {.flush_steps = 3});
    for (int64_t step = 1; step <= 8; ++step) {
      expected["train/learning_rate"][step] = run.step.scheduler()->learning_rate();
      const StepResult result = run.step([&] { return run.loss() * (step == 2 ? 1e30 : 1); });
      expected["train/loss"][step] = result.loss.item<double>();
      expected["train/grad_norm"][step] = result.grad_norm.item<double>();
      expected["train/skipped"][step] = step == 2 ? 1 : 0;
      expected["train/loss_scale"][step] = run.step.scaler().get_scale();
      result.loss.zero_();
    }
  }
  auto written = read_metrics(folder.path());
  EXPECT_FALSE(std::isfinite(written["train/grad_norm"].at(2)));
  written["train/grad_norm"][2] = expected["train/grad_norm"][2] = 0;
  EXPECT_EQ(written, expected);
}

TEST(Metrics, HoldEachStepsNumbersWithAFusedOptimizer) { expect_each_steps_numbers<FusedAdamW>(); }

TEST(Metrics, HoldEachStepsNumbersWithOneOfLibTorchs) {
  expect_each_steps_numbers<torch::optim::SGD>();
}

TEST(Metrics, GiveTheRateThatWasUsedForEachGroup) {
  SgdRun run;
  run.optimizer.add_param_group(
      {{at::ones({1}).requires_grad_()}, std::make_unique<torch::optim::SGDOptions>(2)});
  torch::optim::StepLR halving(run.optimizer, 1, 0.5);
  run.step.set_lr_scheduler(halving);
  Metrics metrics(run.step, run.folder.path());
  Series fallen;
  for (int64_t step = 1; step <= 4; ++step) {
    const double before = run.model.value();
    run.step([&] { return run.model.w.sum(); });
    fallen[step] = before - run.model.value();
  }
  metrics.flush();
  auto written = read_metrics(run.folder.path());
  EXPECT_EQ(written["train/learning_rate"], fallen);
  EXPECT_EQ(written["train/learning_rate/1"].at(4), 4 * fallen[4]);
}

TEST(Metrics, SeeAScheduleThatTheStepDoesNotHold) {
  const TempFolder folder;
  HardwareManager hw({.device = "cpu"});
  OneWeight model;
  FusedAdam optimizer(model.parameters(), 0.5);
  Scheduler scheduler(optimizer, Schedule::constant(/*warmup_steps=*/3));
  TrainStep step(hw, model, optimizer);
  Metrics metrics(step, folder.path());
  for (int i = 0; i < 2; ++i) {
    step([&] { return model.w.sum(); });
    scheduler.step();
  }
  metrics.flush();
  EXPECT_EQ(read_metrics(folder.path())["train/learning_rate"], (Series{{1, 0.125}, {2, 0.25}}));
}

TEST(Metrics, GiveTheRateThatWasUsedUnderAFunctionWithState) {
  const TempFolder folder;
  HardwareManager hw({.device = "cpu"});
  OneWeight model;
  FusedAdam optimizer(model.parameters(), 0.5);
  double share = 1;  // As when the rate is lowered on a plateau.
  TrainStep step(hw, model, optimizer, {.lr_schedule = Schedule([&](int64_t) { return share; })});
  Metrics metrics(step, folder.path(), kOnRequest);
  for (int i = 0; i < 3; ++i, share /= 2) step([&] { return model.w.sum(); });
  metrics.flush();
  EXPECT_EQ(read_metrics(folder.path())["train/learning_rate"],
            (Series{{1, 0.5}, {2, 0.5}, {3, 0.25}}));
}

TEST(Metrics, AverageOverAWindow) {
  SgdRun run({.clip_norm = INFINITY, .accumulation_steps = 2});
  Metrics metrics(run.step, run.folder.path(), {.flush_steps = 1});
  const auto call = [&](double value, double weight) {
    const auto loss = [&] {
      metrics.log("within", value);
      return run.model.w.sum() - run.model.w.detach().sum() + value;
    };
    run.step(loss, weight);
    metrics.log("after", at::tensor({static_cast<int64_t>(value)}));
  };
  call(2, 3);
  call(6, 1);
  call(10, 1);
  run.step.flush();
  metrics.flush();
  auto written = read_metrics(run.folder.path());
  EXPECT_EQ(written["train/loss"], (Series{{1, 3}, {2, 10}}));
  EXPECT_EQ(written["train/grad_norm"], (Series{{1, 1}, {2, 1}}));
  EXPECT_EQ(written["within"], (Series{{1, 4}, {2, 10}}));
  EXPECT_EQ(written["after"], written["within"]);
  EXPECT_EQ(run.model.value(), 0);  // Nothing was clipped.
  EXPECT_FALSE(std::filesystem::exists(run.folder.path() / "metrics.discarded.jsonl"));
}

TEST(Metrics, LeaveOutTheLossOfADiscardedWindow) {
  SgdRun run({.accumulation_steps = 2});
  Metrics metrics(run.step, run.folder.path());
  run.step([&] { return 100 * run.model.w.sum(); });
  run.step.discard_window();
  for (int i = 0; i < 2; ++i) run.step([&] { return run.model.w.sum(); });
  metrics.flush();
  EXPECT_EQ(read_metrics(run.folder.path())["train/loss"], (Series{{1, 1}}));
}

TEST(Metrics, AddNoWaitToAStepAndReadTogether) {
  const auto waits_in_training = [](bool with_metrics) {
    const TempFolder folder;
    SmallRun run(0, Precision::FP16);
    std::optional<Metrics> metrics;
    if (with_metrics) metrics.emplace(run.step, folder.path(), kOnRequest);
    const HostWaits waits;
    for (int i = 0; i < 20; ++i) {
      const Tensor loss = run.step([&] { return run.loss(); }).loss;
      if (metrics) metrics->log("own", loss);
    }
    const auto in_training = std::pair(waits.count(), waits.calls("aten::stack"));
    if (!metrics) return in_training;
    metrics->flush();
    constexpr int kTypes = 3;  // float16, float32, and int64 for the schedule's position
    EXPECT_LE(waits.calls("aten::stack") - in_training.second, kTypes);
    EXPECT_EQ(read_metrics(folder.path())["own"].size(), 20);
    return in_training;
  };
  EXPECT_EQ(waits_in_training(true), waits_in_training(false));
}

TEST(Metrics, ReadManyValuesOfAnyTypeUnderAutocast) {
  SgdRun run;
  Metrics metrics(run.step, run.folder.path());
  const AutocastGuard autocast(c10::kCPU, Precision::BF16);
  metrics.log("half", at::full({1, 1}, 3, at::kHalf));
  metrics.log("bool", at::ones({}, at::kBool));
  const Tensor count = at::zeros({}, at::kDouble);
  for (int i = 0; i < 20001; ++i) metrics.log("count", count.fill_(i));
  metrics.flush();
  auto written = read_metrics(run.folder.path());
  EXPECT_EQ(written["half"], (Series{{0, 3}}));
  EXPECT_EQ(written["bool"], (Series{{0, 1}}));
  EXPECT_NEAR(written["count"][0], 10000, 1e-6);
}

TEST(Metrics, AreWrittenAfterTheirStepsOrSeconds) {
  for (const auto& [options, written] :
       {std::pair(MetricsOptions{.flush_steps = 2, .flush_seconds = INFINITY}, 4U),
        std::pair(MetricsOptions{.flush_seconds = 0}, 5U)}) {
    const TempFolder folder;
    SmallRun run;
    const Metrics metrics(run.step, folder.path(), options);
    run.train(5);
    EXPECT_EQ(read_metrics(folder.path())["train/loss"].size(), written);
  }
}

TEST(Metrics, AreTheSameForACompiledStep) {
  if (!test_device().is_cuda()) detail::emulate_graph_capture(capture_fake_graph);
  const auto train = [](bool compile) {
    const TempFolder folder;
    SmallRun run;
    Metrics metrics(run.step, folder.path());
    const LoggedWarnings warnings;
    const auto loss = [&](const std::vector<Tensor>&) {
      metrics.log("within", 1);
      return run.loss();
    };
    CompiledStep compiled = compile_model(run.step, loss);
    for (int i = 0; i < 8; ++i) compile ? compiled({}) : run.step([&] { return loss({}); });
    EXPECT_EQ(compiled.report().applied, compile);
    EXPECT_EQ(warnings.text.find("\"within\" is logged within") != std::string::npos, compile);
    metrics.flush();
    std::vector<double> values;
    for (const auto& [tag, series] : read_metrics(folder.path())) {
      if (tag == "within") continue;
      for (const auto& entry : series) values.push_back(entry.second);
    }
    EXPECT_EQ(values.size(), 8 * 4);
    return at::tensor(values);
  };
  EXPECT_TRUE(close(train(true), train(false)));
  detail::emulate_graph_capture({});
}

TEST(Metrics, HoldNothingOfARehearsal) {
  const TempFolder folder;
  SmallRun run;
  Metrics metrics(run.step, folder.path(), {.flush_steps = 1});
  const auto loss = [&](int64_t size) {
    metrics.log("trial", 1);
    return run.loss(size + 1);
  };
  run.train(1);
  (void)find_batch_size(run.step, loss, {.max = 4});
  (void)recommend(run.step, [&] { return loss(4); });
  run.state.preserve([&] { run.step([&] { return loss(4); }); });
  const auto forward = [&](const std::vector<Tensor>& in) {
    metrics.log("trial", 1);
    return run.model.forward(in[0]);
  };
  (void)compile_model(run.hw, run.model, forward, {at::randn({2, 3}, run.hw.device())});
  run.train(1);
  metrics.flush();
  auto written = read_metrics(folder.path());
  EXPECT_FALSE(written.contains("trial"));
  EXPECT_THAT(steps_of(written["train/loss"]), ElementsAre(1, 2));
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "metrics.discarded.jsonl"));
}

TEST(Metrics, RefuseBadInputByName) {
  SgdRun run;
  const auto& folder = run.folder.path();
  EXPECT_ERROR(Metrics(run.step, ""), "the folder's name is empty");
  EXPECT_ERROR(Metrics(run.step, folder, {.flush_steps = 0}), "flush_steps is 0");
  EXPECT_ERROR(Metrics(run.step, folder, {.flush_seconds = NAN}), "flush_seconds is nan");
  Metrics metrics(run.step, folder);
  EXPECT_ERROR(metrics.log("", 1), "the tag is empty");
  EXPECT_ERROR(metrics.log("caf\xe9", 1), "\"caf\\ufffd\" is not valid UTF-8");
  EXPECT_ERROR(metrics.log("train/loss", 1), "the step writes the tag \"train/loss\" itself");
  EXPECT_ERROR(metrics.log("train/learning_rate/1", 1), "itself");
  EXPECT_ERROR(metrics.log("a", Tensor()), "\"a\" is undefined");
  EXPECT_ERROR(metrics.log("a", at::ones({2})), "\"a\" has shape [2]");
  EXPECT_ERROR(metrics.log("a", at::ones({}, at::kComplexFloat)), "holds a real number");
  EXPECT_ERROR(metrics.log("a", at::ones({1}).to_sparse()), "a dense tensor");
  metrics.flush();
  EXPECT_TRUE(read_metrics(folder).empty());
}

}  // namespace
}  // namespace hearth::testing
