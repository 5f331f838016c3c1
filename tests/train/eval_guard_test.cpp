#include <hearth/train/eval_guard.hpp>

#include "support/small_run.hpp"
#include "support/waits.hpp"
#include "train/compile.hpp"
#include "train/fake_graph.hpp"

namespace hearth::testing {
namespace {

TEST(EvalGuard, EvaluatesAndGivesEachModuleItsOwnModeBack) {
  SmallRun run(0, Precision::BF16);
  run.model.norm->eval();
  const Tensor x = at::randn({8, 3}, run.hw.device());
  const auto evaluate_and_fail = [&] {
    const HostWaits waits;
    const EvalGuard evaluating(run.step);
    EXPECT_EQ(waits.count(), 0);
    EXPECT_FALSE(run.model.is_training() || run.model.linear->is_training());
    const Tensor y = run.model.linear(x);
    EXPECT_FALSE(y.requires_grad());
    EXPECT_EQ(y.scalar_type(), at::kBFloat16);
    TORCH_CHECK(false, "a bad batch");
  };
  EXPECT_ERROR(evaluate_and_fail(), "a bad batch");
  EXPECT_TRUE(run.model.is_training() && run.model.linear->is_training());
  EXPECT_FALSE(run.model.norm->is_training());
  EXPECT_TRUE(run.model.linear(x).requires_grad());
  EXPECT_EQ(run.model.linear(x).scalar_type(), at::kFloat);
}

TEST(EvalGuard, NestsAndTakesAnotherPrecision) {
  SmallRun run(0, Precision::BF16);
  const Tensor x = at::randn({8, 3}, run.hw.device());
  const EvalGuard outer(run.step);
  {
    const EvalGuard inner(run.hw, *run.model.linear, {.precision = Precision::FP32});
    EXPECT_EQ(run.model.linear(x).scalar_type(), at::kFloat);
  }
  EXPECT_FALSE(run.model.linear->is_training());
  EXPECT_FALSE(run.model.linear(x).requires_grad());
  EXPECT_EQ(run.model.linear(x).scalar_type(), at::kBFloat16);
}

TEST(EvalGuard, LeavesAnOpenWindowAndTheRandomStreamAlone) {
  const auto train = [](std::optional<EvalOptions> evaluation) {
    SmallRun run;
    run.step.set_accumulation_steps(3);
    for (int call = 0; call < 9; ++call) {
      run.train(1);
      if (!evaluation) continue;
      const EvalGuard evaluating(run.step, *evaluation);
      run.loss();  // It draws its input.
    }
    return run.weights();
  };
  EXPECT_TRUE(train(EvalOptions{}).equal(train(std::nullopt)));
  EXPECT_FALSE(train(EvalOptions{.restore_random = false}).equal(train(std::nullopt)));
}

TEST(EvalGuard, LetsACompiledStepKeepItsGraph) {
  if (!test_device().is_cuda()) detail::emulate_graph_capture(capture_fake_graph);
  SmallRun run;
  run.model.norm->eval();
  CompiledStep compiled = compile_model(run.step, [&](const auto&) { return run.loss(); });
  for (int i = 0; i < 7; ++i) {
    compiled({});
    EXPECT_EQ(compiled.report().applied, i >= 3) << compiled.report().reason;
    const EvalGuard evaluating(run.step);
    run.loss();
  }
  detail::emulate_graph_capture({});
}

}  // namespace
}  // namespace hearth::testing
