// Where the tensors of Hugging Face's and PEFT's files lie in a `CausalLM`.
#pragma once

#include <hearth/models/causal_lm_config.hpp>
#include <hearth/nn/lora_config.hpp>

#include "train/stored_tensor.hpp"

namespace hearth::detail {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

/// One tensor of a file, which is some or all rows of one parameter.
struct Placed {
  std::string name;
  std::vector<int64_t> shape;
  std::string parameter;
  int64_t first_row = 0;
  /// For a projection's weight: the `nn::LoRA` module that may adapt it, and its name there.
  std::string lora_module = {};
  std::string projection = {};

  /// It shares the parameter's memory.
  [[nodiscard]] at::Tensor rows_in(const TensorMap& parameters) const {
    return parameters.at(parameter).detach().narrow(0, first_row, shape.front());
  }
};

using Layout = std::vector<Placed>;

/// A tied head has no entry. `config` has its `key_heads` and `head_size`.
Layout model_layout(const models::CausalLMConfig& config);
Layout adapter_layout(const models::CausalLMConfig& config, const nn::LoRAConfig& lora);

/// Throws unless `stored` has exactly these names and shapes, in unquantized types. The message
/// begins with `place`, and says that they come from `config_file`.
void check_fit(const Layout& layout, const StoredMap& stored, const std::string& place,
               const char* config_file);

/// For tensors that fit.
void copy_into(const TensorMap& parameters, const Layout& layout, const StoredMap& stored);

/// Whether it is float16, bfloat16, float32 or float64.
bool is_weight_type(at::ScalarType type);

}  // namespace hearth::detail
