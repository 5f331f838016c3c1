#pragma once

#include <hearth/distributed/process_group.hpp>
#include <hearth/train/training_state.hpp>

#include "common/hardware_flags.hpp"
#include "language_model.hpp"

namespace example {

/// The defaults are nanoGPT's for a CPU.
struct Arguments {
  hearth::HardwareConfig hardware;
  hearth::ProcessGroupOptions group;
  std::optional<std::string> text;
  ModelShape shape;
  uint64_t seed = 0;
  int64_t steps = 2000;
  int64_t batch = 12;
  int64_t micro_batch = 0;
  bool find_batch_size = false;
  int64_t warmup = 100;
  double learning_rate = 1e-3;
  std::optional<std::string> checkpoint;
  int64_t checkpoint_every = 200;
  hearth::SaveOptions saving;
  hearth::LoadOptions loading;
  std::optional<std::string> load_weights;
  std::optional<std::string> save_weights;
  std::optional<std::string> metrics;
  bool compile = false;
  bool recommend = false;
  int64_t sample = 300;
  bool json = false;
};

inline void add_options(CLI::App& app, Arguments& a) {
  const CLI::Range positive(int64_t{1}, int64_t{1'000'000'000});
  const CLI::Range count(int64_t{0}, int64_t{1'000'000'000});
  app.add_option("--text", a.text,
                 "A text file, whose last tenth is held out; without it one is generated");
  app.add_option("--seed", a.seed, "Of the weights, the batches and the sample");
  app.add_option("--steps", a.steps, "Of the optimizer")->check(positive);
  app.add_option("--batch", a.batch, "Sequences in a step, over all ranks")->check(positive);
  auto* micro_batch =
      app.add_option("--micro-batch", a.micro_batch, "Sequences at a time; 0 for all")
          ->check(count);
  app.add_flag("--find-batch-size", a.find_batch_size, "Take the largest micro-batch that fits")
      ->excludes(micro_batch);
  app.add_option("--context", a.shape.context, "Characters in a sequence")->check(positive);
  app.add_option("--window", a.shape.window, "Characters that each one attends to; 0 for all")
      ->check(count);
  app.add_option("--layers", a.shape.layers, "Transformer blocks")->check(positive);
  app.add_option("--heads", a.shape.heads, "Of attention")->check(positive);
  app.add_option("--width", a.shape.width, "Channels")->check(positive);
  app.add_option("--dropout", a.shape.dropout, "In each block")->check(CLI::Range(0.0, 1.0));
  app.add_option("--lr", a.learning_rate, "AdamW's peak learning rate")->check(CLI::PositiveNumber);
  app.add_option("--warmup", a.warmup, "Steps to reach it")->check(count);
  auto* checkpoint = app.add_option("--checkpoint", a.checkpoint,
                                    "A folder to save the run in, and to resume it from. SIGTERM "
                                    "and Ctrl-C then save and stop");
  app.add_option("--checkpoint-every", a.checkpoint_every, "Steps between two saves")
      ->check(positive)
      ->needs(checkpoint);
  app.add_option("--keep-checkpoints", a.saving.keep, "How many of the latest to keep")
      ->check(positive)
      ->needs(checkpoint);
  app.add_flag("--strict-resume", a.loading.strict, "Refuse a checkpoint with other settings")
      ->needs(checkpoint);
  app.add_option("--load-weights", a.load_weights, "A safetensors file to start from");
  app.add_option("--save-weights", a.save_weights, "A safetensors file to write at the end");
  app.add_option("--metrics", a.metrics,
                 "A folder for each step's loss and more, as JSON Lines and for TensorBoard");
  app.add_flag_callback(
      "--gradient-checkpointing", [&] { a.hardware.gradient_checkpointing = true; },
      "Recompute each block's activations, to save memory");
  app.add_flag("--compile", a.compile, "On a GPU, replay the step as one graph");
  app.add_flag("--recommend", a.recommend, "First say what holds this model back here");
  app.add_option("--sample", a.sample, "Characters to generate at the end")->check(count);
  app.add_option_function<int64_t>(
         "--timeout", [&](int64_t seconds) { a.group.timeout = std::chrono::seconds(seconds); },
         "Seconds to wait for the other ranks; 600 by default")
      ->check(positive);
  app.add_flag("--bind-numa", a.group.bind_to_numa, "Keep each rank on one NUMA node");
  add_hardware_flags(app, a.hardware);
  app.add_flag("--json", a.json, "End with one JSON object on standard output");
}

}  // namespace example
