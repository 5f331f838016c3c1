// The parts of the Temporal Fusion Transformer (Lim et al., 2021).
#pragma once

#include <torch/nn/modules/linear.h>

namespace hearth::workloads::tft {

inline constexpr int64_t kWidth = 32;

/// `layer_norm(skip + glu(dropout(x)))`: the gate lets the model pass over the layer that made `x`.
struct GatedSumImpl : torch::nn::Module {
  explicit GatedSumImpl(int64_t outputs = kWidth)
      : gate(register_module("gate", torch::nn::Linear(kWidth, 2 * outputs))),
        scale(register_parameter("scale", at::ones({outputs}))),
        shift(register_parameter("shift", at::zeros({outputs}))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& skip) {
    const at::Tensor sum = skip + at::glu(gate(at::dropout(x, 0.1, is_training())));
    return at::layer_norm(sum.to(at::kFloat), scale.sizes(), scale, shift);
  }

  torch::nn::Linear gate;
  at::Tensor scale;
  at::Tensor shift;
};
TORCH_MODULE(GatedSum);

/// A gated residual network. With one series the static context is a constant, which is the first
/// layer's bias.
struct GrnImpl : torch::nn::Module {
  explicit GrnImpl(int64_t inputs = kWidth, int64_t outputs = kWidth)
      : first(register_module("first", torch::nn::Linear(inputs, kWidth))),
        second(register_module("second", torch::nn::Linear(kWidth, kWidth))),
        sum(register_module("sum", GatedSum(outputs))) {
    if (inputs != outputs) skip = register_module("skip", torch::nn::Linear(inputs, outputs));
  }

  at::Tensor forward(const at::Tensor& x) {
    return sum(second(at::elu(first(x))), skip ? skip(x) : x);
  }

  torch::nn::Linear first;
  torch::nn::Linear second;
  GatedSum sum;
  torch::nn::Linear skip{nullptr};
};
TORCH_MODULE(Grn);

/// Embeds each variable of [B, L, variables], and mixes them by weights that it chooses at each
/// step.
struct VariableSelectionImpl : torch::nn::Module {
  explicit VariableSelectionImpl(int64_t variables)
      : slopes(register_parameter("slopes", at::randn({variables, kWidth}))),
        offsets(register_parameter("offsets", at::zeros({variables, kWidth}))),
        chooser(register_module("chooser", Grn(variables * kWidth, variables))) {
    for (int64_t i = 0; i < variables; ++i)
      each.push_back(register_module("variable" + std::to_string(i), Grn()));
  }

  [[nodiscard]] at::Tensor embed(const at::Tensor& x) const {
    return x.unsqueeze(3) * slopes + offsets;
  }
  at::Tensor weights(const at::Tensor& embedded) { return chooser(embedded.flatten(2)).softmax(2); }

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor embedded = embed(x);
    std::vector<at::Tensor> parts = embedded.unbind(2);
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = each[i](parts[i]);
    return (at::stack(parts, 2) * weights(embedded).unsqueeze(3)).sum(2);
  }

  at::Tensor slopes;
  at::Tensor offsets;
  Grn chooser;
  std::vector<Grn> each;
};
TORCH_MODULE(VariableSelection);

/// All heads share their values, so their mean weights say what a step looked at.
struct InterpretableAttentionImpl : torch::nn::Module {
  static constexpr int64_t kHeads = 4;

  /// [B, queries, L], for the last `queries` steps of `x`, each over itself and those before it.
  at::Tensor weights(const at::Tensor& x, int64_t queries) {
    const auto heads = [](const at::Tensor& t) {
      return t.unflatten(2, {kHeads, -1}).transpose(1, 2);
    };
    const at::Tensor scores = heads(query(x.slice(1, -queries))).matmul(heads(key(x)).mT());
    const at::Tensor later =
        x.new_ones({queries, x.size(1)}, at::kBool).triu(x.size(1) - queries + 1);
    return (scores * std::sqrt(double{kHeads} / kWidth))
        .masked_fill(later, -INFINITY)
        .softmax(3)
        .mean(1);
  }

  at::Tensor forward(const at::Tensor& x, int64_t queries) {
    return out(weights(x, queries).matmul(value(x)));
  }

  torch::nn::Linear query = register_module("query", torch::nn::Linear(kWidth, kWidth));
  // A bias would add the same to all of a query's scores.
  torch::nn::Linear key = register_module(
      "key", torch::nn::Linear(torch::nn::LinearOptions(kWidth, kWidth).bias(false)));
  torch::nn::Linear value = register_module("value", torch::nn::Linear(kWidth, kWidth / kHeads));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(kWidth / kHeads, kWidth));
};
TORCH_MODULE(InterpretableAttention);

}  // namespace hearth::workloads::tft
