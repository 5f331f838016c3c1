#pragma once

#include <hearth/ops/ffn.hpp>
#include <hearth/ops/rotary.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace hearth::models {

/// The `model_type` of a `config.json`.
enum class Family : std::uint8_t {
  Llama,    ///< The file says "llama".
  Mistral,  ///< The file says "mistral".
  Qwen2,    ///< The file says "qwen2".
  Qwen3     ///< The file says "qwen3".
};

/// The sizes and options of a `CausalLM`. Those that it shares with `nn::TransformerBlockOptions`
/// have the same names.
struct CausalLMConfig {
  /// What a saved folder calls the model. The other fields alone decide what it computes.
  Family family = Family::Llama;
  int64_t vocab_size = 0;  ///< The number of token ids. Like the next four sizes, it must be set.
  int64_t embed_dim = 0;   ///< The width of each token between the blocks.
  int64_t hidden_dim = 0;  ///< The width of each FFN's gate, and of its up projection.
  int64_t layers = 0;      ///< The number of transformer blocks.
  int64_t heads = 0;       ///< The number of query heads in each block.
  /// The number of heads of keys and values, which divides `heads`. By default there are as many.
  std::optional<int64_t> key_heads = std::nullopt;
  /// The channels of a head. By default there are `embed_dim / heads`.
  std::optional<int64_t> head_size = std::nullopt;
  /// The longest sequence that the model was made for. Longer ones are not refused.
  int64_t max_positions = 2048;
  Activation activation = Activation::SiLU;  ///< Each FFN applies it to its gate.
  double eps = 1e-6;                         ///< Each RMSNorm adds this to the mean square.
  double rotary_base = 10000;  ///< The base of the rotary frequencies, or `rope_theta`.
  /// If set, it lowers the low rotary frequencies, as Llama 3 does.
  std::optional<Llama3Scaling> rotary_scaling = std::nullopt;
  bool qkv_bias = false;  ///< Whether queries, keys and values have biases, as in Qwen2.
  bool out_bias = false;  ///< Whether the attention's output projection has a bias.
  bool ffn_bias = false;  ///< Whether the FFN's three projections have biases.
  bool qk_norm = false;   ///< Whether each head's query and key go through an RMSNorm, as in Qwen3.
  double attention_dropout = 0;  ///< The share of the probabilities that is dropped in training.
  /// Whether the output head is the embedding's weight.
  bool tied_head = false;
  /// For each layer, the tokens that a query sees, itself included, or no value for all before it.
  /// Empty if no layer has a sliding window.
  std::vector<std::optional<int64_t>> windows = {};
  /// The token whose embedding gets no gradient from being looked up.
  std::optional<int64_t> pad_id = std::nullopt;
  /// The tokens that end a text.
  std::vector<int64_t> eos_ids = {};

  /// Compares every field as it stands, so an unset size differs from its default written out.
  bool operator==(const CausalLMConfig&) const = default;
};

/// Reads a Hugging Face folder's `config.json`, and the `eos_token_id` of its
/// `generation_config.json`. Throws, with the field's name, for what `CausalLM` does not compute.
HEARTH_API CausalLMConfig read_config(const std::filesystem::path& folder);

}  // namespace hearth::models
