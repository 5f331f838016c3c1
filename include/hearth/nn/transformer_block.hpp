#pragma once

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
  TORCH_ARG(bool, bias) = false;
  TORCH_ARG(double, eps) = 1e-6;
  TORCH_ARG(bool, recompute) = false;
};

/// A pre-norm block: `x += attention(rms_norm(x))`, then `x += ffn(rms_norm(x))`.
class TransformerBlockImpl : public torch::nn::Cloneable<TransformerBlockImpl>,
                             public Checkpointable {
 public:
  TransformerBlockImpl(int64_t embed_dim, int64_t heads, int64_t hidden_dim)
      : TransformerBlockImpl(TransformerBlockOptions(embed_dim, heads, hidden_dim)) {}

  explicit TransformerBlockImpl(const TransformerBlockOptions& block_options)
      : options(block_options) {
    TransformerBlockImpl::reset();
  }

  /// `x` and the result are [B, L, embed_dim]. `bias` is added to the attention's scores.
  at::Tensor forward(const at::Tensor& x, const AttentionMask& mask = {},
                     const at::Tensor& bias = {}) {
    return checkpointed(&TransformerBlockImpl::run, x, mask, bias);
  }

  void reset() override {
    const TransformerBlockOptions& o = options;
    attention = register_module(
        "attention", SparseAttention(SparseAttentionOptions(o.embed_dim(), o.heads(), o.dropout())
                                         .key_heads(o.key_heads())
                                         .bias(o.bias())
                                         .rotary(o.rotary())
                                         .rotary_base(o.rotary_base())));
    // Dropout comes between the FFN and its residual, so with it the two cannot be fused.
    ffn = register_module("ffn", FusedFFN(FusedFFNOptions(o.embed_dim(), o.hidden_dim())
                                              .activation(o.activation())
                                              .eps(o.eps())
                                              .residual(o.dropout() == 0)
                                              .bias(o.bias())
                                              .recompute(o.recompute())));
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
                           {2, torch::nn::AnyValue(at::Tensor())})

 private:
  at::Tensor run(const at::Tensor& x, const AttentionMask& mask, const at::Tensor& bias) {
    const at::Tensor y =
        x + drop(attention(fused_rms_norm(x, norm_weight, options.eps()), mask, bias));
    return ffn->options.residual() ? ffn(y) : y + drop(ffn(y));
  }

  [[nodiscard]] at::Tensor drop(const at::Tensor& x) const {
    return at::dropout(x, options.dropout(), is_training());
  }
};

TORCH_MODULE(TransformerBlock);

}  // namespace hearth::nn
