#include <hearth/models/causal_lm.hpp>
#include <torch/nn/modules/container/modulelist.h>

#include "models/lm/token_id.hpp"

namespace hearth::models {
namespace {

/// transformers' `initializer_range`.
constexpr double kInitialDeviation = 0.02;

/// Checks what the blocks do not, and fills in the defaults.
CausalLMConfig completed(CausalLMConfig config) {
  const std::initializer_list<std::pair<const char*, int64_t>> sizes{
      {"vocab_size", config.vocab_size},
      {"embed_dim", config.embed_dim},
      {"hidden_dim", config.hidden_dim},
      {"layers", config.layers},
      {"heads", config.heads}};
  for (const auto& [name, size] : sizes)
    TORCH_CHECK(size >= 1, "CausalLM: ", name, " is ", size, "; expected at least 1");
  TORCH_CHECK(config.head_size || config.embed_dim % config.heads == 0, "CausalLM: embed_dim is ",
              config.embed_dim, "; expected a multiple of the ", config.heads,
              " heads, or a head_size");
  config.key_heads = config.key_heads.value_or(config.heads);
  config.head_size = config.head_size.value_or(config.embed_dim / config.heads);

  TORCH_CHECK(config.windows.empty() || std::ssize(config.windows) == config.layers,
              "CausalLM: there are ", config.windows.size(), " windows; expected none, or one for ",
              "each of the ", config.layers, " layers");
  bool any_window = false;
  for (const std::optional<int64_t>& window : config.windows) {
    TORCH_CHECK(window.value_or(1) >= 1, "CausalLM: a window is ", *window,
                "; expected at least 1");
    any_window |= window.has_value();
  }
  if (!any_window) config.windows.clear();
  const int64_t pad_id = config.pad_id.value_or(0);
  TORCH_CHECK(pad_id >= 0 && pad_id < config.vocab_size, "CausalLM: pad_id is ", pad_id,
              "; expected 0 to ", config.vocab_size - 1);
  return config;
}

nn::TransformerBlockOptions block_options(const CausalLMConfig& config) {
  return nn::TransformerBlockOptions(config.embed_dim, config.heads, config.hidden_dim)
      .key_heads(config.key_heads)
      .head_size(config.head_size)
      .activation(config.activation)
      .eps(config.eps)
      .rotary(true)
      .rotary_pairs(RotaryPairs::Halves)
      .rotary_base(config.rotary_base)
      .rotary_scaling(config.rotary_scaling)
      .bias(config.ffn_bias)
      .qkv_bias(config.qkv_bias)
      .out_bias(config.out_bias)
      .qk_norm(config.qk_norm)
      .attention_dropout(config.attention_dropout)
      .initialize(false);
}

bool is_norm(const std::string& parameter) { return parameter.ends_with("norm_weight"); }

}  // namespace

CausalLMImpl::CausalLMImpl(CausalLMConfig config) : CausalLMImpl(std::move(config), {}) {
  for (const auto& item : named_parameters()) {
    if (item.key().ends_with("bias")) {
      item->detach().zero_();
    } else if (!is_norm(item.key())) {
      item->detach().normal_(0, kInitialDeviation);
    }
  }
  if (config_.pad_id) embedding.detach()[*config_.pad_id].zero_();
}

CausalLMImpl::CausalLMImpl(CausalLMConfig config, const detail::EmptyWeights& empty)
    : config_(completed(std::move(config))), empty_(empty) {
  CausalLMImpl::reset();
}

void CausalLMImpl::reset() {
  const auto for_weights = at::TensorOptions(empty_.dtype).device(empty_.device);
  const auto for_norms = for_weights.dtype(c10::promoteTypes(empty_.dtype, at::kFloat));
  const auto table = [&](const char* name) {
    return register_parameter(name,
                              at::empty({config_.vocab_size, config_.embed_dim}, for_weights));
  };
  embedding = table("embedding");
  head = config_.tied_head ? embedding : table("head");
  norm_weight = register_parameter("norm_weight", at::ones({config_.embed_dim}, for_norms));
  const auto list = register_module("blocks", std::make_shared<torch::nn::ModuleListImpl>());
  blocks.clear();
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    list->push_back(blocks.emplace_back(block_options(config_)));
    for (const auto& item : blocks.back()->named_parameters()) {
      item->set_data(is_norm(item.key()) ? at::ones(item->sizes(), for_norms)
                                         : at::empty(item->sizes(), for_weights));
    }
  }
}

std::shared_ptr<torch::nn::Module> CausalLMImpl::clone(
    const std::optional<c10::Device>& device) const {
  const auto copy = std::static_pointer_cast<CausalLMImpl>(Cloneable::clone(device));
  // The copy's list has been given clones in place of the blocks that `reset` made.
  const auto& list = *copy->named_children()["blocks"]->as<torch::nn::ModuleList>();
  for (size_t layer = 0; layer < blocks.size(); ++layer)
    copy->blocks[layer] = list.ptr<nn::TransformerBlockImpl>(layer);
  const auto copies = copy->named_parameters();
  for (const auto& item : named_parameters())
    copies[item.key()].set_requires_grad(item->requires_grad());
  return copy;
}

void CausalLMImpl::pretty_print(std::ostream& stream) const {
  stream << "hearth::models::CausalLM(vocab_size=" << config_.vocab_size << ")";
}

std::optional<int64_t> CausalLMImpl::window_of(size_t layer) const {
  return config_.windows.empty() ? std::nullopt : config_.windows[layer];
}

