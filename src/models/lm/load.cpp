#include <hearth/models/pretrained.hpp>
#include <hearth/train/weights.hpp>

#include "models/files.hpp"
#include "models/lm/adapter.hpp"
#include "models/lm/config.hpp"
#include "models/lm/folder.hpp"
#include "models/lm/layout.hpp"
#include "models/lm/source.hpp"
#include "train/safetensors_file.hpp"

namespace hearth {
namespace detail {
namespace {

/// A tied weight may be stored under either of its names, or under both. Leaves the embedding's.
void drop_tied_head(StoredMap& stored, const std::string& place) {
  const auto head = stored.extract(kHeadName);
  if (!head) return;
  const auto [embedding, is_new] = stored.emplace(kEmbeddingName, head.mapped());
  if (is_new) return;
  const at::Tensor values = embedding->second.read();
  TORCH_CHECK(at::equal(head.mapped().read().to(values.scalar_type()), values), place, ": ",
              kHeadName, " differs from ", kEmbeddingName,
              ", although tie_word_embeddings is true in config.json");
}

/// The narrowest type that holds all weights exactly, but for the norms, which stay float32.
at::ScalarType stored_type(const StoredMap& stored) {
  at::ScalarType type = stored.at(kEmbeddingName).dtype();
  for (const auto& [name, tensor] : stored) {
    if (!name.ends_with("norm.weight")) type = c10::promoteTypes(type, tensor.dtype());
  }
  return type;
}

models::CausalLM load_base(const std::filesystem::path& folder,
                           const models::LoadPretrainedOptions& options) {
  const models::CausalLMConfig config = models::read_config(folder);
  StoredMap stored = open_model(folder).tensors;
  // Old versions of transformers stored these, and later ones compute them from the config.
  std::erase_if(stored, [](const auto& t) { return t.first.ends_with(".rotary_emb.inv_freq"); });
  if (config.tied_head) drop_tied_head(stored, folder.string());
  const Layout layout = model_layout(config);
  check_fit(layout, stored, folder.string(), kConfigFile);

  models::CausalLM model =
      ModelAccess::make(config, {options.dtype.value_or(stored_type(stored)), options.device});
  copy_into(weights_of(*model), layout, stored);
  ModelAccess::source(model) = {.config_json = read_file(folder / kConfigFile),
                                .companions = {std::filesystem::canonical(folder)}};
  set_base(model, folder);
  return model;
}

}  // namespace
}  // namespace detail

models::CausalLM models::load_pretrained(const std::filesystem::path& folder,
                                         const LoadPretrainedOptions& options) {
  TORCH_CHECK(!options.dtype || detail::is_weight_type(*options.dtype),
              "load_pretrained: dtype is ", *options.dtype,
              "; expected float16, bfloat16, float32 or float64");
  const bool has_adapter = detail::is_there(folder / detail::kAdapterConfigFile);
  CausalLM model =
      detail::load_base(has_adapter ? detail::base_of_adapter(folder) : folder, options);
  if (has_adapter) load_lora(model, folder);
  model->eval();
  return model;
}

}  // namespace hearth
