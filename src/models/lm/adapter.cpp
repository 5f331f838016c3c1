// LoRA in PEFT's format.
#include "models/lm/adapter.hpp"

#include <hearth/device/log.hpp>
#include <hearth/models/pretrained.hpp>
#include <hearth/train/weights.hpp>

#include "models/files.hpp"
#include "models/lm/config.hpp"
#include "models/lm/fields.hpp"
#include "models/lm/folder.hpp"
#include "models/lm/layout.hpp"
#include "models/lm/source.hpp"
#include "models/tokenizer/regex.hpp"
#include "models/tokenizer/unicode.hpp"
#include "train/safetensors_file.hpp"

namespace hearth {
namespace detail {
namespace {

constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
constexpr const char* kPickledAdapterFile = "adapter_model.bin";
constexpr const char* kBaseField = "base_model_name_or_path";

/// The fields that are read, and those that change nothing unless another one is set. Any other
/// must be unset, so that an option which PEFT gains later is refused too.
constexpr std::array<std::string_view, 19> kKnownAdapterFields{
    "peft_type",      "task_type",         "r",
    "lora_alpha",     "lora_dropout",      "use_rslora",
    "target_modules", "init_lora_weights", "bias",
    kBaseField,       "revision",          "peft_version",
    "inference_mode", "auto_mapping",      "megatron_core",
    "layers_pattern", "qalora_group_size", "ensure_weight_tying",
    "eva_config"};

ConfigFields adapter_fields(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kAdapterConfigFile;
  return {read_json_object(file), file.string() + ": "};
}

void refuse_other_methods(const ConfigFields& fields) {
  fields.require(fields.get("peft_type") == "LORA", "peft_type", "Hearth implements LORA");
  fields.require(!fields.is_set("task_type") || fields.get("task_type") == "CAUSAL_LM", "task_type",
                 "Hearth implements CAUSAL_LM");
  fields.require(!fields.is_set("bias") || fields.get("bias") == "none", "bias",
                 "Hearth implements none");
  const Json& start = fields.get("init_lora_weights");
  fields.require(
      !start.is_string() || start == "gaussian" || start == "orthogonal" || start == "eva",
      "init_lora_weights", "Hearth implements only those that leave the model's weights alone");
  for (const auto& item : fields.object().items()) {
    if (std::ranges::count(kKnownAdapterFields, item.key()) == 0) fields.refuse_if_set(item.key());
  }
}

/// Whether PEFT would adapt the module of this path. A list names modules by the ends of their
/// paths, and a string is a pattern for the whole path.
bool is_target(const Json& modules, const std::string& path) {
  if (modules.is_null()) return path.ends_with(".q_proj") || path.ends_with(".v_proj");
  if (modules == "all-linear") return true;
  if (modules.is_string()) {
    const Regex pattern = compile_icu(modules.get<std::string>());
    const icu::UnicodeString text = to_utf16(path);
    UErrorCode status = U_ZERO_ERROR;
    const std::unique_ptr<icu::RegexMatcher> matcher(pattern->matcher(text, status));
    return matcher && matcher->matches(status);
  }
  return std::ranges::any_of(modules, [&](const Json& end) {
    return end.is_string() && ("." + path).ends_with("." + end.get<std::string>());
  });
}

std::vector<std::string> read_targets(const ConfigFields& fields,
                                      const models::CausalLMConfig& config) {
  const Json& modules = fields.get("target_modules");
  const std::string implemented = "Hearth adapts " + c10::Join(", ", nn::kProjectionNames);
  for (const Json& module : modules.is_array() ? modules : Json::array()) {
    const std::string path = module.is_string() ? module.get<std::string>() : "";
    const std::string name = path.substr(path.rfind('.') + 1);
    fields.require(std::ranges::count(nn::kProjectionNames, name) > 0, "target_modules",
                   implemented + ", and not " + in_quotes(name));
  }
  std::map<std::string, int64_t> layers;  // For each projection, those in which it is a target.
  for (const Placed& weight : model_layout(config)) {
    const std::string path = weight.name.substr(0, weight.name.rfind('.'));
    if (!weight.projection.empty() && is_target(modules, path)) ++layers[weight.projection];
  }
  fields.require(!layers.empty(), "target_modules", implemented);
  std::vector<std::string> targets;
  for (const auto& [projection, count] : layers) {
    fields.require(count == config.layers, "target_modules",
                   "Hearth adapts " + projection + " in all layers or in none");
    targets.push_back(projection);
  }
  return targets;
}

Json adapter_to_json(const nn::LoRAConfig& lora, const std::optional<std::filesystem::path>& base) {
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha) && lora.alpha <= INT32_MAX;
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {kBaseField, base ? Json(base->string()) : Json()},
          {"r", lora.rank},
          {"lora_alpha", whole_alpha ? Json(static_cast<int64_t>(lora.alpha)) : Json(lora.alpha)},
          {"lora_dropout", lora.dropout},
          {"use_rslora", lora.rank_stabilized},
          {"target_modules", lora.targets},
          {"bias", "none"},
          {"inference_mode", true}};
}

void check_adapter_folder(const models::CausalLM& model, const std::filesystem::path& folder) {
  const bool holds_base = is_same_folder(current_base(model).value_or(""), folder);
  TORCH_CHECK(holds_base || !is_there(folder / kConfigFile), folder.string(),
              ": this folder holds another model, to which transformers would apply the adapter; "
              "choose another folder");
}

}  // namespace

