#pragma once

#include <c10/util/hash.h>

#include "common/run.hpp"
#include "data.hpp"

namespace example::finetune {

/// A digest of the model's settings and a sample of each pretrained weight. It is the same in any
/// folder, and in any type that holds the values exactly.
inline std::string digest_of(const CausalLM& model, const Arguments& a) {
  constexpr int64_t kSamples = 256;
  // New adapters are random, and their last bits may differ between machines.
  const bool new_adapters = model->lora() && !starts_from_adapter(a);
  const hearth::models::CausalLMConfig& config = model->config();
  const auto scaling = config.rotary_scaling.value_or(hearth::Llama3Scaling{.factor = 1});
  std::string bytes =
      fmt::format("{} {} {} {} {}", config.heads, static_cast<int>(config.activation), config.eps,
                  config.rotary_base, scaling.factor);
  for (const auto& window : config.windows) bytes += fmt::format(" {}", window.value_or(0));
  for (const at::Tensor& weight : model->parameters()) {
    if (new_adapters && weight.requires_grad()) continue;
    const at::Tensor flat = weight.detach().flatten();
    const int64_t stride = (flat.numel() / kSamples) | 1;  // Odd, so as not to follow a column.
    const at::Tensor sample = flat.slice(0, 0, {}, stride).to(at::kCPU, at::kFloat).contiguous();
    bytes.append(static_cast<const char*>(sample.const_data_ptr()), sample.nbytes());
  }
  return c10::sha1(bytes).str();
}

/// What must be as it was for a checkpoint to go on. Make it before the weights change.
class Identity {
 public:
  Identity(const CausalLM& model, const TextDataset& data, const Arguments& a) {
    const auto& lora = model->lora();
    // Causes come before their effects, since the first difference is the one that is reported.
    facts_ = {{"rank", "--lora-rank", std::to_string(lora ? lora->rank : 0)},
              {"alpha", "--lora-alpha", lora ? c10::str(lora->alpha) : "none"},
              {"targets", "--lora-targets", lora ? targets_of(*lora) : "none"},
              {"seed", "--seed", std::to_string(a.seed)},
              {"context", "--context", std::to_string(context_of(model, a))},
              {"model", "--model or --frozen-dtype", digest_of(model, a), /*readable=*/false},
              {"training", "--text, --end-token or held-out part",
               std::to_string(data.training.fingerprint()), /*readable=*/false},
              {"validation", "--validation-text", std::to_string(data.validation.fingerprint()),
               /*readable=*/false}};
    nlohmann::json all;
    for (const Fact& fact : facts_) all[fact.key] = fact.value;
    text_ = all.dump();
  }

  void add_to(hearth::TrainingState& state) { state.add(kPart, text_); }

  /// Reads this part of a checkpoint alone, so that a refusal names a flag and not a tensor.
  void check(hearth::ProcessGroup& group, const std::filesystem::path& file) const {
    std::string text = text_;
    if (!hearth::TrainingState(group).add(kPart, text).resume(file)) return;
    const auto saved = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
    TORCH_CHECK(saved.is_object(), file.string(), ": it is not a checkpoint of finetune_lm");
    for (const Fact& fact : facts_) {
      const std::string value = saved.value(fact.key, fact.value);
      if (value == fact.value) continue;
      TORCH_CHECK(fact.readable, file.string(), ": it was saved by a run with a different ",
                  fact.flag);
      TORCH_CHECK(false, file.string(), ": it was saved by a run with ", fact.flag, ' ', value,
                  ", not ", fact.value);
    }
  }

 private:
  struct Fact {
    std::string key;  ///< In the checkpoint.
    std::string flag;
    std::string value;
    bool readable = true;  ///< False for a digest.
  };

  static constexpr const char* kPart = "identity";
  std::vector<Fact> facts_;
  std::string text_;
};

}  // namespace example::finetune
