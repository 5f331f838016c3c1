#pragma once

#include <hearth/ops/ffn.hpp>
#include <hearth/ops/rotary.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace hearth::models {

/// The `model_type` of a `config.json`.
enum class Family : std::uint8_t { Llama, Mistral, Qwen2, Qwen3 };

/// The sizes and options of a `CausalLM`. Those that it shares with `nn::TransformerBlockOptions`
/// have the same names.
struct CausalLMConfig {
  /// What a saved folder calls the model. The other fields alone decide what it computes.
  Family family = Family::Llama;
  int64_t vocabulary = 0;
  int64_t embed_dim = 0;
  int64_t hidden_dim = 0;  ///< Of the FFN.
  int64_t layers = 0;
  int64_t heads = 0;
  std::optional<int64_t> key_heads = std::nullopt;  ///< By default `heads`.
  std::optional<int64_t> head_size = std::nullopt;  ///< By default `embed_dim / heads`.
  /// The longest sequence that the model was made for. Longer ones are not refused.
  int64_t max_positions = 2048;
  Activation activation = Activation::SiLU;
  double eps = 1e-6;
  double rotary_base = 10000;
  std::optional<Llama3Scaling> rotary_scaling = std::nullopt;
  bool qkv_bias = false;
  bool out_bias = false;  ///< Of the attention's output projection.
  bool ffn_bias = false;
  bool qk_norm = false;
  double attention_dropout = 0;
  /// Whether the output head is the embedding's weight.
  bool tied_head = false;
  /// For each layer, the tokens that a query sees, itself included, or no value for all before it.
  /// Empty if no layer has a sliding window.
  std::vector<std::optional<int64_t>> windows = {};
  /// The token whose embedding gets no gradient from being looked up.
  std::optional<int64_t> pad_id = std::nullopt;
  /// The tokens that end a text.
  std::vector<int64_t> eos_ids = {};

  bool operator==(const CausalLMConfig&) const = default;
};

/// Reads a Hugging Face folder's `config.json`, and the `eos_token_id` of its
/// `generation_config.json`. Throws, with the field's name, for what `CausalLM` does not compute.
HEARTH_API CausalLMConfig read_config(const std::filesystem::path& folder);

}  // namespace hearth::models