at::Tensor CausalLMImpl::embed(const at::Tensor& ids) const {
  TORCH_CHECK(ids.defined(), "CausalLM: ids is undefined");
  TORCH_CHECK(ids.dim() == 2 && ids.scalar_type() == at::kLong, "CausalLM: ids is ",
              ids.scalar_type(), " of shape ", ids.sizes(), "; expected int64 [batch, length]");
  TORCH_CHECK(ids.device() == embedding.device(), "CausalLM: ids is on ", ids.device(),
              ", but the model is on ", embedding.device());
  // On a GPU this would mean waiting for it. LibTorch's kernel asserts the range there.
  if (ids.is_cpu() && ids.numel() > 0) {
    const auto [least, most] = at::aminmax(ids);
    for (const int64_t id : {least.item<int64_t>(), most.item<int64_t>()})
      detail::check_token_id("CausalLM", id, config_.vocab_size);
  }
  return at::embedding(embedding, ids, config_.pad_id.value_or(-1)).to(norm_weight.scalar_type());
}

at::Tensor CausalLMImpl::hidden_states(const at::Tensor& ids, const at::Tensor& documents) {
  at::Tensor x = embed(ids);
  // Rotary embedding depends only on distances, so a document need not start at position 0.
  std::optional<AttentionMask> same_document;
  if (documents.defined()) {
    TORCH_CHECK(documents.sizes() == ids.sizes(), "CausalLM: documents has shape ",
                documents.sizes(), "; expected ", ids.sizes(), ", one for each of ids");
    same_document = AttentionMask::documents(documents);
  }
  // The layers with one window share a mask, and so its plan.
  std::map<std::optional<int64_t>, AttentionMask> masks;
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    const std::optional<int64_t> window = window_of(layer);
    if (!masks.contains(window)) {
      const auto before = window ? AttentionMask::window(*window - 1, 0) : AttentionMask::causal();
      masks.emplace(window, same_document ? before & *same_document : before);
    }
    x = blocks[layer]->forward(x, masks.at(window));
  }
  return fused_rms_norm(x, norm_weight, config_.eps);
}

at::Tensor CausalLMImpl::forward(const at::Tensor& ids, const at::Tensor& documents) {
  return mixed_linear(hidden_states(ids, documents), head);
}

at::Tensor CausalLMImpl::loss(const at::Tensor& ids, const at::Tensor& targets,
                              const LossOptions& options) {
  return linear_cross_entropy(hidden_states(ids, options.documents), head, targets,
                              {.ignore_index = kIgnoredTarget,
                               .label_smoothing = options.label_smoothing,
                               .reduction = options.reduction});
}

std::vector<nn::KVCache> CausalLMImpl::make_cache(int64_t capacity) const {
  std::vector<nn::KVCache> cache;
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    const std::optional<int64_t> window = window_of(layer);
    cache.emplace_back(window && capacity / 2 > *window ? 2 * *window : capacity, window);
  }
  return cache;
}

at::Tensor CausalLMImpl::forward_cached(const at::Tensor& ids, std::vector<nn::KVCache>& cache) {
  TORCH_CHECK(cache.size() == blocks.size(), "CausalLM: the cache has ", cache.size(),
              " layers; expected ", blocks.size(), ", as from make_cache");
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    TORCH_CHECK(
        cache[layer].window() == window_of(layer) && cache[layer].length() == cache[0].length(),
        "CausalLM: the cache of layer ", layer,
        " has another window than the model, or another length than layer 0; call make_cache");
  }
  const at::NoGradGuard no_grad;
  at::Tensor x = embed(ids);
  TORCH_CHECK(ids.size(1) > 0, "CausalLM: ids has shape ", ids.sizes(),
              "; expected at least one token");
  for (size_t layer = 0; layer < blocks.size(); ++layer)
    x = blocks[layer]->forward_cached(x, cache[layer]);
  return mixed_linear(fused_rms_norm(x.select(1, -1), norm_weight, config_.eps), head);
}

void CausalLMImpl::set_checkpointing(bool on) {
  for (nn::TransformerBlock& block : blocks) block->set_checkpointing(on);
}

void CausalLMImpl::set_ffn_recompute(bool on) {
  for (nn::TransformerBlock& block : blocks) {
    block->options.recompute(on);
    block->ffn->options.recompute(on);
  }
}

void CausalLMImpl::add_lora(const nn::LoRAConfig& config) {
  detail::prepare_for_lora(*this, config);
  for (nn::TransformerBlock& block : blocks) block->add_lora(config);
  lora_ = config;
}

void CausalLMImpl::merge_lora() {
  TORCH_CHECK(lora_, "merge_lora: the model has no adapters");
  detail::prepare_for_merge(*this);
  for (nn::TransformerBlock& block : blocks) block->merge_lora();
  lora_.reset();
}

void CausalLMImpl::set_eos_ids(std::vector<int64_t> ids) {
  if (ids == config_.eos_ids) return;
  for (const int64_t id : ids) TORCH_CHECK(id >= 0, "set_eos_ids: ", id, " is not a token id");
  config_.eos_ids = std::move(ids);
  source_.has_own_eos_ids = true;
}

std::vector<at::Tensor> CausalLMImpl::trainable_parameters() const {
  std::vector<at::Tensor> trainable = parameters();
  std::erase_if(trainable, [](const at::Tensor& parameter) { return !parameter.requires_grad(); });
  return trainable;
}

}  // namespace hearth::models
