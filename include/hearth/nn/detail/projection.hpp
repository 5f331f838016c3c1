// What the transformer's layers do with each of their `Linear` modules and its adapters.
#pragma once

#include <c10/util/StringUtil.h>
#include <hearth/nn/lora.hpp>
#include <torch/nn/modules/linear.h>

#include <span>

namespace hearth::detail {

inline torch::nn::Linear make_projection(int64_t inputs, int64_t outputs, bool bias,
                                         bool initialize) {
  const auto options = torch::nn::LinearOptions(inputs, outputs).bias(bias);
  if (initialize) return torch::nn::Linear(options);
  // LibTorch's layer always draws its weights, so it is made small and then enlarged.
  torch::nn::Linear layer(torch::nn::LinearOptions(1, 1).bias(bias));
  layer->options = options;
  layer->weight.set_data(at::empty({outputs, inputs}));
  if (bias) layer->bias.set_data(at::empty({outputs}));
  return layer;
}

inline at::Tensor project(const at::Tensor& x, const torch::nn::Linear& layer, nn::LoRA& lora) {
  return lora ? lora->forward(x, layer->weight, layer->bias)
              : mixed_linear(x, layer->weight, layer->bias);
}

inline void set_trainable(const torch::nn::Module& module, bool trainable) {
  for (const at::Tensor& parameter : module.parameters()) {
    parameter.set_requires_grad(trainable);
    if (!trainable) parameter.mutable_grad().reset();
  }
}

using ProjectionNames = std::span<const std::string_view>;
inline constexpr ProjectionNames kAttentionProjections = std::span(nn::kProjectionNames).first(4);
inline constexpr ProjectionNames kFFNProjections = std::span(nn::kProjectionNames).last(3);

inline bool adapts_any(const nn::LoRAConfig& config, ProjectionNames names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return config.adapts(name); });
}

/// Checks that `module`, which has the projections `own`, can take these adapters, and freezes it.
inline void prepare_for_lora(const torch::nn::Module& module, const nn::LoRAConfig& config,
                             ProjectionNames own = nn::kProjectionNames) {
  nn::LoRAImpl::check(config);
  const std::string known = c10::Join(", ", nn::kProjectionNames);
  for (const std::string& target : config.targets) {
    TORCH_CHECK(std::ranges::count(nn::kProjectionNames, target) > 0, "add_lora: the target \"",
                target, "\" is unknown; expected any of ", known);
  }
  TORCH_CHECK(adapts_any(config, own), "add_lora: there is no target; expected any of ",
              c10::Join(", ", own));
  for (const auto& inner : module.modules(/*include_self=*/false)) {
    TORCH_CHECK(inner->as<nn::LoRA>() == nullptr,
                "add_lora: there are adapters already; call merge_lora first");
  }
  set_trainable(module, false);
}

/// Registers adapters for `layer` in `owner`. Empty if `config` targets none of `slices`.
inline nn::LoRA attach_lora(torch::nn::Module& owner, const char* name,
                            const torch::nn::Linear& layer,
                            const std::vector<nn::LoRASlice>& slices,
                            const std::optional<nn::LoRAConfig>& config) {
  const auto is_target = [&](const nn::LoRASlice& slice) { return config->adapts(slice.name); };
  if (!config || std::ranges::none_of(slices, is_target)) return nullptr;
  const at::Tensor& weight = layer->weight;
  nn::LoRA lora(weight.size(1), slices, *config);
  lora->to(weight.device(), c10::promoteTypes(weight.scalar_type(), at::kFloat));
  lora->train(owner.is_training());
  return owner.register_module(name, lora);
}

/// Adds `lora` to the weight of `layer`, and takes it out of `owner`.
inline void merge_lora(torch::nn::Module& owner, const char* name, const torch::nn::Linear& layer,
                       nn::LoRA& lora) {
  if (!lora) return;
  for (const nn::LoRAImpl::Adapter& adapter : lora->adapters) {
    layer->weight.detach()
        .narrow(0, adapter.first_row, adapter.b.size(0))
        .add_(lora->delta(adapter));
  }
  owner.unregister_module(name);
  lora = nullptr;
}

/// Half precision would round most of an adapter away, so merging needs float32 weights.
inline void prepare_for_merge(const torch::nn::Module& module) {
  for (const at::Tensor& parameter : module.parameters()) {
    if (parameter.element_size() >= 4) continue;
    parameter.mutable_grad().reset();
    parameter.set_data(parameter.detach().to(at::kFloat));
  }
  set_trainable(module, true);
}

}  // namespace hearth::detail
