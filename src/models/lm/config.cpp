// The fields and their defaults are those of transformers' configuration classes.
#include "models/lm/config.hpp"

#include "models/files.hpp"
#include "models/lm/fields.hpp"

namespace hearth {
namespace detail {
namespace {

using models::CausalLMConfig;
using models::Family;
using Windows = std::vector<std::optional<int64_t>>;

/// A family's names, and what it takes for an absent field where the families differ.
struct FamilyFacts {
  std::string model_type;
  std::string architecture;
  int64_t vocab_size;
  int64_t hidden_dim;
  int64_t max_positions;
  std::optional<int64_t> key_heads;
  std::optional<int64_t> head_size;
  std::vector<int64_t> eos_ids;
};

/// In the order of `Family`.
const std::array<FamilyFacts, 4> kFamilies{{
    {"llama", "LlamaForCausalLM", 32000, 11008, 2048, std::nullopt, std::nullopt, {2}},
    {"mistral", "MistralForCausalLM", 32000, 14336, 131072, 8, std::nullopt, {2}},
    {"qwen2", "Qwen2ForCausalLM", 151936, 22016, 32768, 32, std::nullopt, {}},
    {"qwen3", "Qwen3ForCausalLM", 151936, 22016, 32768, 32, 128, {}},
}};

constexpr int64_t kUsualEmbedDim = 4096;
constexpr int64_t kUsualLayers = 32;
constexpr int64_t kUsualHeads = 32;
constexpr int64_t kUsualWindow = 4096;
constexpr int64_t kUsualFullLayers = 28;  // Qwen's max_window_layers
constexpr int64_t kMostLayers = 10000;
constexpr int64_t kMostChannels = 1 << 24;

/// The first name of each is the one that is written.
using NamedActivation = std::pair<const char*, Activation>;
constexpr std::array<NamedActivation, 6> kActivationNames{{
    {"silu", Activation::SiLU},
    {"swish", Activation::SiLU},
    {"gelu", Activation::GELU},
    {"gelu_pytorch_tanh", Activation::GELUTanh},
    {"gelu_new", Activation::GELUTanh},
    {"relu", Activation::ReLU},
}};

/// Each of these changes the computation, or which weights it takes, if it is set.
constexpr std::array kUnimplementedFields{"quantization_config",
                                          "compression_config",
                                          "per_layer_config",
                                          "transformers_weights",
                                          "add_cross_attention",
                                          "is_encoder_decoder",
                                          "attention_chunk_size",
                                          "dual_chunk_attention_config",
                                          "attn_logit_softcapping",
                                          "final_logit_softcapping",
                                          "clip_qkv",
                                          "rope_interleaved",
                                          "use_mrope"};

ConfigFields fields_in(const std::filesystem::path& file) {
  return {read_json_object(file), file.string() + ": "};
}

const FamilyFacts& facts_of(Family family) { return kFamilies.at(static_cast<size_t>(family)); }

Family read_family(const ConfigFields& fields) {
  const auto facts = std::ranges::find_if(
      kFamilies, [&](const FamilyFacts& f) { return fields.get("model_type") == f.model_type; });
  fields.require(facts != kFamilies.end(), "model_type",
                 "Hearth implements llama, mistral, qwen2 and qwen3");
  fields.require(!fields.is_set("architectures") ||
                     fields.get("architectures") == Json::array({facts->architecture}),
                 "architectures", "of this family Hearth implements " + facts->architecture);
  fields.require(!fields.get("auto_map").contains("AutoModelForCausalLM"), "auto_map",
                 "Hearth does not run a model's own Python code");
  return static_cast<Family>(facts - kFamilies.begin());
}

Activation read_activation(const ConfigFields& fields) {
  if (!fields.has("hidden_act")) return Activation::SiLU;
  const auto found = std::ranges::find_if(kActivationNames, [&](const NamedActivation& named) {
    return fields.get("hidden_act") == named.first;
  });
  fields.require(found != kActivationNames.end(), "hidden_act",
                 "Hearth implements silu, gelu, gelu_pytorch_tanh and relu");
  return found->second;
}

void read_sizes(const ConfigFields& fields, CausalLMConfig& config) {
  const FamilyFacts& usual = facts_of(config.family);
  const auto size = [&](const char* name) { return fields.integer(name, 1, kMostChannels); };
  config.vocab_size = size("vocab_size").value_or(usual.vocab_size);
  config.embed_dim = size("hidden_size").value_or(kUsualEmbedDim);
  config.hidden_dim = size("intermediate_size").value_or(usual.hidden_dim);
  config.layers = fields.integer("num_hidden_layers", 1, kMostLayers).value_or(kUsualLayers);
  config.heads = size("num_attention_heads").value_or(kUsualHeads);
  config.max_positions = fields.integer("max_position_embeddings").value_or(usual.max_positions);
  // Null means as many as there are query heads, whatever the family takes for an absent field.
  config.key_heads =
      (fields.has("num_key_value_heads") ? size("num_key_value_heads") : usual.key_heads)
          .value_or(config.heads);
  fields.require(config.heads % *config.key_heads == 0, "num_key_value_heads",
                 c10::str("expected a divisor of num_attention_heads, which is ", config.heads));
  config.head_size = (fields.has("head_dim") ? size("head_dim") : usual.head_size)
                         .value_or(config.embed_dim / config.heads);
  fields.require(*config.head_size > 0 && *config.head_size % 2 == 0, "head_dim",
                 c10::str("rotary embedding needs an even head size, not ", *config.head_size));
}

Llama3Scaling read_llama3(const ConfigFields& fields, const ConfigFields& rope,
                          int64_t max_positions) {
  const auto factor = [&](const char* name) {
    rope.require(!rope.get(name).is_null(), name, "the type llama3 needs it");
    return *rope.positive(name);
  };
  constexpr const char* kContext = "original_max_position_embeddings";
  const Llama3Scaling scaling{
      factor("factor"), factor("low_freq_factor"), factor("high_freq_factor"),
      fields.integer(kContext).value_or(rope.integer(kContext).value_or(max_positions))};
  rope.require(scaling.high_frequency_factor > scaling.low_frequency_factor, "high_freq_factor",
               "expected more than low_freq_factor");
  return scaling;
}

void read_rotary(const ConfigFields& fields, CausalLMConfig& config) {
  const ConfigFields rope =
      fields.inner(fields.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const char* type = rope.has("rope_type") ? "rope_type" : "type";
  const bool llama3 = rope.get(type) == "llama3";
  rope.require(llama3 || !rope.has(type) || rope.get(type) == "default", type,
               "Hearth implements default and llama3");
  constexpr const char* kPartial = "partial_rotary_factor";
  for (const ConfigFields* where : {&fields, &rope}) {
    where->require(where->positive(kPartial).value_or(1) == 1, kPartial,
                   "Hearth's models turn whole heads");
  }
  std::vector<std::string> known{"rope_type", "type", "rope_theta", kPartial};
  if (llama3) {
    known.insert(known.end(), {"factor", "low_freq_factor", "high_freq_factor",
                               "original_max_position_embeddings"});
    config.rotary_scaling = read_llama3(fields, rope, config.max_positions);
  }
  for (const auto& item : rope.object().items()) {
    if (std::ranges::count(known, item.key()) == 0) rope.refuse_if_set(item.key());
  }
  config.rotary_base = rope.positive("rope_theta")
                           .value_or(fields.positive("rope_theta").value_or(config.rotary_base));
}

/// The window of the layers that slide.
std::optional<int64_t> read_window(const ConfigFields& fields, Family family) {
  if (family == Family::Llama) {
    fields.require(!fields.is_set("sliding_window"), "sliding_window",
                   "a llama has no window in training, so remove the field, or for a window use "
                   "the model_type mistral");
    return std::nullopt;
  }
  if (family != Family::Mistral && !fields.flag("use_sliding_window")) return std::nullopt;
  return fields.has("sliding_window") ? fields.integer("sliding_window") : kUsualWindow;
}

Windows read_windows(const ConfigFields& fields, const CausalLMConfig& config) {
  const std::optional<int64_t> window = read_window(fields, config.family);
  Windows windows;
  if (const Json& types = fields.get("layer_types"); !types.is_null()) {
    fields.require(types.is_array() && std::ssize(types) == config.layers, "layer_types",
                   c10::str("expected one type for each of the ", config.layers, " layers"));
    for (const Json& type : types) {
      const bool slides = type == "sliding_attention";
      fields.require(slides || type == "full_attention", "layer_types",
                     "Hearth implements full_attention and sliding_attention");
      fields.require(!slides || window, "layer_types", "but the model has no sliding window");
      windows.push_back(slides ? window : std::nullopt);
    }
  } else if (window) {
    const int64_t full_layers =
        config.family == Family::Mistral
            ? 0
            : fields.integer("max_window_layers", 0).value_or(kUsualFullLayers);
    windows.resize(std::min(full_layers, config.layers));
    windows.resize(config.layers, window);
  }
  const bool any = std::ranges::any_of(windows, [](const auto& w) { return w.has_value(); });
  return any ? windows : Windows();
}

std::vector<int64_t> read_eos_ids(const ConfigFields& fields) {
  const Json& value = fields.get("eos_token_id");
  if (value.is_null()) return {};
  const Json ids = value.is_array() ? value : Json::array({value});
  const auto is_id = [](const Json& id) { return ConfigFields::is_integer_in(id, 0, INT32_MAX); };
  fields.require(std::ranges::all_of(ids, is_id), "eos_token_id",
                 "expected a token id or a list of them");
  return ids.get<std::vector<int64_t>>();
}

CausalLMConfig config_from(const ConfigFields& fields) {
  CausalLMConfig config{.family = read_family(fields)};
  for (const char* name : kUnimplementedFields) fields.refuse_if_set(name);
  fields.require(fields.get("is_causal") != false, "is_causal", "Hearth's models are causal");
  read_sizes(fields, config);
  read_rotary(fields, config);
  config.activation = read_activation(fields);
  config.eps = fields.positive("rms_norm_eps").value_or(config.eps);
  config.attention_dropout = fields.probability("attention_dropout");
  config.tied_head = fields.flag("tie_word_embeddings");
  config.windows = read_windows(fields, config);

  const Family family = config.family;
  config.out_bias =
      (family == Family::Llama || family == Family::Qwen3) && fields.flag("attention_bias");
  config.qkv_bias = config.out_bias || family == Family::Qwen2;
  config.ffn_bias = family == Family::Llama && fields.flag("mlp_bias");
  config.qk_norm = family == Family::Qwen3;

  // As in PyTorch's embedding, a negative id counts from the end.
  config.pad_id = fields.integer("pad_token_id", -config.vocab_size, config.vocab_size - 1);
  if (config.pad_id && *config.pad_id < 0) *config.pad_id += config.vocab_size;
  config.eos_ids = fields.has("eos_token_id") ? read_eos_ids(fields) : facts_of(family).eos_ids;
  return config;
}

void write_windows(const CausalLMConfig& config, Json& json) {
  if (config.family == Family::Llama) return;
  json["sliding_window"] = nullptr;
  if (config.family != Family::Mistral) json["use_sliding_window"] = !config.windows.empty();
  Json types = Json::array();
  for (const std::optional<int64_t>& window : config.windows) {
    types.push_back(window ? "sliding_attention" : "full_attention");
    if (window) json["sliding_window"] = *window;
  }
  const bool all_slide = std::ranges::count(config.windows, std::optional<int64_t>()) == 0;
  if (!types.empty() && !(all_slide && config.family == Family::Mistral))
    json["layer_types"] = types;
}

/// Reads `json` back, since each family ignores some fields.
void check_expressible(const CausalLMConfig& config, const Json& json) {
  const CausalLMConfig read = config_from({json, "save_pretrained: "});
  const std::initializer_list<std::pair<const char*, bool>> kept{
      {"qkv_bias", read.qkv_bias == config.qkv_bias},
      {"out_bias", read.out_bias == config.out_bias},
      {"ffn_bias", read.ffn_bias == config.ffn_bias},
      {"qk_norm", read.qk_norm == config.qk_norm},
      {"windows", read.windows == config.windows}};
  for (const auto& [field, same] : kept) {
    TORCH_CHECK(same, "save_pretrained: transformers' ", facts_of(config.family).architecture,
                " cannot have this model's value of ", field,
                "; change that, or choose another family");
  }
}

}  // namespace

Json config_to_json(const CausalLMConfig& config) {
  const FamilyFacts& facts = facts_of(config.family);
  // Rotary embedding is in the old spelling, which every version of transformers reads.
  Json json{
      {"model_type", facts.model_type},
      {"architectures", Json::array({facts.architecture})},
      {"vocab_size", config.vocab_size},
      {"hidden_size", config.embed_dim},
      {"intermediate_size", config.hidden_dim},
      {"num_hidden_layers", config.layers},
      {"num_attention_heads", config.heads},
      {"num_key_value_heads", *config.key_heads},
      {"head_dim", *config.head_size},
      {"max_position_embeddings", config.max_positions},
      {"hidden_act",
       std::ranges::find(kActivationNames, config.activation, &NamedActivation::second)->first},
      {"rms_norm_eps", config.eps},
      {"rope_theta", config.rotary_base},
      {"attention_dropout", config.attention_dropout},
      {"tie_word_embeddings", config.tied_head},
      {"pad_token_id", config.pad_id ? Json(*config.pad_id) : Json()},
      {"eos_token_id", config.eos_ids.empty() ? Json() : Json(config.eos_ids)}};
  if (config.out_bias) json["attention_bias"] = true;
  if (config.ffn_bias) json["mlp_bias"] = true;
  if (const auto& scaling = config.rotary_scaling) {
    json["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", scaling->factor},
                            {"low_freq_factor", scaling->low_frequency_factor},
                            {"high_freq_factor", scaling->high_frequency_factor},
                            {"original_max_position_embeddings", scaling->original_context}};
  }
  write_windows(config, json);
  check_expressible(config, json);
  return json;
}

std::vector<int64_t> generation_eos_ids(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::path file = folder / kGenerationFile;
  return std::filesystem::exists(file, error) ? read_eos_ids(fields_in(file))
                                              : std::vector<int64_t>();
}

}  // namespace detail

models::CausalLMConfig models::read_config(const std::filesystem::path& folder) {
  std::error_code error;
  TORCH_CHECK(std::filesystem::is_directory(folder, error), folder.string(),
              ": this is not a folder; expected one that holds a model's config.json");
  CausalLMConfig config = detail::config_from(detail::fields_in(folder / detail::kConfigFile));
  if (auto ids = detail::generation_eos_ids(folder); !ids.empty()) config.eos_ids = std::move(ids);
  return config;
}

}  // namespace hearth
