#include "models/lm/source.hpp"

#include <hearth/train/weights.hpp>

#include "models/lm/layout.hpp"

namespace hearth::detail {
namespace {

/// Of a sample of each weight. It is the same on any device, and in any type that holds the values.
size_t digest_of_weights(const models::CausalLM& model) {
  constexpr int64_t kSamples = 256;
  const TensorMap parameters = weights_of(*model);
  std::string bytes;
  for (const Placed& placed : model_layout(model->config())) {
    const at::Tensor flat = placed.rows_in(parameters).flatten();
    const int64_t stride = (flat.numel() / kSamples) | 1;  // Odd, so as not to follow a column.
    const at::Tensor sample = flat.slice(0, 0, {}, stride).to(at::kCPU, at::kFloat).contiguous();
    bytes.append(static_cast<const char*>(sample.const_data_ptr()), sample.nbytes());
  }
  return std::hash<std::string>()(bytes);
}

}  // namespace

void set_base(const models::CausalLM& model, const std::filesystem::path& folder) {
  ModelSource& source = ModelAccess::source(model);
  source.base = std::filesystem::canonical(folder);
  source.base_digest = digest_of_weights(model);
}

std::optional<std::filesystem::path> current_base(const models::CausalLM& model) {
  const ModelSource& source = ModelAccess::source(model);
  if (source.base.empty() || source.base_digest != digest_of_weights(model)) return std::nullopt;
  return source.base;
}

}  // namespace hearth::detail
