#pragma once

#include <hearth/models/generate.hpp>
#include <hearth/models/text_dataset.hpp>

#include <cmath>

#include "common/data_flags.hpp"
#include "common/run_flags.hpp"

namespace example::finetune {

inline constexpr int64_t kDefaultContext = 512;
inline constexpr double kFullLearningRate = 1e-4;
inline constexpr double kLoRALearningRate = 5e-4;

/// What has no value follows from the model, or from other flags.
struct Arguments : RunFlags {
  Arguments() { checkpoint_every = 50; }

  std::string model;
  std::optional<std::string> base_model;
  std::optional<std::string> output;
  std::optional<at::ScalarType> output_dtype;
  bool merge = false;

  std::optional<std::string> text;
  std::optional<int64_t> context;
  std::optional<std::string> end_token;
  hearth::models::TextDatasetOptions data;

  uint64_t seed = 0;
  int64_t steps = 100;
  int64_t batch = 2;
  int64_t micro_batch = 0;
  std::optional<double> learning_rate;
  std::optional<int64_t> warmup;
  double weight_decay = 0;
  int64_t eval_every = 0;
  bool recompute_ffn = false;

  int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  std::optional<double> lora_dropout;
  std::vector<std::string> lora_targets;
  std::optional<at::ScalarType> frozen_dtype;

  std::string prompt = "Once upon a time";
  hearth::models::GenerateOptions generation;
};

/// A finite number that meets a condition. `CLI::Range` lets NaN pass, and always has its ends.
inline CLI::Validator number_where(const std::string& expected, bool (*holds)(double)) {
  return {[=](const std::string& text) {
            double value = 0;
            const bool valid = CLI::detail::lexical_cast(text, value) && std::isfinite(value);
            return valid && holds(value) ? "" : "the value is " + text + "; expected " + expected;
          },
          ""};
}

inline const CLI::Validator kAboveZero =
    number_where("more than 0", [](double x) { return x > 0; });
inline const CLI::Validator kFromZero = number_where("0 or more", [](double x) { return x >= 0; });

inline void add_dtype_flag(CLI::App& app, const char* flag, std::optional<at::ScalarType>& type,
                           const char* description) {
  add_choice(app, flag, type, {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}},
             description);
}

inline void add_model_flags(CLI::App& app, Arguments& a) {
  app.add_option("--model", a.model, "A Hugging Face folder with a model, or with a LoRA adapter")
      ->required();
  app.add_option("--base-model", a.base_model,
                 "The model of that adapter, if not the folder that it names");
  auto* output = app.add_option("--output", a.output,
                                "A folder for the tuned model, or with LoRA the adapter");
  app.add_flag("--merge", a.merge, "With LoRA, write a whole model with the adapter merged in")
      ->needs(output);
  add_dtype_flag(app, "--output-dtype", a.output_dtype, "Of a whole model; fp32 by default");
  app.get_option("--output-dtype")->needs(output);
}

inline void add_text_flags(CLI::App& app, Arguments& a) {
  using enum hearth::models::TextFormat;
  add_encoding_flag(app, a.data.encoding);
  auto* text = app.add_option("--text", a.text,
                              "Plain text, or JSON Lines of prompts and completions; without it a "
                              "text is generated");
  add_choice(app, "--format", a.data.format,
             {{"auto", Auto}, {"text", Plain}, {"jsonl", JsonLines}},
             "For a file whose name or content misleads");
  app.add_option("--context", a.context, "Tokens in a row; 512, or the model's limit if less")
      ->check(kPositive);
  app.add_option("--end-token", a.end_token, "What ends an example; the model's by default");
  auto* share = app.add_option("--validation-share", a.data.validation_share,
                               "How much of the text's end is held out")
                    ->check(number_where("more than 0 and less than 1",
                                         [](double x) { return x > 0 && x < 1; }));
  auto* tokens = app.add_option("--validation-tokens", a.data.max_validation_tokens,
                                "The most tokens that are held out")
                     ->check(kPositive);
  app.add_option_function<std::string>(
         "--validation-text", [&](const std::string& path) { a.data.validation_file = path; },
         "A file to evaluate on, so that all of --text is trained on")
      ->needs(text)
      ->excludes(share, tokens);
}

