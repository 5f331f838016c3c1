// TrainStep with tied weights, any schedule, hooks, and optimizers that need a closure.
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "support/one_weight.hpp"

namespace hearth::testing {
namespace {

namespace optim = torch::optim;

struct AnyOptimizer : ::testing::Test {
  StepResult descend(TrainStep& step, double factor = 1) {
    return step([&] { return model.w.sum() * factor; });
  }

  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
  OneWeight model;
};

TEST_F(AnyOptimizer, StepsATiedWeightOnce) {
  model.register_parameter("tied", model.w);
  optim::SGD sgd(model.parameters(), 0.1);
  TrainStep step(hw, model, sgd);
  descend(step);
  EXPECT_FLOAT_EQ(model.value(), 0.9);
  optim::Adam adam(model.parameters(), 0.1);
  hw.backward_and_step(model.w.sum(), adam);
  EXPECT_NEAR(model.value(), 0.8, 1e-6);

  const LoggedWarnings warnings;
  sgd.add_param_group({{model.w}, std::make_unique<optim::SGDOptions>(5)});
  descend(step);
  EXPECT_NEAR(model.value(), 0.7, 1e-6);
  EXPECT_THAT(warnings.text, HasSubstr("groups 0 and 1"));
}

TEST_F(AnyOptimizer, WarnsOfHalfPrecisionWeightsWithoutAMasterCopy) {
  OneWeight half(at::kBFloat16);
  const LoggedWarnings warnings;
  FusedAdam fused(half.parameters());
  const TrainStep quiet(hw, half, fused);
  EXPECT_EQ(warnings.text, "");
  optim::Adam plain(half.parameters());
  const TrainStep warned(hw, half, plain);
  EXPECT_THAT(warnings.text, HasSubstr("FusedAdam"));
}

TEST_F(AnyOptimizer, AStrictResumeNamesWhatIsFrozenOrInAnotherOrder) {
  const TempFolder folder;
  const Tensor v = model.register_parameter("v", at::ones({1}));
  optim::Adam saved(std::vector{model.w, v}, 0.1);
  TrainStep saved_step(hw, model, saved);
  descend(saved_step);
  TrainingState(saved_step).save(folder.path() / "run");
  v.requires_grad_(false);
  optim::Adam other(std::vector{v, model.w}, 0.2);
  TrainStep step(hw, model, other);
  EXPECT_THAT(error_of([&] { TrainingState(step).load(folder.path() / "run", {.strict = true}); }),
              ::testing::AllOf(HasSubstr("frozen weights"), HasSubstr("[v, w]"), HasSubstr("0.2")));
}

TEST(Schedule, HasTheUsualShapes) {
  const auto shares = [](const Schedule& schedule) {
    Tensor all = at::empty({8}, at::kDouble);
    for (int64_t step = 0; step < 8; ++step) all[step] = schedule(step);
    return all;
  };
  EXPECT_TRUE(close(shares(Schedule::constant(3)), at::tensor({.25, .5, .75, 1., 1., 1., 1., 1.})));
  EXPECT_TRUE(
      close(shares(Schedule::linear({1, 5, 0.2})), at::tensor({.5, 1., .8, .6, .4, .2, .2, .2})));
  EXPECT_TRUE(
      close(shares(Schedule::cosine({1, 4})), at::tensor({.5, 1., .75, .25, 0., 0., 0., 0.})));
  EXPECT_TRUE(close(shares(Schedule::step_decay({1, 3, 0.5})),
                    at::tensor({.5, 1., 1., .5, .5, .5, .25, .25})));
  EXPECT_TRUE(close(shares(Schedule::warmup_stable_decay({1, 6, 2})),
                    at::tensor({.5, 1., 1., 1., 1., .5, 0., 0.})));
  EXPECT_ERROR(Schedule::step_decay({}), "step_size is 0");
  EXPECT_ERROR(Schedule::warmup_stable_decay({3, 6, 4}), "decay_steps is 4");
  EXPECT_ERROR(Schedule([](int64_t) { return -1.0; })(7), "gives -1 for step 7");
}

TEST_F(AnyOptimizer, FollowsAFunctionAndStaysOnASkippedStep) {
  optim::SGD plain(model.parameters(), 0.1);
  FusedAdam fused(model.parameters(), 0.1);
  for (optim::Optimizer* optimizer : std::array<optim::Optimizer*, 2>{&plain, &fused}) {
    const double before = model.value();
    TrainStep step(hw, model, *optimizer,
                   {.lr_schedule = [](int64_t s) { return 1.0 / (1 << s); }});
    for (const double factor : {1.0, double{NAN}, 1.0, 1.0}) descend(step, factor);
    EXPECT_NEAR(before - model.value(), 0.175, 1e-6);
    EXPECT_NE(step.obstacle_to_replay(), "");
  }
  EXPECT_ERROR(
      TrainStep(hw, model, plain, {.schedule = {{0, 1}}, .lr_schedule = Schedule::constant()}),
      "both");
}

TEST_F(AnyOptimizer, AScheduleTakesInANewGroupAndThrowsBeforeTheStep) {
  optim::SGD optimizer(model.parameters(), 0.1);
  TrainStep step(hw, model, optimizer, {.lr_schedule = [](int64_t s) { return s < 2 ? 0.5 : -1; }});
  const Tensor added = at::ones({1}).requires_grad_();
  optimizer.add_param_group(std::vector{added});
  const auto loss = [&] { return (model.w + added).sum(); };
  step(loss);
  EXPECT_ERROR(step(loss), "gives -1 for step 2");
  EXPECT_FLOAT_EQ(model.value(), 0.95);
  EXPECT_FLOAT_EQ(added.item<float>(), 0.95);
}

TEST_F(AnyOptimizer, FollowsLibTorchsScheduler) {
  optim::SGD optimizer(model.parameters(), 0.1);
  optim::StepLR scheduler(optimizer, 1, 0.5);
  TrainStep step(hw, model, optimizer);
  step.set_lr_scheduler(scheduler);
  for (const double factor : {1.0, double{NAN}, 1.0, 1.0}) descend(step, factor);
  EXPECT_NEAR(model.value(), 1 - 0.1 - 0.1 - 0.05, 1e-6);  // StepLR's first call changes nothing.
}

TEST_F(AnyOptimizer, ASecondScheduleStartsFromThePeakAgain) {
  optim::SGD optimizer(model.parameters(), 0.1);
  const auto rate = [&] { return optimizer.param_groups()[0].options().get_lr(); };
  WarmupCosine first(optimizer, {0, 1});
  first.step();
  EXPECT_EQ(rate(), 0);
  for (int round = 0; round < 2; ++round) {
    WarmupCosine next(optimizer, {0, 1});
    EXPECT_EQ(rate(), 0.1);
    next.step();
  }
  optimizer.param_groups()[0].options().set_lr(0.3);
  EXPECT_EQ(Scheduler(optimizer, Schedule::constant()).learning_rate(), 0.3);
}

TEST_F(AnyOptimizer, LbfgsFindsTheMinimum) {
  optim::LBFGS optimizer(model.parameters(), optim::LBFGSOptions(1));
  TrainStep step(hw, model, optimizer);
  const StepResult result = step([&] { return (model.w - 3).square().sum(); });
  EXPECT_TRUE(result.stepped());
  EXPECT_EQ(result.loss.item<float>(), 4);
  EXPECT_NEAR(model.value(), 3, 1e-5);
  EXPECT_ERROR(step.set_accumulation_steps(2), "LBFGS evaluates");
}

TEST_F(AnyOptimizer, LbfgsIsUndoneWhenALaterEvaluationFails) {
  const auto train = [&](bool with_failures) {
    OneWeight own;
    optim::LBFGS optimizer(own.parameters(), optim::LBFGSOptions(0.5).max_iter(4));
    TrainStep step(hw, own, optimizer);
    const auto loss = [&] { return (own.w - 3).pow(4).sum(); };
    step(loss);
    if (with_failures) {
      int calls = 0;
      EXPECT_TRUE(step([&] { return loss() * (++calls == 3 ? NAN : 1); }).skipped());
      calls = 0;
      EXPECT_ERROR(step([&] { return ++calls == 3 ? Tensor() : loss(); }), "undefined");
    }
    step(loss);
    return own.value();
  };
  EXPECT_EQ(train(true), train(false));
}

/// Steps by the gradient at w + 1, as sharpness-aware minimisation does in its way.
struct LooksAhead : optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure closure) override {
    const at::NoGradGuard no_grad;
    const Tensor w = param_groups()[0].params()[0];
    w.add_(1);
    Tensor loss = closure();
    w.sub_(1);
    SGD::step();
    return loss;
  }
};

