#include <hearth/bench/memory_profiler.hpp>
#include <hearth/bench/performance_tracker.hpp>

#include <numeric>
#include <random>

#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

TEST(Statistics, MatchesTheTextbook) {
  std::vector<double> values(20);
  std::iota(values.rbegin(), values.rend(), 1);
  values[0] = 1000;
  const Statistics s(values);
  EXPECT_EQ(s.samples, values);
  EXPECT_EQ(std::tie(s.median, s.mean, s.outliers), std::tuple(10.5, 59.5, 1));
  EXPECT_EQ(std::tie(s.interval_low, s.interval_high), std::tuple(6, 15));  // the sign test's ranks
  EXPECT_DOUBLE_EQ(s.percentile(25), 5.75);
  EXPECT_DOUBLE_EQ(s.stddev, at::tensor(values, at::kDouble).std().item<double>());
  EXPECT_ERROR(Statistics(std::vector<double>{}), "at least one sample");
}

TEST(Statistics, ItsIntervalHoldsTheTrueMedianOfSkewedNoise) {
  std::mt19937 random(0);
  std::exponential_distribution<> noise;
  for (const int count : {30, 1500}) {
    int held = 0;
    for (int trial = 0; trial < 400; ++trial) {
      std::vector<double> values(count);
      for (double& value : values) value = noise(random);
      const Statistics s(values);
      held += static_cast<int>(s.interval_low <= std::log(2) && std::log(2) <= s.interval_high);
    }
    EXPECT_NEAR(held / 400.0, 0.955, 0.03);
  }
}

TEST(StatisticalSampler, StopsAtTheToleranceTheCountOrTheTimeLimit) {
  const HardwareManager hw({.device = test_device()});
  const auto run = [&](StatisticalSamplerOptions options) {
    int calls = 0;
    const Statistics s =
        StatisticalSampler(hw, options).measure([&] { usleep(100 * (1 + calls++ % 3)); });
    EXPECT_EQ(calls, std::ssize(s.samples) + options.warmup);
    EXPECT_GE(s.median, 0.1);
    return s.samples.size();
  };
  const std::chrono::hours never(1);
  EXPECT_EQ(run({.tolerance = 1e9, .time_limit = never}), 10);
  EXPECT_EQ(run({.max_samples = 40, .tolerance = 0, .time_limit = never}), 40);
  EXPECT_EQ(run({.time_limit = {}}), 1);
}

TEST(BenchmarkModel, TimesBothModesAndLeavesTheRunAsItWas) {
  SmallRun twin;
  twin.train(6);
  SmallRun run;
  run.train(3);
  std::map<bool, int> calls;
  const auto loss = [&] {
    EXPECT_EQ(run.model.is_training(), at::GradMode::is_enabled());
    ++calls[run.model.is_training()];
    return run.loss(4096);
  };
  const ModelBenchmark found = benchmark_model(
      run.step, loss, 4096, {.max_samples = 4, .time_limit = std::chrono::hours(1)});
  EXPECT_EQ(calls, (std::map<bool, int>{{false, 7}, {true, 7}}));
  EXPECT_GT(found.training.peak_memory_bytes, found.inference.peak_memory_bytes);
  EXPECT_DOUBLE_EQ(found.training.samples_per_second * found.training.milliseconds.median, 4096e3);
  run.train(3);
  EXPECT_TRUE(run.weights().equal(twin.weights()));
}

TEST(MemoryProfiler, GivesEachScopeItsOwnPeak) {
  const HardwareManager hw({.device = test_device()});
  const auto kib = [&](int64_t count) { return at::empty({count, 256}, hw.device()); };
  MemoryProfiler profiler(hw);
  const uint64_t base = profiler.peak();
  Tensor kept;
  {
    const auto outer = profiler.scope("outer");
    (void)kib(800);
    const auto inner = profiler.scope("inner");
    kept = kib(100);
  }
  profiler.snapshot("first");
  profiler.snapshot("second");
  std::string seen;
  for (const MemoryRecord& r : profiler.records()) {
    seen += c10::str(r.label, ' ', (r.before - base) / 1024, ' ', (r.after - base) / 1024, ' ',
                     (r.peak - base) / 1024, ';');
  }
  EXPECT_EQ(seen, "inner 0 100 100;outer 0 100 800;first 0 100 800;second 100 100 100;");
  EXPECT_EQ(profiler.peak() - base, 800 * 1024);
  EXPECT_THAT(profiler.report(), HasSubstr("outer"));
}

TEST(MemoryProfiler, TellsALeakFromAnOptimizersFirstState) {
  for (const bool leak : {false, true}) {
    SmallRun run;
    MemoryProfiler profiler(run.hw);
    std::vector<Tensor> history;
    for (int i = 0; i < 12; ++i) {
      if (i > 0) run.train(1);
      if (leak) history.push_back(at::empty({1024}, run.hw.device()));
      profiler.end_step();
    }
    EXPECT_EQ(profiler.growth_per_step(), leak ? 4096 : 0);
  }
}

TEST(PerformanceTracker, FlagsOnlyWhatIsBeyondTheThresholdAndTheNoise) {
  const HardwareManager hw;
  const Baseline stored = read_baseline("tests/stored/baseline-v1.json");  // 10, from 9.5 to 12
  const auto verdict = [&](std::vector<double> samples, double threshold = 0.1) {
    PerformanceTracker tracker(hw);
    tracker.record("step_ms", Statistics(std::move(samples)));
    const BaselineComparison result = tracker.compare(stored, threshold);
    EXPECT_EQ(result.exit_code(), result.changes.at(0).verdict == Verdict::Regression ? 1 : 0);
    EXPECT_THAT(result.report(), HasSubstr("cpu was A processor"));
    return result.changes.at(0).verdict;
  };
  EXPECT_EQ(verdict({13, 14, 15}), Verdict::Regression);
  EXPECT_EQ(verdict({13, 14, 15}, 0.5), Verdict::Same);
  EXPECT_EQ(verdict({11, 14, 17}), Verdict::Same);
  EXPECT_EQ(verdict({11.5}), Verdict::Same);
  EXPECT_EQ(verdict({7, 8, 9}), Verdict::Improvement);
}

TEST(PerformanceTracker, ReadsWhatItSavesAndRefusesTheRest) {
  TempFolder folder;
  const HardwareManager hw;
  PerformanceTracker tracker(hw);
  tracker.record("a", 0.1);
  tracker.save(folder.path() / "saved");
  tracker.record("b", 1);
  const BaselineComparison same = tracker.compare(read_baseline(folder.path() / "saved"), 0);
  EXPECT_EQ(same.warnings, std::vector<std::string>{"the baseline lacks b"});
  EXPECT_EQ(same.changes.at(0).verdict, Verdict::Same);
  EXPECT_ERROR(tracker.compare({}), "nothing was compared");
  for (const auto& [content, cause] : std::map<std::string, std::string>{
           {"{", "not valid JSON"},
           {"{}", "not a Hearth baseline"},
           {R"({"hearth.baseline": 2})", "format version 2"},
           {R"({"hearth.baseline": 1, "hardware": {}, "figures": {"a": {"value": 1}}})",
            "figure \"a\" needs"},
           {std::string(17 << 20, ' '), "beyond the limit"}}) {
    const auto file = folder.write("bad", content);
    EXPECT_THAT(error_of([&] { read_baseline(file); }),
                ::testing::AllOf(HasSubstr("bad: "), HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace hearth::testing