inline void add_training_flags(CLI::App& app, Arguments& a) {
  app.add_option("--seed", a.seed, "Of the adapters, the batches and sampling");
  app.add_option("--steps", a.steps, "Of the optimizer; 0 trains nothing")->check(kCount);
  app.add_option("--batch", a.batch, "Rows in a step, over all ranks")->check(kPositive);
  app.add_option("--micro-batch", a.micro_batch, "Rows at a time; 0 for all")->check(kCount);
  app.add_option("--lr", a.learning_rate, "AdamW's peak learning rate; 1e-4, or 5e-4 with LoRA")
      ->check(kAboveZero);
  app.add_option("--warmup", a.warmup, "Steps to reach it; a tenth of them, and at most 100")
      ->check(kCount);
  app.add_option("--weight-decay", a.weight_decay, "Of the matrices")->check(kFromZero);
  app.add_option("--eval-every", a.eval_every, "Steps between two evaluations; 0 for none")
      ->check(kCount);
  app.add_flag("--recompute-ffn", a.recompute_ffn,
               "Keep half the activations, for less time than --gradient-checkpointing costs");
}

inline void add_lora_flags(CLI::App& app, Arguments& a) {
  auto* rank = app.add_option("--lora-rank", a.lora_rank, "Of new adapters; 0 adds none")
                   ->check(CLI::Range(0, 4096));
  app.add_option("--lora-alpha", a.lora_alpha, "Twice the rank by default")
      ->check(kAboveZero)
      ->needs(rank);
  app.add_option("--lora-dropout", a.lora_dropout, "On each adapter's input; 0 by default")
      ->check(number_where("0 or more, and less than 1", [](double x) { return x >= 0 && x < 1; }))
      ->needs(rank);
  const auto& names = hearth::nn::kProjectionNames;
  app.add_option("--lora-targets", a.lora_targets, "The projections to adapt; all by default")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector<std::string>(names.begin(), names.end())))
      ->default_str("")
      ->needs(rank);
  add_dtype_flag(app, "--frozen-dtype", a.frozen_dtype,
                 "Of weights that are not trained; as they are stored by default");
}

inline void add_generation_flags(CLI::App& app, Arguments& a) {
  app.add_option("--prompt", a.prompt, "The text to continue at the end");
  app.add_option("--max-new-tokens", a.generation.max_new_tokens, "0 generates nothing")
      ->check(kCount);
  auto* temperature =
      app.add_option("--temperature", a.generation.temperature, "Of sampling; 0 is greedy")
          ->check(kFromZero);
  app.add_option("--top-k", a.generation.top_k, "Sample among so many tokens; 0 for all")
      ->check(kCount)
      ->needs(temperature);
  app.add_option("--top-p", a.generation.top_p, "Sample among tokens of this joint probability")
      ->check(number_where("more than 0, up to 1", [](double x) { return x > 0 && x <= 1; }))
      ->needs(temperature);
}

inline void add_options(CLI::App& app, Arguments& a) {
  add_model_flags(app, a);
  add_text_flags(app, a);
  add_training_flags(app, a);
  add_lora_flags(app, a);
  add_generation_flags(app, a);
  add_run_flags(app, a);
  // An unset shell variable must not count as an absent flag.
  for (const char* flag : {"--model", "--base-model", "--output", "--text", "--validation-text",
                           "--end-token", "--checkpoint", "--metrics"}) {
    app.get_option(flag)->check(
        [](const std::string& value) { return value.empty() ? "the value is empty" : ""; });
  }
}

}  // namespace example::finetune
