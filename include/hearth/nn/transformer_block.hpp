#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/fused_ffn.hpp>
#include <hearth/nn/sparse_attention.hpp>
#include <hearth/ops/norm.hpp>

namespace hearth::nn {

/// `SparseAttentionOptions` and `FusedFFNOptions` describe the options that they share with this.
struct TransformerBlockOptions {
  TransformerBlockOptions(int64_t embed_dim, int64_t heads, int64_t hidden_dim)
      : embed_dim_(embed_dim), heads_(heads), hidden_dim_(hidden_dim) {}

  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, heads);
  TORCH_ARG(int64_t, hidden_dim);
  TORCH_ARG(std::optional<int64_t>, key_heads) = std::nullopt;
  /// On the attention's probabilities and on the output of both branches, in training.
  TORCH_ARG(double, dropout) = 0.0;
  TORCH_ARG(bool, rotary) = false;
  TORCH_ARG(double, rotary_base) = 10000.0;
  TORCH_ARG(Activation, activation) = Activation::SiLU;
  /// Of every projection, unless `qkv_bias` or `out_bias` says otherwise.
  TORCH_ARG(bool, bias) = false;
  TORCH_ARG(double, eps) = 1e-6;
  TORCH_ARG(bool, recompute) = false;
  TORCH_ARG(RotaryPairs, rotary_pairs) = RotaryPairs::Neighbors;
  TORCH_ARG(std::optional<Llama3Scaling>, rotary_scaling) = std::nullopt;
  TORCH_ARG(std::optional<int64_t>, head_size) = std::nullopt;
  /// Of the queries, keys and values. By default as `bias`.
  TORCH_ARG(std::optional<bool>, qkv_bias) = std::nullopt;
  /// Of the attention's output projection. By default as `bias`.
  TORCH_ARG(std::optional<bool>, out_bias) = std::nullopt;
  TORCH_ARG(bool, qk_norm) = false;
  /// On the attention's probabilities, in place of `dropout`.
  TORCH_ARG(std::optional<double>, attention_dropout) = std::nullopt;
  TORCH_ARG(bool, initialize) = true;
};

/// A pre-norm block: `x += attention(rms_norm(x))`, then `x += ffn(rms_norm(x))`.
class HEARTH_API TransformerBlockImpl : public torch::nn::Cloneable<TransformerBlockImpl>,
                                        public Checkpointable {
 public:
  TransformerBlockImpl(int64_t embed_dim, int64_t heads, int64_t hidden_dim)
      : TransformerBlockImpl(TransformerBlockOptions(embed_dim, heads, hidden_dim)) {}

  explicit TransformerBlockImpl(const TransformerBlockOptions& block_options)
      : options(block_options) {
    TransformerBlockImpl::reset();
  }

  /// `x` and the result are [B, L, embed_dim]. The other arguments go to the attention.
  at::Tensor forward(const at::Tensor& x, const AttentionMask& mask = {},
                     const at::Tensor& bias = {}, const at::Tensor& positions = {}) {
    return checkpointed(&TransformerBlockImpl::run, x, mask, bias, positions);
  }

  /// For the tokens that follow those in `cache`. See `SparseAttentionImpl::forward_cached`.
  at::Tensor forward_cached(const at::Tensor& x, KVCache& cache,
                            const std::optional<AttentionMask>& mask = std::nullopt,
                            const at::Tensor& positions = {}) {
    const at::NoGradGuard no_grad;
    return add_branches(x, attention->forward_cached(normed(x), cache, mask, positions));
  }

  /// Freezes the block, and gives each projection that is a target a trainable adapter.
  void add_lora(const LoRAConfig& config) {
    hearth::detail::prepare_for_lora(*this, config);
    if (hearth::detail::adapts_any(config, hearth::detail::kAttentionProjections))
      attention->add_lora(config);
    if (hearth::detail::adapts_any(config, hearth::detail::kFFNProjections)) ffn->add_lora(config);
  }

  /// Adds the adapters to the weights, in float32 at least, removes them and unfreezes the block.
  void merge_lora() {
    hearth::detail::prepare_for_merge(*this);
    attention->merge_lora();
    ffn->merge_lora();
  }

  void reset() override {
    const TransformerBlockOptions& o = options;
    TORCH_CHECK(o.dropout() >= 0 && o.dropout() <= 1, "TransformerBlock: dropout is ", o.dropout(),
                "; expected a value from 0 to 1");
    attention = register_module(
        "attention", SparseAttention(SparseAttentionOptions(o.embed_dim(), o.heads())
                                         .dropout(o.attention_dropout().value_or(o.dropout()))
                                         .key_heads(o.key_heads())
                                         .head_size(o.head_size())
                                         .bias(o.qkv_bias().value_or(o.bias()))
                                         .out_bias(o.out_bias().value_or(o.bias()))
                                         .qk_norm(o.qk_norm())
                                         .eps(o.eps())
                                         .rotary(o.rotary())
                                         .rotary_base(o.rotary_base())
                                         .rotary_pairs(o.rotary_pairs())
                                         .rotary_scaling(o.rotary_scaling())
                                         .initialize(o.initialize())));
    // Dropout comes between the FFN and its residual, so with it the two cannot be fused.
    ffn = register_module("ffn", FusedFFN(FusedFFNOptions(o.embed_dim(), o.hidden_dim())
                                              .activation(o.activation())
                                              .eps(o.eps())
                                              .residual(o.dropout() == 0)
                                              .bias(o.bias())
                                              .recompute(o.recompute())
                                              .initialize(o.initialize())));
    norm_weight = register_parameter("norm_weight", torch::ones({o.embed_dim()}));
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::TransformerBlock";
  }

  TransformerBlockOptions options;
  at::Tensor norm_weight;  ///< Of the norm before the attention.
  SparseAttention attention{nullptr};
  FusedFFN ffn{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(AttentionMask())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})

 private:
  at::Tensor run(const at::Tensor& x, const AttentionMask& mask, const at::Tensor& bias,
                 const at::Tensor& positions) {
    return add_branches(x, attention(normed(x), mask, bias, positions));
  }

  [[nodiscard]] at::Tensor normed(const at::Tensor& x) const {
    return fused_rms_norm(x, norm_weight, options.eps());
  }

  at::Tensor add_branches(const at::Tensor& x, const at::Tensor& attended) {
    const at::Tensor y = x + drop(attended);
    return ffn->options.residual() ? ffn(y) : y + drop(ffn(y));
  }

  [[nodiscard]] at::Tensor drop(const at::Tensor& x) const {
    return options.dropout() == 0 ? x : at::dropout(x, options.dropout(), is_training());
  }
};

TORCH_MODULE(TransformerBlock);

}  // namespace hearth::nn
