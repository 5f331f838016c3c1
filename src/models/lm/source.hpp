// Which folder holds a model's weights.
#pragma once

#include <hearth/models/causal_lm.hpp>

namespace hearth::detail {

/// What loading and saving need of a model's private parts.
struct ModelAccess {
  static models::CausalLM make(const models::CausalLMConfig& config, const EmptyWeights& empty) {
    return {std::shared_ptr<models::CausalLMImpl>(new models::CausalLMImpl(config, empty))};
  }

  static ModelSource& source(const models::CausalLM& model) { return model.ptr()->source_; }
};

/// Notes that `folder` holds the model's weights as they are now, without its adapters.
void set_base(const models::CausalLM& model, const std::filesystem::path& folder);

/// That folder, or no value if there is none or the weights have changed since.
std::optional<std::filesystem::path> current_base(const models::CausalLM& model);

}  // namespace hearth::detail
