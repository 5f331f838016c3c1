// Hugging Face's config.json, in both directions.
#pragma once

#include <hearth/models/causal_lm_config.hpp>

#include "io/json.hpp"

namespace hearth::detail {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationFile = "generation_config.json";

/// Throws if `transformers` has no way to say this for the config's family.
Json config_to_json(const models::CausalLMConfig& config);

}  // namespace hearth::detail