TEST_F(AnyOptimizer, OnlyAnOptimizerThatAsksGetsAClosure) {
  int calls = 0;
  const auto loss = [&] { return ++calls, model.w.square().sum() / 2; };
  LooksAhead ahead(model.parameters(), 0.1);
  TrainStep(hw, model, ahead)(loss);
  EXPECT_NEAR(model.value(), 0.8, 1e-6);
  EXPECT_EQ(calls, 2);
  struct Derived : optim::SGD {
    using SGD::SGD;
    Tensor step(LossClosure closure) override {
      TORCH_CHECK(!closure, "this optimizer takes no closure");
      return SGD::step();
    }
  } plain(model.parameters(), 0.5);
  TrainStep(hw, model, plain)(loss);
  EXPECT_NEAR(model.value(), 0.4, 1e-6);
  EXPECT_EQ(calls, 3);
}

TEST_F(AnyOptimizer, TakesAStateThatCannotBeCloned) {
  struct Own : optim::SGD {
    using SGD::SGD;
  } optimizer(model.parameters(), 0.1);
  optimizer.state()[model.w.unsafeGetTensorImpl()] = std::make_unique<optim::OptimizerParamState>();
  TrainStep step(hw, model, optimizer);
  descend(step);
  EXPECT_FLOAT_EQ(model.value(), 0.9);
}

TEST_F(AnyOptimizer, HooksSeeEachWindowWhileTheyLive) {
  optim::SGD optimizer(model.parameters(), 0.1);
  TrainStep step(hw, model, optimizer, {.clip_norm = 1, .accumulation_steps = 2});
  std::vector<float> gradients;
  std::vector<int64_t> steps;
  Hook first =
      step.on_gradients([&](const Tensor&) { gradients.push_back(model.w.grad().item<float>()); });
  const Hook second = step.on_step([&](const StepResult&) { steps.push_back(step.steps()); });
  for (int call = 0; call < 2; ++call) descend(step, 3);
  step.rehearse([&] { descend(step), descend(step); });
  first.remove();
  descend(step);
  step.flush();
  EXPECT_THAT(gradients, ::testing::ElementsAre(3));
  EXPECT_THAT(steps, ::testing::ElementsAre(1, 2));
  EXPECT_NEAR(model.value(), 0.8, 1e-5);
}

}  // namespace
}  // namespace hearth::testing
