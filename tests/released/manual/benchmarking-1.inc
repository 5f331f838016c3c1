const auto loss = [&] { return torch::mse_loss(model(x), y); };
const hearth::ModelBenchmark speed = hearth::benchmark_model(step, loss, x.size(0));

hearth::StabilityValidator validator(step);
hearth::MemoryProfiler memory(hw);
for (int i = 0; i < 500; ++i) {
  step(loss);
  memory.end_step();
}
std::cout << to_string(validator.trend()) << '\n' << memory.report();

hearth::PerformanceTracker tracker(hw);
tracker.record("step_ms", speed.training.milliseconds);
if (!std::filesystem::exists("baseline.json")) tracker.save("baseline.json");
const auto comparison = tracker.compare(hearth::read_baseline("baseline.json"));
std::cout << comparison.report();
std::exit(comparison.exit_code());
