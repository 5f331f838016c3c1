#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <hearth/models/pretrained.hpp>
#include <hearth/train/weights.hpp>

#include <regex>

#include "models/lm/adapter.hpp"
#include "models/lm/config.hpp"
#include "models/lm/folder.hpp"
#include "models/lm/layout.hpp"
#include "models/lm/source.hpp"
#include "train/safetensors_file.hpp"

namespace hearth {
namespace detail {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

const char* python_name(at::ScalarType type) {
  switch (type) {
    case at::kHalf: return "float16";
    case at::kBFloat16: return "bfloat16";
    case at::kDouble: return "float64";
    default: return "float32";
  }
}

/// The file that the model came from keeps the fields that Hearth has no use for.
Json config_to_save(const models::CausalLM& model, at::ScalarType type) {
  const std::string& source = ModelAccess::source(model).config_json;
  Json json = source.empty() ? config_to_json(model->config()) : Json::parse(source);
  json["dtype"] = json["torch_dtype"] = python_name(type);  // The new name, and the old.
  return json;
}

void check_model_folder(const std::filesystem::path& folder) {
  TORCH_CHECK(!is_there(folder / kAdapterConfigFile), folder.string(),
              ": this folder holds an adapter, which transformers would apply to the saved model; "
              "choose another folder");
}

/// The config says what is saved, so the model must not have been rebuilt around it.
void check_matches_config(const models::CausalLM& model) {
  const models::CausalLMConfig& config = model->config();
  const auto parameters = model->named_parameters(/*recurse=*/false);
  const std::array<int64_t, 2> shape{config.vocab_size, config.embed_dim};
  for (const auto& [name, table] :
       {std::pair("embedding", model->embedding), {"head", model->head}}) {
    TORCH_CHECK(
        table.is_same(parameters[config.tied_head ? "embedding" : name]) && table.sizes() == shape,
        "save_pretrained: the model's ", name,
        " was replaced or resized; make a model of the new config, and copy the weights into it");
  }
}

/// Writes a model's tensors one at a time, so that converting and merging hold no second model.
class ShardWriter {
 public:
  ShardWriter(const models::CausalLM& model, at::ScalarType type)
      : parameters_(weights_of(*model)), modules_(model->named_modules()), type_(type) {}

  [[nodiscard]] int64_t bytes_of(const Placed& placed) const {
    return c10::multiply_integers(placed.shape) * static_cast<int64_t>(c10::elementSize(type_));
  }

  void write(const std::filesystem::path& path, const Layout& shard) const {
    FileOrder shapes;
    for (const Placed& placed : shard)
      shapes.emplace_back(placed.name, at::empty(placed.shape, at::device(at::kMeta).dtype(type_)));
    AtomicFile file(path);
    file.write(header_of(shapes, {{"format", "pt"}}, path.string()));
    for (const Placed& placed : shard)
      stream_bytes(converted(placed), [&](std::string_view bytes) { file.write(bytes); });
    file.commit();
  }

 private:
  [[nodiscard]] at::Tensor converted(const Placed& placed) const {
    const at::Tensor exact = merged(placed);
    at::Tensor result = exact.to(type_);
    const bool overflows = type_ == at::kHalf && result.isinf().any().item<bool>() &&
                           exact.isfinite().all().item<bool>();
    TORCH_CHECK(!overflows, "save_pretrained: ", placed.name,
                " has values beyond the range of float16; save it in bfloat16 or float32");
    return result;
  }

  [[nodiscard]] at::Tensor merged(const Placed& placed) const {
    at::Tensor weight = placed.rows_in(parameters_);
    const auto* module = modules_.find(placed.lora_module);
    const nn::LoRAImpl* lora = module != nullptr ? (*module)->as<nn::LoRA>() : nullptr;
    if (lora == nullptr) return weight;
    const auto adapter =
        std::ranges::find(lora->adapters, placed.projection, &nn::LoRAImpl::Adapter::name);
    return adapter == lora->adapters.end() ? weight : lora->delta(*adapter).add_(weight);
  }

  TensorMap parameters_;
  torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>> modules_;
  at::ScalarType type_;
};

void add_weights(const models::CausalLM& model, const models::SavePretrainedOptions& options,
                 FolderUpdate& update) {
  const ShardWriter writer(model, options.dtype);
  std::vector<Layout> shards;
  int64_t total_bytes = 0;
  int64_t shard_bytes = 0;
  for (const Placed& placed : model_layout(model->config())) {
    const int64_t bytes = writer.bytes_of(placed);
    if (shards.empty() || shard_bytes + bytes > options.max_shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().push_back(placed);
    shard_bytes += bytes;
    total_bytes += bytes;
  }
  if (shards.size() == 1) return writer.write(update.add(kSingleFile), shards.front());
  Json index{{"metadata", {{"total_size", total_bytes}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    writer.write(update.add(name), shards[i]);
    for (const Placed& placed : shards[i]) index["weight_map"][placed.name] = name;
  }
  update.add_json(kIndexFile, index);
}

void drop_old_weights(const std::filesystem::path& folder, FolderUpdate& update) {
  update.drop(kSingleFile);
  update.drop(kIndexFile);
  const std::regex shard(R"(model-\d+-of-\d+\.safetensors)");
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::filesystem::path name = entry.path().filename();
    if (std::regex_match(name.string(), shard)) update.drop(name);
  }
}

}  // namespace
}  // namespace detail

void models::check_can_save_pretrained(const CausalLM& model, const std::filesystem::path& folder) {
  detail::config_to_save(model, at::kFloat);
  detail::check_model_folder(folder);
  const detail::FolderUpdate trial(folder);
}

void models::save_pretrained(const CausalLM& model, const std::filesystem::path& folder,
                             const SavePretrainedOptions& options) {
  TORCH_CHECK(detail::is_weight_type(options.dtype), "save_pretrained: dtype is ", options.dtype,
              "; expected float16, bfloat16, float32 or float64");
  TORCH_CHECK(options.max_shard_bytes > 0, "save_pretrained: max_shard_bytes is ",
              options.max_shard_bytes, "; expected at least 1");
  detail::check_matches_config(model);
  const detail::Json config = detail::config_to_save(model, options.dtype);
  detail::check_model_folder(folder);

  detail::FolderUpdate update(folder);
  update.add_companions(model);
  detail::add_weights(model, options, update);
  update.add_json(detail::kConfigFile, config);
  detail::drop_old_weights(folder, update);
  update.commit();
  std::filesystem::path& base = detail::ModelAccess::source(model).base;
  if (!model->lora()) {
    detail::set_base(model, folder);
  } else if (detail::is_same_folder(base, folder)) {
    base.clear();  // Its weights now have the adapters in them.
  }
}

}  // namespace hearth
