#pragma once

#include "common/data_flags.hpp"
#include "common/run_flags.hpp"
#include "language_model.hpp"

namespace example {

/// The defaults are nanoGPT's for a CPU.
struct Arguments : RunFlags {
  std::optional<std::string> text;
  std::string encoding;
  ModelShape shape;
  uint64_t seed = 0;
  int64_t steps = 2000;
  int64_t batch = 12;
  int64_t micro_batch = 0;
  bool find_batch_size = false;
  int64_t warmup = 100;
  double learning_rate = 1e-3;
  std::optional<std::string> load_weights;
  std::optional<std::string> save_weights;
  bool compile = false;
  bool recommend = false;
  int64_t sample = 300;
};

inline void add_options(CLI::App& app, Arguments& a) {
  app.add_option("--text", a.text,
                 "A text file, whose last tenth is held out; without it one is generated");
  add_encoding_flag(app, a.encoding);
  app.add_option("--seed", a.seed, "Of the weights, the batches and the sample");
  app.add_option("--steps", a.steps, "Of the optimizer")->check(kPositive);
  app.add_option("--batch", a.batch, "Sequences in a step, over all ranks")->check(kPositive);
  auto* micro_batch =
      app.add_option("--micro-batch", a.micro_batch, "Sequences at a time; 0 for all")
          ->check(kCount);
  app.add_flag("--find-batch-size", a.find_batch_size, "Take the largest micro-batch that fits")
      ->excludes(micro_batch);
  app.add_option("--context", a.shape.context, "Characters in a sequence")->check(kPositive);
  app.add_option("--window", a.shape.window, "Characters that each one attends to; 0 for all")
      ->check(kCount);
  app.add_option("--layers", a.shape.layers, "Transformer blocks")->check(kPositive);
  app.add_option("--heads", a.shape.heads, "Of attention")->check(kPositive);
  app.add_option("--width", a.shape.width, "Channels")->check(kPositive);
  app.add_option("--dropout", a.shape.dropout, "In each block")->check(CLI::Range(0.0, 1.0));
  app.add_option("--lr", a.learning_rate, "AdamW's peak learning rate")->check(CLI::PositiveNumber);
  app.add_option("--warmup", a.warmup, "Steps to reach it")->check(kCount);
  app.add_option("--load-weights", a.load_weights, "A safetensors file to start from");
  app.add_option("--save-weights", a.save_weights, "A safetensors file to write at the end");
  app.add_flag("--compile", a.compile, "On a GPU, replay the step as one graph");
  app.add_flag("--recommend", a.recommend, "First say what holds this model back here");
  app.add_option("--sample", a.sample, "Characters to generate at the end")->check(kCount);
  add_run_flags(app, a);
}

}  // namespace example
