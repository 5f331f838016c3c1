#include <hearth/bench/memory_profiler.hpp>
#include <hearth/detail/atomic_file.hpp>
#include <hearth/train/batch_size.hpp>
#include <hearth/train/eval_guard.hpp>
#include <hearth/train/fused_adam.hpp>

#include <iostream>

#include "cli/bench/results.hpp"
#include "cli/commands.hpp"
#include "cli/workloads/market.hpp"

namespace hearth::cli {
namespace {

using workloads::Market;

constexpr int64_t kWarmupSteps = 5;

data::BarSeries chosen_series(const BenchArguments& a) {
  if (!a.data) return workloads::generated_bars();
  const data::MarketData market = data::read_bars(*a.data, a.market);
  const std::vector<data::BarSeries>& all = market.series;
  TORCH_CHECK(!all.empty(), *a.data, ": there are no bars in it");
  const auto series =
      a.symbol ? std::ranges::find(all, *a.symbol, &data::BarSeries::symbol)
               : std::ranges::max_element(all, {}, [](const auto& s) { return s.close.numel(); });
  TORCH_CHECK(series != all.end(), *a.data, ": there is no symbol ", *a.symbol,
              "; `hearth data` lists them");
  TORCH_CHECK(series->close.numel() >= Market::kFewestBars, *a.data, ": ", series->symbol, " has ",
              series->close.numel(), " bars; expected at least ", Market::kFewestBars);
  std::cerr << market.report.text();
  if (all.size() > 1)
    std::cerr << "Of " << all.size() << " symbols, only " << series->symbol << " is used\n";
  return *series;
}

/// What a workload's figures start with. The batch size comes next.
std::string figure_prefix(std::string_view workload) { return c10::str(workload, "/batch-"); }

std::optional<int64_t> batch_in(const std::optional<Baseline>& baseline,
                                std::string_view workload) {
  if (!baseline) return std::nullopt;
  const std::string prefix = figure_prefix(workload);
  const auto figure = baseline->figures.lower_bound(prefix);
  if (figure == baseline->figures.end() || !figure->first.starts_with(prefix)) return std::nullopt;
  const int64_t batch = std::strtoll(figure->first.substr(prefix.size()).c_str(), nullptr, 10);
  return batch > 0 ? std::optional(batch) : std::nullopt;
}

WorkloadResult train(HardwareManager& hw, workloads::Workload& workload, const WorkloadInfo& info,
                     const BenchArguments& a, const std::optional<Baseline>& baseline) {
  hw.prepare_model(workload);
  FusedAdamW optimizer(workload.parameters(), a.learning_rate);
  // A run that diverges is a result here, and no error.
  TrainStep step(hw, workload, optimizer, {.clip_norm = 1, .scaler = {.patience = INT64_MAX}});
  WorkloadResult result{std::string(info.name), a.batch.value_or(info.batch)};
  for (const at::Tensor& parameter : workload.parameters()) result.parameters += parameter.numel();
  if (a.find_batch_size) {
    // A search goes by noisy times, and only runs of one size can be compared.
    const std::optional<int64_t> known = batch_in(baseline, info.name);
    result.batch = known ? *known
                         : find_batch_size(step, [&](int64_t size) { return workload.loss(size); },
                                           {.goal = BatchGoal::Throughput})
                               .batch_size;
  }

  const StabilityValidator validator(step);
  const auto take_step = [&] {
    workload.advance();
    return step([&] { return workload.loss(result.batch); }).loss.item<double>();
  };
  for (int64_t i = 0; i < kWarmupSteps; ++i) take_step();
  MemoryProfiler memory(hw);
  const StatisticalSampler sampler(hw, {.warmup = 0,
                                        .min_samples = a.steps,
                                        .max_samples = a.steps,
                                        .time_limit = std::chrono::years(1)});
  result.step_ms = sampler.measure([&] {
    result.losses.push_back(take_step());
    memory.end_step();
  });
  for (const MemoryRecord& record : memory.steps())
    result.peak_bytes.push_back(static_cast<double>(record.peak));
  result.peak_memory_bytes = memory.peak();
  result.growth_bytes_per_step = memory.growth_per_step();
  result.stable = validator.stable();
  result.trend = validator.trend();
  result.findings = validator.findings();

  const EvalGuard evaluating(hw, workload);
  result.score = workload.score();
  return result;
}

void run_workloads(HardwareManager& hw, const BenchArguments& a,
                   const std::optional<Baseline>& baseline, BenchResults& results) {
  const auto named = [&](std::string_view name) {
    return std::ranges::count(a.workloads, name) > 0;
  };
  std::vector<WorkloadInfo> chosen(kWorkloads.begin(), kWorkloads.end());
  std::erase_if(chosen, [&](const WorkloadInfo& w) {
    return !a.workloads.empty() && !named("all") && !named(w.name);
  });
  std::optional<Market> market;
  results.generated_data = !a.data;
  results.data = "generated";
  if (std::ranges::any_of(chosen, &WorkloadInfo::on_market)) {
    const data::BarSeries bars = chosen_series(a);
    market.emplace(bars, hw.device());
    if (a.data)
      results.data = c10::str(bars.close.numel(), " bars of ", bars.symbol, " from ", *a.data);
  } else {
    TORCH_CHECK(!a.data,
                "--data is for dqn, ppo, mamba2 and tft; the kernels generate their input");
  }
  std::cerr << (a.data ? "Training on " + results.data
                       : "No --data was given, so this trains on generated data")
            << ".\n";
  for (const WorkloadInfo& info : chosen) {
    const std::string name(info.name);
    std::cerr << "Running " << name << '\n';
    if (!info.on_market)
      market.reset();  // The kernels come last, and their memory is theirs alone.
    at::manual_seed(a.seed);
    const auto workload = info.on_market ? workloads::market_workload(name, *market)
                                         : workloads::kernel_workload(name, hw.device());
    results.workloads.push_back(train(hw, *workload, info, a, baseline));
    hw.clear_cache();
  }
}

void write_file(const std::optional<std::string>& path, const std::string& content) {
  if (!path) return;
  detail::AtomicFile file(*path);
  file.write(content);
  file.commit();
}

}  // namespace

void run_bench(const BenchArguments& a) {
  // What can fail does so before the long part.
  const auto baseline = a.baseline ? std::optional(read_baseline(*a.baseline)) : std::nullopt;
  for (const auto& path : {a.save_baseline, a.output, a.html}) {
    if (path) const detail::AtomicFile writable(*path);
  }
  HardwareConfig quiet = a.hardware;
  quiet.log_level = std::max(log_level(), LogLevel::Warning);
  HardwareManager hw(quiet);
  BenchResults results{hw};
  run_workloads(hw, a, baseline, results);

  PerformanceTracker tracker(hw);
  for (const WorkloadResult& r : results.workloads) {
    const std::string prefix = c10::str(figure_prefix(r.name), r.batch, '/');
    tracker.record(prefix + "step_ms", r.step_ms);
    tracker.record(prefix + "peak_memory_bytes", static_cast<double>(r.peak_memory_bytes));
  }
  std::string failure;
  try {
    if (baseline) results.comparison = tracker.compare(*baseline, a.threshold);
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  }
  if (results.comparison && results.comparison->exit_code() != 0)
    failure = "this run has regressed from that baseline";

  (a.json ? std::cerr : std::cout) << as_text(results);
  if (a.json) std::cout << as_json(results);
  write_file(a.output, as_json(results));
  write_file(a.html, as_html(results));
  TORCH_CHECK(failure.empty(), a.baseline.value_or(""), ": ", failure);
  if (a.save_baseline) tracker.save(*a.save_baseline);
}

}  // namespace hearth::cli
