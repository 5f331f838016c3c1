#pragma once

#include <hearth/models/causal_lm.hpp>

#include <functional>

namespace hearth::models {

/// Says how `generate` chooses tokens, and when it stops. By default it takes the likeliest.
struct GenerateOptions {
  /// The result has at most this many tokens. The prompt does not count.
  int64_t max_new_tokens = 64;
  /// 0 always takes the likeliest token. Otherwise the logits are divided by it, and sampled.
  double temperature = 0;
  /// Samples among only so many of the likeliest tokens. 0 means all.
  int64_t top_k = 0;
  /// After `top_k`, it samples among the fewest likeliest tokens whose probabilities sum to at
  /// least this.
  double top_p = 1;
  /// With a seed, LibTorch's own generator is left untouched. Without one, it is used.
  std::optional<uint64_t> seed = std::nullopt;
  /// The tokens that end the text. By default the config's `eos_ids`.
  std::optional<std::vector<int64_t>> stop_ids = std::nullopt;
  /// Gets each token of the result as soon as it is chosen. False makes it the last.
  std::function<bool(int64_t id)> on_token = {};
};

/// Returns the tokens that continue `prompt`, without the prompt and without the one that ends the
/// text. It runs in evaluation mode, and then restores the model's mode.
HEARTH_API std::vector<int64_t> generate(CausalLM& model, const std::vector<int64_t>& prompt,
                                         const GenerateOptions& options = {});

}  // namespace hearth::models
