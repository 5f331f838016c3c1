// Models in Hugging Face's folders, and adapters in PEFT's.
#pragma once

#include <hearth/models/causal_lm.hpp>

namespace hearth::models {

/// Says where `load_pretrained` puts the weights, and in which type.
struct LoadPretrainedOptions {
  /// The type of the weights. No value keeps the stored type, which suits frozen weights under
  /// LoRA.
  std::optional<at::ScalarType> dtype = at::kFloat;
  /// The weights are made on this device, and read straight into it.
  c10::Device device = at::kCPU;
};

/// Says how `save_pretrained` stores the weights.
struct SavePretrainedOptions {
  at::ScalarType dtype = at::kFloat;  ///< The type in the files, whatever type the model has.
  /// Larger models are written as shards with an index.
  int64_t max_shard_bytes = 5'000'000'000;
};

/// Reads a folder of `transformers`, a few MiB at a time. The model is in evaluation mode, so call
/// `train()` before training. What `CausalLM` does not compute is refused by name, and so are
/// missing and unexpected tensors.
///
/// If the folder holds an adapter, the model has it too. The folder may then lack a model of its
/// own, if the adapter names a local folder as its base.
HEARTH_API CausalLM load_pretrained(const std::filesystem::path& folder,
                                    const LoadPretrainedOptions& options = {});

/// Writes a folder that `transformers` loads, with the tokenizer, chat template and generation
/// config of the folder that the model came from, which may be this one. Adapters are merged into
/// what is written, and the model is left as it is. A model that was in the folder is replaced only
/// once all new files are on the disk.
HEARTH_API void save_pretrained(const CausalLM& model, const std::filesystem::path& folder,
                                const SavePretrainedOptions& options = {});

/// Gives the model the adapters in a folder of PEFT's, trainable as after `add_lora`. What Hearth's
/// LoRA does not compute is refused by name. After a refusal the model is as it was.
HEARTH_API void load_lora(CausalLM& model, const std::filesystem::path& folder);

/// Returns the folder of the model that the adapter in `folder` belongs to: that folder if it holds
/// a model, or else the one that the adapter names. No value if that is not a folder on this
/// machine.
HEARTH_API std::optional<std::filesystem::path> find_adapter_base(
    const std::filesystem::path& folder);

/// Writes the adapters alone as PEFT does, with the tokenizer's files beside them. Their base is
/// the folder that the model was last read from or written to without adapters. If its weights have
/// changed since, they name no base, and there is a warning.
HEARTH_API void save_lora(const CausalLM& model, const std::filesystem::path& folder);

/// Throws what `save_pretrained` would throw about the folder, so that a run can fail before it
/// trains.
HEARTH_API void check_can_save_pretrained(const CausalLM& model,
                                          const std::filesystem::path& folder);
/// Throws what `save_lora` would throw about the folder, so that a run can fail before it trains.
HEARTH_API void check_can_save_lora(const CausalLM& model, const std::filesystem::path& folder);

}  // namespace hearth::models
