// A decoder-only language model of the Llama, Mistral, Qwen2 and Qwen3 families.
#pragma once

#include <hearth/models/causal_lm_config.hpp>
#include <hearth/nn/kv_cache.hpp>
#include <hearth/nn/lora_config.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <hearth/ops/cross_entropy.hpp>

namespace hearth::detail {

/// Asks for a model whose weights are about to be loaded, and so have no values yet.
struct EmptyWeights {
  at::ScalarType dtype = at::kFloat;
  c10::Device device = at::kCPU;
};

/// What a model remembers of the Hugging Face folders that it was read from or written to.
struct ModelSource {
  std::string config_json = {};
  /// The folder that an adapter names as its base, and a digest of the weights in it.
  std::filesystem::path base = {};
  size_t base_digest = 0;
  /// The folders with its tokenizer and generation config. An earlier one overrides a later one.
  std::vector<std::filesystem::path> companions = {};
  bool has_own_eos_ids = false;  ///< Whether they replace those in the folders.
};

struct ModelAccess;

}  // namespace hearth::detail

namespace hearth::models {

/// A target that adds nothing to the loss, and costs nothing in the output head.
inline constexpr int64_t kIgnoredTarget = -100;

/// The options of `CausalLMImpl::loss`.
struct LossOptions {
  /// With `None`, the result is [B, L]. Otherwise it is one number.
  LossReduction reduction = LossReduction::Mean;
  /// For packed sequences: integers, [B, L]. A token sees only those with the same id.
  at::Tensor documents = {};
  /// This share of each target, from 0 to 1, is spread evenly over the vocabulary.
  double label_smoothing = 0;
};

/// An embedding, `nn::TransformerBlock`s, a norm and an output head.
///
/// Activations have the type of the norms' weights. Those are float32 when `load_pretrained` keeps
/// the other weights in half precision. Token ids are int64, on the model's device.
class HEARTH_API CausalLMImpl : public torch::nn::Cloneable<CausalLMImpl> {
 public:
  /// Makes a model with random weights, drawn as `transformers` draws them. Throws if a size is out
  /// of range.
  explicit CausalLMImpl(CausalLMConfig config);

  /// Returns the logits [B, L, vocabulary] of the token after each of `ids` [B, L]. `documents` is
  /// as in `LossOptions`.
  at::Tensor forward(const at::Tensor& ids, const at::Tensor& documents = {});

  /// Returns what the output head takes: [B, L, embed_dim], after the last norm.
  at::Tensor hidden_states(const at::Tensor& ids, const at::Tensor& documents = {});

  /// Returns the cross entropy, without ever holding all logits. `targets[b][i]` is the token that
  /// should follow `ids[b][i]`, or `kIgnoredTarget`. Unlike `labels` in `transformers`, it is not
  /// shifted.
  at::Tensor loss(const at::Tensor& ids, const at::Tensor& targets,
                  const LossOptions& options = {});

  /// Returns one cache for each layer, with room for `capacity` tokens at first.
  [[nodiscard]] std::vector<nn::KVCache> make_cache(int64_t capacity = 0) const;

  /// Adds `ids` [B, L] to the cache, and returns the logits [B, vocabulary] of the token after the
  /// last of them. It records no gradients.
  at::Tensor forward_cached(const at::Tensor& ids, std::vector<nn::KVCache>& cache);

  /// Turns gradient checkpointing of each block on or off. `HardwareConfig::gradient_checkpointing`
  /// sets it too.
  void set_checkpointing(bool on);

  /// Backward computes each FFN's pre-activations again, which are about half of all that forward
  /// would keep. That costs a quarter of the time that checkpointing does.
  void set_ffn_recompute(bool on);

  /// Freezes every weight, and gives each block float32 adapters, which change nothing at first.
  void add_lora(const nn::LoRAConfig& config);

  /// Adds the adapters to the weights, and removes them. Half-precision weights become float32
  /// first, and all become trainable.
  void merge_lora();

  /// Sets the tokens that end a text, for `generate` and for the folders that are saved.
  void set_eos_ids(std::vector<int64_t> ids);

  /// Returns the parameters that are not frozen, for an optimizer.
  [[nodiscard]] std::vector<at::Tensor> trainable_parameters() const;

  /// Returns the config, in which `key_heads` and `head_size` always have values.
  [[nodiscard]] const CausalLMConfig& config() const { return config_; }
  /// Returns the config of the adapters, or no value if the model has none.
  [[nodiscard]] const std::optional<nn::LoRAConfig>& lora() const { return lora_; }

  /// Registers new parameters, and draws no values for them. The constructor and `clone` call it.
  void reset() override;
  /// Returns a deep copy. Frozen weights stay frozen in the copy.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override;
  /// Writes the model's name and vocabulary size, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override;

  at::Tensor embedding;  ///< It has a row for each token: [vocabulary, embed_dim].
  std::vector<nn::TransformerBlock> blocks;  ///< The layers, in the order in which they run.
  at::Tensor norm_weight;  ///< The weight of the norm after the last block: [embed_dim].
  /// It makes the logits: [vocabulary, embed_dim]. With `tied_head` it is `embedding`.
  at::Tensor head;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})

 private:
  friend detail::ModelAccess;
  CausalLMImpl(CausalLMConfig config, const detail::EmptyWeights& empty);

  [[nodiscard]] at::Tensor embed(const at::Tensor& ids) const;
  [[nodiscard]] std::optional<int64_t> window_of(size_t layer) const;

  CausalLMConfig config_;
  detail::EmptyWeights empty_;
  detail::ModelSource source_;
  std::optional<nn::LoRAConfig> lora_;
};

/// Holds a shared `CausalLMImpl`, and takes the arguments of its constructors.
TORCH_MODULE(CausalLM);

}  // namespace hearth::models