std::filesystem::path base_of_adapter(const std::filesystem::path& folder) {
  const std::optional<std::filesystem::path> base = models::find_adapter_base(folder);
  adapter_fields(folder).require(base.has_value(), kBaseField,
                                 "that is no model's folder on this machine, so load the model "
                                 "first and then call load_lora");
  return *base;
}

}  // namespace detail

std::optional<std::filesystem::path> models::find_adapter_base(
    const std::filesystem::path& folder) {
  const detail::Json named = detail::adapter_fields(folder).get(detail::kBaseField);
  const std::filesystem::path base = named.is_string() ? named.get<std::string>() : "";
  for (const std::filesystem::path& place : {folder, base}) {
    if (!place.empty() && detail::is_there(place / detail::kConfigFile)) return place;
  }
  return std::nullopt;
}

void models::load_lora(CausalLM& model, const std::filesystem::path& folder) {
  const detail::ConfigFields fields = detail::adapter_fields(folder);
  detail::refuse_other_methods(fields);
  std::filesystem::path file = folder / detail::kAdapterWeightsFile;
  if (!detail::is_there(file) && detail::is_there(folder / detail::kPickledAdapterFile))
    file = folder / detail::kPickledAdapterFile;
  const detail::StoredMap stored = detail::open_model(file).tensors;

  nn::LoRAConfig lora;  // Its rank and alpha are PEFT's defaults.
  lora.rank = fields.integer("r").value_or(lora.rank);
  lora.alpha = fields.positive("lora_alpha").value_or(lora.alpha);
  lora.dropout = fields.probability("lora_dropout");
  lora.rank_stabilized = fields.flag("use_rslora");
  lora.targets = detail::read_targets(fields, model->config());
  const detail::Layout layout = detail::adapter_layout(model->config(), lora);
  detail::check_fit(layout, stored, file.string(), "adapter_config.json and the model");
  const std::vector<int64_t> eos_ids = detail::generation_eos_ids(folder);
  model->add_lora(lora);
  detail::copy_into(weights_of(*model), layout, stored);
  if (!eos_ids.empty()) model->set_eos_ids(eos_ids);
  std::vector<std::filesystem::path>& companions = detail::ModelAccess::source(model).companions;
  companions.insert(companions.begin(), std::filesystem::canonical(folder));
}

void models::check_can_save_lora(const CausalLM& model, const std::filesystem::path& folder) {
  detail::check_adapter_folder(model, folder);
  const detail::FolderUpdate trial(folder);
}

void models::save_lora(const CausalLM& model, const std::filesystem::path& folder) {
  TORCH_CHECK(model->lora(), "save_lora: the model has no adapters");
  detail::check_adapter_folder(model, folder);
  const TensorMap parameters = weights_of(*model);
  Safetensors content{.metadata = {{"format", "pt"}}};
  for (const detail::Placed& placed : detail::adapter_layout(model->config(), *model->lora()))
    content.tensors.emplace(placed.name, placed.rows_in(parameters));

  detail::FolderUpdate update(folder);
  const std::optional<std::filesystem::path> base = detail::current_base(model);
  update.add_companions(model);
  write_safetensors(update.add(detail::kAdapterWeightsFile), content);
  update.add_json(detail::kAdapterConfigFile, detail::adapter_to_json(*model->lora(), base));
  update.commit();
  if (base) return;
  detail::log(LogLevel::Warning,
              folder.string() +
                  ": the adapter names no base model, since no folder holds the weights that it "
                  "was trained on; call save_pretrained before add_lora");
}

}  // namespace hearth
