// Hugging Face's config.json, in both directions.
#pragma once

#include <hearth/models/causal_lm_config.hpp>

#include "io/json.hpp"

namespace hearth::detail {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationFile = "generation_config.json";

/// Throws if `transformers` has no way to say this for the config's family.
Json config_to_json(const models::CausalLMConfig& config);

/// The `eos_token_id` of the folder's generation config, or none without that file.
std::vector<int64_t> generation_eos_ids(const std::filesystem::path& folder);

}  // namespace hearth::detail
