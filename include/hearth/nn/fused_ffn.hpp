#pragma once

#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/ffn.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

struct FusedFFNOptions {
  FusedFFNOptions(int64_t embed_dim, int64_t hidden_dim)
      : embed_dim_(embed_dim), hidden_dim_(hidden_dim) {}

  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, hidden_dim);
  TORCH_ARG(Activation, activation) = Activation::SiLU;
  /// An RMSNorm of the input.
  TORCH_ARG(bool, norm) = true;
  TORCH_ARG(double, eps) = 1e-6;
  /// Adds the input to the output.
  TORCH_ARG(bool, residual) = true;
  /// Of all three projections.
  TORCH_ARG(bool, bias) = false;
  /// Saves only the input for backward, as checkpointing does too.
  TORCH_ARG(bool, recompute) = false;
  /// Takes [N, embed_dim, ...], such as images, and not [..., embed_dim].
  TORCH_ARG(bool, channels_first) = false;
  TORCH_ARG(FFNGemm, gemm) = FFNGemm::Auto;
};

/// A pre-norm gated feed-forward layer on `gated_ffn`.
class FusedFFNImpl : public torch::nn::Cloneable<FusedFFNImpl>, public Checkpointable {
 public:
  FusedFFNImpl(int64_t embed_dim, int64_t hidden_dim)
      : FusedFFNImpl(FusedFFNOptions(embed_dim, hidden_dim)) {}

  explicit FusedFFNImpl(const FusedFFNOptions& layer_options) : options(layer_options) {
    FusedFFNImpl::reset();
  }

  /// The result has the shape of `x`, and for channels-first input its memory format.
  at::Tensor forward(const at::Tensor& x) {
    const bool first = options.channels_first();
    TORCH_CHECK(x.defined(), "FusedFFN: x is undefined");
    TORCH_CHECK(x.dim() > (first ? 1 : 0) && x.size(first ? 1 : -1) == options.embed_dim(),
                "FusedFFN: x has shape ", x.sizes(),
                first ? "; expected [N, " : "; expected [..., ", options.embed_dim(),
                first ? ", ...]" : "], or set the option channels_first");
    const at::Tensor out = gated_ffn(
        first ? x.movedim(1, -1) : x, gate_up->weight, down->weight,
        {norm_weight, options.residual(), options.activation(), options.eps(),
         options.recompute() || checkpointing(), gate_up->bias, down->bias, options.gemm()});
    return first ? out.movedim(-1, 1).contiguous(x.suggest_memory_format()) : out;
  }

  /// Fills `gate_up` from a model that keeps the two apart. The weights are [hidden_dim,
  /// embed_dim], or those of 1 x 1 convolutions. Give the biases if and only if the layer has them.
  void load_gate_and_up(const at::Tensor& gate_weight, const at::Tensor& up_weight,
                        const at::Tensor& gate_bias = {}, const at::Tensor& up_bias = {}) {
    const int64_t hidden = options.hidden_dim();
    for (const at::Tensor& weight : {gate_weight, up_weight}) {
      TORCH_CHECK(weight.dim() >= 2 && weight.size(0) == hidden &&
                      weight.size(1) == options.embed_dim() &&
                      weight.numel() == hidden * options.embed_dim(),
                  "FusedFFN: a weight has shape ", weight.sizes(), "; expected [", hidden, ", ",
                  options.embed_dim(), "]");
    }
    for (const at::Tensor& bias : {gate_bias, up_bias}) {
      TORCH_CHECK(options.bias() ? bias.defined() && bias.sizes() == at::IntArrayRef({hidden})
                                 : !bias.defined(),
                  "FusedFFN: expected ",
                  options.bias() ? c10::str("two biases of shape [", hidden, "]")
                                 : "no biases, since the layer has none");
    }
    const at::NoGradGuard no_grad;
    gate_up->weight.copy_(at::cat({gate_weight.flatten(1), up_weight.flatten(1)}));
    if (options.bias()) gate_up->bias.copy_(at::cat({gate_bias, up_bias}));
  }

  void reset() override {
    const int64_t width = options.embed_dim();
    const int64_t hidden = options.hidden_dim();
    TORCH_CHECK(width > 0 && hidden > 0, "FusedFFN: embed_dim is ", width, " and hidden_dim is ",
                hidden, "; expected at least 1 each");
    if (options.norm()) norm_weight = register_parameter("norm_weight", torch::ones({width}));
    gate_up = register_module(
        "gate_up",
        torch::nn::Linear(torch::nn::LinearOptions(width, 2 * hidden).bias(options.bias())));
    down = register_module(
        "down", torch::nn::Linear(torch::nn::LinearOptions(hidden, width).bias(options.bias())));
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::FusedFFN(" << options.embed_dim() << ", " << options.hidden_dim() << ")";
  }

  FusedFFNOptions options;
  at::Tensor norm_weight;
  torch::nn::Linear gate_up{nullptr};  ///< The gate's rows come first.
  torch::nn::Linear down{nullptr};
};

TORCH_MODULE(FusedFFN);

}  // namespace hearth::nn
