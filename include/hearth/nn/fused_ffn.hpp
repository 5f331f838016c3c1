#pragma once

#include <ATen/autocast_mode.h>
#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/projection.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/norm.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// The options of `FusedFFN`.
struct FusedFFNOptions {
  /// Takes the two widths that have no default.
  FusedFFNOptions(int64_t embed_dim, int64_t hidden_dim)
      : embed_dim_(embed_dim), hidden_dim_(hidden_dim) {}

  /// The width of each token in the input and in the result.
  TORCH_ARG(int64_t, embed_dim);
  /// The width of the feed-forward network's gate, and of its up projection.
  TORCH_ARG(int64_t, hidden_dim);
  /// The function that the feed-forward network applies to its gate.
  TORCH_ARG(Activation, activation) = Activation::SiLU;
  /// Whether the input first goes through an RMSNorm with a learned weight.
  TORCH_ARG(bool, norm) = true;
  /// The norm adds this to the mean square.
  TORCH_ARG(double, eps) = 1e-6;
  /// Adds the input to the output.
  TORCH_ARG(bool, residual) = true;
  /// Whether the gate, up and down projections have biases.
  TORCH_ARG(bool, bias) = false;
  /// Saves only the input for backward, as checkpointing does too.
  TORCH_ARG(bool, recompute) = false;
  /// Takes [N, embed_dim, ...], such as images, and not [..., embed_dim].
  TORCH_ARG(bool, channels_first) = false;
  /// How a GPU makes the gate and up products. It applies only where `gated_ffn` runs.
  TORCH_ARG(FFNGemm, gemm) = FFNGemm::Auto;
  /// Without it the projections hold arbitrary values, which saves time if you load them next.
  TORCH_ARG(bool, initialize) = true;
};

/// A pre-norm gated feed-forward layer on `gated_ffn`. With adapters, or with half-precision
/// weights beside float32 input, it is made of `mixed_linear` and `gated_activation`.
class HEARTH_API FusedFFNImpl : public torch::nn::Cloneable<FusedFFNImpl>, public Checkpointable {
 public:
  /// Makes a layer with the default options.
  FusedFFNImpl(int64_t embed_dim, int64_t hidden_dim)
      : FusedFFNImpl(FusedFFNOptions(embed_dim, hidden_dim)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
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
    const at::Tensor out = run(first ? x.movedim(1, -1) : x);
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

  /// Freezes the layer, and adapts those of gate_proj, up_proj and down_proj that are targets.
  void add_lora(const LoRAConfig& config) {
    hearth::detail::prepare_for_lora(*this, config, hearth::detail::kFFNProjections);
    lora_config_ = config;
    attach_adapters();
  }

  /// Adds the adapters to the weights, in float32 at least, removes them and unfreezes the layer.
  void merge_lora() {
    hearth::detail::prepare_for_merge(*this);
    hearth::detail::merge_lora(*this, "gate_up_lora", gate_up, gate_up_lora);
    hearth::detail::merge_lora(*this, "down_lora", down, down_lora);
    lora_config_.reset();
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    const int64_t width = options.embed_dim();
    const int64_t hidden = options.hidden_dim();
    TORCH_CHECK(width > 0 && hidden > 0, "FusedFFN: embed_dim is ", width, " and hidden_dim is ",
                hidden, "; expected at least 1 each");
    if (options.norm()) norm_weight = register_parameter("norm_weight", torch::ones({width}));
    using hearth::detail::make_projection;
    gate_up = register_module(
        "gate_up", make_projection(width, 2 * hidden, options.bias(), options.initialize()));
    down = register_module("down",
                           make_projection(hidden, width, options.bias(), options.initialize()));
    attach_adapters();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::FusedFFN(" << options.embed_dim() << ", " << options.hidden_dim() << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  FusedFFNOptions options;
  at::Tensor norm_weight;  ///< The norm's weight: [embed_dim]. It is undefined without `norm`.
  torch::nn::Linear gate_up{nullptr};  ///< It holds the gate's rows, and then the up projection's.
  torch::nn::Linear down{nullptr};     ///< It projects from `hidden_dim` back to `embed_dim`.
  /// The adapters of `gate_up`. It is empty unless `add_lora` targets that.
  LoRA gate_up_lora{nullptr};
  LoRA down_lora{nullptr};  ///< The adapter of `down`. It is empty unless `add_lora` targets that.

 private:
  void attach_adapters() {
    using hearth::detail::attach_lora;
    const int64_t hidden = options.hidden_dim();
    gate_up_lora = attach_lora(*this, "gate_up_lora", gate_up,
                               {{"gate_proj", hidden}, {"up_proj", hidden}}, lora_config_);
    down_lora =
        attach_lora(*this, "down_lora", down, {{"down_proj", options.embed_dim()}}, lora_config_);
  }

  [[nodiscard]] bool can_fuse(const at::Tensor& x) const {
    if (gate_up_lora || down_lora) return false;
    const bool mixed = x.scalar_type() == at::kFloat && gate_up->weight.element_size() == 2;
    return !mixed || at::autocast::is_autocast_enabled(x.device().type());
  }

  at::Tensor run(const at::Tensor& x) {
    const bool recompute = options.recompute() || checkpointing();
    if (can_fuse(x)) {
      return gated_ffn(x, gate_up->weight, down->weight,
                       {norm_weight, options.residual(), options.activation(), options.eps(),
                        recompute, gate_up->bias, down->bias, options.gemm()});
    }
    if (!recompute) return run_unfused(x);
    return hearth::detail::recomputed_in(
        *this, [this](const at::Tensor& input) { return run_unfused(input); }, x);
  }

  at::Tensor run_unfused(const at::Tensor& x) {
    using hearth::detail::project;
    const at::Tensor normed = options.norm() ? fused_rms_norm(x, norm_weight, options.eps()) : x;
    const at::Tensor hidden =
        gated_activation(project(normed, gate_up, gate_up_lora), options.activation());
    const at::Tensor out = project(hidden, down, down_lora);
    return options.residual() ? x + out : out;
  }

  std::optional<LoRAConfig> lora_config_;
};

/// Holds a shared `FusedFFNImpl`, and takes the arguments of its constructors.
TORCH_MODULE(FusedFFN);

}  // namespace hearth::nn
