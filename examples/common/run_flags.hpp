// The flags of a long run: its checkpoints, metrics, ranks and hardware.
#pragma once

#include <hearth/distributed/process_group.hpp>
#include <hearth/train/training_state.hpp>

#include "hardware_flags.hpp"

namespace example {

inline const CLI::Range kPositive(int64_t{1}, int64_t{1'000'000'000});
inline const CLI::Range kCount(int64_t{0}, int64_t{1'000'000'000});

struct RunFlags {
  hearth::HardwareConfig hardware;
  hearth::ProcessGroupOptions group;
  std::optional<std::string> checkpoint;
  int64_t checkpoint_every = 200;
  hearth::SaveStateOptions saving;
  hearth::LoadStateOptions loading;
  std::optional<std::string> metrics;
  bool json = false;

  [[nodiscard]] std::filesystem::path checkpoint_file() const {
    return std::filesystem::path(*checkpoint) / "checkpoint.safetensors";
  }

  [[nodiscard]] bool saves_after(int64_t step, bool is_last) const {
    return checkpoint && (step % checkpoint_every == 0 || is_last);
  }
};

inline void add_run_flags(CLI::App& app, RunFlags& flags) {
  auto* checkpoint = app.add_option("--checkpoint", flags.checkpoint,
                                    "A folder to save the run in, and to resume it from. SIGTERM "
                                    "and Ctrl-C then save and stop");
  app.add_option("--checkpoint-every", flags.checkpoint_every, "Steps between two saves")
      ->check(kPositive)
      ->needs(checkpoint);
  app.add_option("--keep-checkpoints", flags.saving.keep, "How many of the latest to keep")
      ->check(kPositive)
      ->needs(checkpoint);
  app.add_flag("--strict-resume", flags.loading.strict, "Refuse a checkpoint with other settings")
      ->needs(checkpoint);
  app.add_option("--metrics", flags.metrics,
                 "A folder for each step's loss and more, as JSON Lines and for TensorBoard");
  app.add_flag_callback(
      "--gradient-checkpointing", [&] { flags.hardware.gradient_checkpointing = true; },
      "Recompute each block's activations, to save memory");
  app.add_option_function<int64_t>(
         "--timeout", [&](int64_t seconds) { flags.group.timeout = std::chrono::seconds(seconds); },
         "Seconds to wait for the other ranks; 600 by default")
      ->check(kPositive);
  app.add_flag("--bind-numa", flags.group.bind_to_numa, "Keep each rank on one NUMA node");
  add_hardware_flags(app, flags.hardware);
  app.add_flag("--json", flags.json, "End with one JSON object on standard output");
}

}  // namespace example
