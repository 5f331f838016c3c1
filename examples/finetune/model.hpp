// The model's way in from --model, and out to --output.
#pragma once

#include <hearth/models/pretrained.hpp>

#include <set>

#include "arguments.hpp"

namespace example::finetune {

using hearth::models::CausalLM;

inline std::string targets_of(const hearth::nn::LoRAConfig& lora) {
  return c10::Join(",", std::set(lora.targets.begin(), lora.targets.end()));
}

/// `lora` with what the flags set.
inline hearth::nn::LoRAConfig with_lora_flags(hearth::nn::LoRAConfig lora, const Arguments& a) {
  if (a.lora_rank > 0) lora.rank = a.lora_rank;
  lora.alpha = a.lora_alpha.value_or(lora.alpha);
  lora.dropout = a.lora_dropout.value_or(lora.dropout);
  if (!a.lora_targets.empty()) lora.targets = a.lora_targets;
  return lora;
}

inline std::string as_flags(const hearth::nn::LoRAConfig& lora) {
  return c10::str("--lora-rank ", lora.rank, " --lora-alpha ", lora.alpha, " --lora-dropout ",
                  lora.dropout, " --lora-targets ", targets_of(lora));
}

inline bool starts_from_adapter(const Arguments& a) {
  return exists(std::filesystem::path(a.model) / "adapter_config.json");
}

/// The folder with the pretrained weights.
inline std::filesystem::path base_folder(const Arguments& a) {
  TORCH_CHECK(!a.base_model || starts_from_adapter(a), "--base-model needs an adapter as --model");
  if (!starts_from_adapter(a)) return a.model;
  if (a.base_model) return *a.base_model;
  const auto named = hearth::models::find_adapter_base(a.model);
  TORCH_CHECK(named, a.model,
              ": this adapter's base_model_name_or_path is no model's folder on this machine; "
              "give that folder as --base-model");
  return *named;
}

/// PEFT saves an adapter without a tokenizer, unless it is asked to.
inline std::filesystem::path tokenizer_file(const Arguments& a, const char* name) {
  const std::filesystem::path own = std::filesystem::path(a.model) / name;
  return exists(own) ? own : base_folder(a) / name;
}

/// On the CPU, with the adapters of the folder or of the flags.
inline CausalLM load_model(const Arguments& a) {
  const bool trains_all = a.steps > 0 && a.lora_rank == 0 && !starts_from_adapter(a);
  TORCH_CHECK(!trains_all || !a.frozen_dtype,
              "--frozen-dtype needs --lora-rank, since no weight is frozen without it");
  TORCH_CHECK(a.lora_rank > 0 || (!a.lora_alpha && !a.lora_dropout && a.lora_targets.empty()),
              "--lora-rank is 0, so the other --lora flags would do nothing");
  CausalLM model = hearth::models::load_pretrained(
      base_folder(a), {.dtype = trains_all ? at::kFloat : a.frozen_dtype});
  if (starts_from_adapter(a) && !equivalent(base_folder(a), a.model))
    hearth::models::load_lora(model, a.model);
  if (const auto& own = model->lora()) {
    TORCH_CHECK(as_flags(with_lora_flags(*own, a)) == as_flags(*own), a.model, ": its adapter has ",
                as_flags(*own), "; leave those flags out, or first write it with --merge");
  } else if (a.lora_rank > 0) {
    model->add_lora(with_lora_flags({.alpha = 2.0 * static_cast<double>(a.lora_rank)}, a));
  }
  model->set_ffn_recompute(a.recompute_ffn);
  return model;
}

inline bool writes_adapter(const CausalLM& model, const Arguments& a) {
  return model->lora() && !a.merge;
}

/// Throws now what `write_output` would throw after the training.
inline void check_output(const CausalLM& model, const Arguments& a) {
  TORCH_CHECK(model->lora() || !a.merge, "--merge needs --lora-rank, or an adapter as --model");
  TORCH_CHECK(!writes_adapter(model, a) || a.output_dtype.value_or(at::kFloat) == at::kFloat,
              "an adapter is written in fp32, so this --output-dtype needs --merge");
  std::error_code absent;
  TORCH_CHECK(!std::filesystem::equivalent(a.model, *a.output, absent), *a.output,
              ": --output would overwrite --model; give it a folder of its own");
  TORCH_CHECK(!std::filesystem::equivalent(base_folder(a), *a.output, absent), *a.output,
              ": --output would overwrite the adapter's base model; give it a folder of its own");
  if (writes_adapter(model, a)) {
    hearth::models::check_can_save_lora(model, *a.output);
  } else {
    hearth::models::check_can_save_pretrained(model, *a.output);
  }
}

inline void describe_output(const Arguments& a, std::ostream& notes) {
  if (!a.output) {
    if (a.steps > 0 && !a.checkpoint)
      notes << "No --output was given, so the tuned model is not kept.\n";
    return;
  }
  const std::filesystem::path folder = *a.output;
  if (exists(folder / "config.json") || exists(folder / "adapter_config.json"))
    notes << "The model in " << *a.output << " will be replaced at the end.\n";
}

inline void write_output(const CausalLM& model, const Arguments& a, std::ostream& notes) {
  if (writes_adapter(model, a)) {
    hearth::models::save_lora(model, *a.output);
    notes << "Wrote the adapter to " << *a.output << ". --merge writes a whole model instead.\n";
  } else {
    hearth::models::save_pretrained(model, *a.output,
                                    {.dtype = a.output_dtype.value_or(at::kFloat)});
    notes << "Wrote the model to " << *a.output << '\n';
  }
}

inline int64_t count_elements(const std::vector<at::Tensor>& tensors) {
  std::set<const void*> seen;  // A tied weight counts once.
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors)
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) count += tensor.numel();
  return count;
}

}  // namespace example::finetune
