#include "models/lm/layout.hpp"

#include <set>

#include "train/safetensors_file.hpp"

namespace hearth::detail {
namespace {

/// One `Linear` of a block, which holds the rows of one or more of Hugging Face's projections.
struct PackedLinear {
  const char* their_module;
  const char* linear;
  const char* lora;
  int64_t inputs;
  bool bias;
  std::vector<std::pair<std::string, int64_t>> projections;  // Each with its number of rows.
};

std::vector<PackedLinear> linears_of(const models::CausalLMConfig& c) {
  const int64_t queries = c.heads * *c.head_size;
  const int64_t keys = *c.key_heads * *c.head_size;
  return {{"self_attn.",
           "attention.in_proj",
           "attention.in_lora",
           c.embed_dim,
           c.qkv_bias,
           {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}},
          {"self_attn.",
           "attention.out_proj",
           "attention.out_lora",
           queries,
           c.out_bias,
           {{"o_proj", c.embed_dim}}},
          {"mlp.",
           "ffn.gate_up",
           "ffn.gate_up_lora",
           c.embed_dim,
           c.ffn_bias,
           {{"gate_proj", c.hidden_dim}, {"up_proj", c.hidden_dim}}},
          {"mlp.",
           "ffn.down",
           "ffn.down_lora",
           c.hidden_dim,
           c.ffn_bias,
           {{"down_proj", c.embed_dim}}}};
}

void place_layer(const models::CausalLMConfig& config, int64_t layer, Layout& layout) {
  const std::string theirs = c10::str("model.layers.", layer, ".");
  const std::string ours = c10::str("blocks.", layer, ".");
  const auto place_norm = [&](const char* name, int64_t size, const char* parameter) {
    layout.push_back({theirs + name + ".weight", {size}, ours + parameter});
  };
  place_norm("input_layernorm", config.embed_dim, "norm_weight");
  place_norm("post_attention_layernorm", config.embed_dim, "ffn.norm_weight");
  if (config.qk_norm) {
    place_norm("self_attn.q_norm", *config.head_size, "attention.q_norm_weight");
    place_norm("self_attn.k_norm", *config.head_size, "attention.k_norm_weight");
  }
  for (const PackedLinear& packed : linears_of(config)) {
    const std::string linear = ours + packed.linear;
    int64_t first_row = 0;
    for (const auto& [projection, rows] : packed.projections) {
      const std::string name = theirs + packed.their_module + projection;
      layout.push_back({.name = name + ".weight",
                        .shape = {rows, packed.inputs},
                        .parameter = linear + ".weight",
                        .first_row = first_row,
                        .lora_module = ours + packed.lora,
                        .projection = projection});
      if (packed.bias) layout.push_back({name + ".bias", {rows}, linear + ".bias", first_row});
      first_row += rows;
    }
  }
}

/// " Missing: a, b, c and 9 more.", or nothing for no names.
std::string first_few(const char* label, std::vector<std::string> names) {
  constexpr size_t kShown = 3;
  if (names.empty()) return {};
  const size_t others = names.size() - std::min(names.size(), kShown);
  names.resize(names.size() - others);
  return c10::str(' ', label, ": ", c10::Join(", ", names),
                  others > 0 ? c10::str(" and ", others, " more.") : ".");
}

}  // namespace

Layout model_layout(const models::CausalLMConfig& config) {
  Layout layout{{kEmbeddingName, {config.vocab_size, config.embed_dim}, "embedding"}};
  for (int64_t layer = 0; layer < config.layers; ++layer) place_layer(config, layer, layout);
  layout.push_back({"model.norm.weight", {config.embed_dim}, "norm_weight"});
  if (!config.tied_head)
    layout.push_back({kHeadName, {config.vocab_size, config.embed_dim}, "head"});
  return layout;
}

Layout adapter_layout(const models::CausalLMConfig& config, const nn::LoRAConfig& lora) {
  Layout layout;
  for (const Placed& weight : model_layout(config)) {
    if (!lora.adapts(weight.projection)) continue;
    const std::string theirs = "base_model.model." + weight.name.substr(0, weight.name.rfind('.'));
    const std::string ours = weight.lora_module + "." + weight.projection;
    layout.push_back({theirs + ".lora_A.weight", {lora.rank, weight.shape[1]}, ours + "_a"});
    layout.push_back({theirs + ".lora_B.weight", {weight.shape[0], lora.rank}, ours + "_b"});
  }
  return layout;
}

bool is_weight_type(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

void check_fit(const Layout& layout, const StoredMap& stored, const std::string& place,
               const char* config_file) {
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::set<std::string> expected;
  for (const Placed& placed : layout) {
    expected.insert(placed.name);
    const auto found = stored.find(placed.name);
    if (found == stored.end()) {
      missing.push_back(placed.name);
      continue;
    }
    const StoredTensor& tensor = found->second;
    TORCH_CHECK(is_weight_type(tensor.dtype()) && tensor.is_dense(), place, ": ", placed.name,
                " has the type ", tensor.dtype(),
                "; expected dense float16, bfloat16, float32 or float64");
    if (const at::IntArrayRef shape = placed.shape; tensor.sizes() != shape)
      misshapen.push_back(c10::str(placed.name, " is ", tensor.sizes(), ", not ", shape));
  }
  std::vector<std::string> unexpected;
  for (const auto& entry : stored) {
    if (!expected.contains(entry.first)) unexpected.push_back(in_quotes(entry.first));
  }
  const std::string faults = first_few("Missing", missing) + first_few("Unexpected", unexpected) +
                             first_few("Misshapen", misshapen);
  TORCH_CHECK(faults.empty(), place, ": the tensors do not fit ", config_file, ".", faults);
}

void copy_into(const TensorMap& parameters, const Layout& layout, const StoredMap& stored) {
  for (const Placed& placed : layout) stored.at(placed.name).copy_to(placed.rows_in(parameters));
}

}  // namespace hearth::detail
