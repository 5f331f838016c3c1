// What the training loops of the language models share.
#pragma once

#include <hearth/train/sharded_sampler.hpp>
#include <nlohmann/json.hpp>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <chrono>

#include "program.hpp"
#include "run_flags.hpp"

namespace example {

struct RunOutcome {
  double step_ms = 0;  ///< The median; 0 if no step was left to take.
  int64_t resumed_from_step = 0;
  int64_t skipped_steps = 0;
  int stop_signal = 0;  ///< What stopped the run after its checkpoint was saved, or 0.
  int64_t last_step = 0;
};

using Clock = std::chrono::steady_clock;

inline double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// 0 for no values.
inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

/// Matrices decay, and biases and the norms' weights don't.
inline std::vector<torch::optim::OptimizerParamGroup> decay_groups(
    const std::vector<at::Tensor>& parameters, const torch::optim::AdamWOptions& options) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool matrices : {true, false}) {
    std::vector<at::Tensor> members = parameters;
    std::erase_if(members, [&](const at::Tensor& p) { return (p.dim() >= 2) != matrices; });
    auto own = std::make_unique<torch::optim::AdamWOptions>(options);
    if (!matrices) own->weight_decay(0);
    if (!members.empty()) groups.emplace_back(members, std::move(own));
  }
  return groups;
}

/// Splits each batch among the ranks. Batches are full, unless there are too few samples for one.
inline hearth::ShardedSampler sampler_for(const hearth::ProcessGroup& group, int64_t samples,
                                          int64_t batch, uint64_t seed) {
  return {samples,
          {.global_batch_size = batch,
           .seed = seed,
           .drop_last = samples >= batch,
           .rank = group.rank(),
           .world_size = group.world_size()}};
}

/// Tells of skipped steps, and of a stop by a signal.
inline void report_interruptions(const hearth::ProcessGroup& group, const RunOutcome& run,
                                 const RunFlags& flags) {
  if (!group.is_main()) return;
  if (run.skipped_steps > 0) {
    std::cerr << run.skipped_steps
              << " step(s) were skipped for Inf or NaN gradients. A few are usual in fp16; "
                 "otherwise lower --lr.\n";
  }
  if (run.stop_signal == 0) return;
  std::cerr << "Stopped after step " << run.last_step << " and saved in " << *flags.checkpoint
            << ". The same command goes on from there.\n";
  if (!flags.json) return;
  std::cout << nlohmann::ordered_json{{"stopped_at_step", run.last_step},
                                      {"resumed_from_step", run.resumed_from_step},
                                      {"world_size", group.world_size()}}
            << '\n';
}

/// `run_program` for a `train` that returns the signal that stopped it, or 0.
inline int run_trainer(const char* name, const char* description, int argc, char** argv,
                       const std::function<void(CLI::App&)>& define,
                       const std::function<int()>& train) {
  int stop_signal = 0;
  const int status = run_program(name, description, argc, argv, [&](CLI::App& app) {
    define(app);
    app.callback([&] { stop_signal = train(); });
  });
  // As a shell reports a signal, so that a script does not take the run for finished.
  return stop_signal != 0 ? 128 + stop_signal : status;
}

}  // namespace example
