#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/fused_ffn.hpp>
#include <hearth/nn/sparse_attention.hpp>
#include <hearth/ops/norm.hpp>

namespace hearth::nn {

/// The options of `TransformerBlock`, which hands most of them to its `SparseAttention` and its
/// `FusedFFN`.
struct TransformerBlockOptions {
  /// Takes the three sizes that have no default.
  TransformerBlockOptions(int64_t embed_dim, int64_t heads, int64_t hidden_dim)
      : embed_dim_(embed_dim), heads_(heads), hidden_dim_(hidden_dim) {}

  /// The width of each token in the input and in the result.
  TORCH_ARG(int64_t, embed_dim);
  /// The number of query heads. It must divide `embed_dim` unless `head_size` is set.
  TORCH_ARG(int64_t, heads);
  /// The width of the feed-forward network's gate, and of its up projection.
  TORCH_ARG(int64_t, hidden_dim);
  /// The number of heads of keys and values, which divides `heads`. By default there are as many.
  TORCH_ARG(std::optional<int64_t>, key_heads) = std::nullopt;
  /// The share that is dropped in training, of the attention's probabilities and of the output of
  /// both branches.
  TORCH_ARG(double, dropout) = 0.0;
  /// Whether queries and keys get rotary position embedding. The head size must then be even.
  TORCH_ARG(bool, rotary) = false;
  /// The base of the rotary frequencies, as in `RotaryOptions::base`.
  TORCH_ARG(double, rotary_base) = 10000.0;
  /// The function that the feed-forward network applies to its gate.
  TORCH_ARG(Activation, activation) = Activation::SiLU;
  /// Whether every projection has a bias, unless `qkv_bias` or `out_bias` says otherwise.
  TORCH_ARG(bool, bias) = false;
  /// Each of the block's norms adds this to the mean square.
  TORCH_ARG(double, eps) = 1e-6;
  /// Whether the feed-forward network saves only its input, and repeats its first product in
  /// backward.
  TORCH_ARG(bool, recompute) = false;
  /// Which channels of a head turn together. Weights from Hugging Face need `Halves`.
  TORCH_ARG(RotaryPairs, rotary_pairs) = RotaryPairs::Neighbors;
  /// If set, it lowers the low rotary frequencies, as Llama 3 does.
  TORCH_ARG(std::optional<Llama3Scaling>, rotary_scaling) = std::nullopt;
  /// The channels of a head. By default there are `embed_dim / heads`.
  TORCH_ARG(std::optional<int64_t>, head_size) = std::nullopt;
  /// Whether queries, keys and values have biases. By default it follows `bias`.
  TORCH_ARG(std::optional<bool>, qkv_bias) = std::nullopt;
  /// Whether the attention's output projection has a bias. By default it follows `bias`.
  TORCH_ARG(std::optional<bool>, out_bias) = std::nullopt;
  /// Whether each head's query and key go through an RMSNorm, before rotary embedding.
  TORCH_ARG(bool, qk_norm) = false;
  /// If set, it takes the place of `dropout` for the attention's probabilities.
  TORCH_ARG(std::optional<double>, attention_dropout) = std::nullopt;
  /// Without it the projections hold arbitrary values, which saves time if you load them next.
  TORCH_ARG(bool, initialize) = true;
};

/// A pre-norm block: `x += attention(rms_norm(x))`, then `x += ffn(rms_norm(x))`.
class HEARTH_API TransformerBlockImpl : public torch::nn::Cloneable<TransformerBlockImpl>,
                                        public Checkpointable {
 public:
  /// Makes a block with the default options.
  TransformerBlockImpl(int64_t embed_dim, int64_t heads, int64_t hidden_dim)
      : TransformerBlockImpl(TransformerBlockOptions(embed_dim, heads, hidden_dim)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit TransformerBlockImpl(const TransformerBlockOptions& block_options)
      : options(block_options) {
    TransformerBlockImpl::reset();
  }

  /// `x` and the result are [B, L, embed_dim]. The other arguments go to the attention.
  at::Tensor forward(const at::Tensor& x, const AttentionMask& mask = {},
                     const at::Tensor& bias = {}, const at::Tensor& positions = {}) {
    return checkpointed(&TransformerBlockImpl::run, x, mask, bias, positions);
  }

  /// Runs the block for the tokens that follow those in `cache`. See
  /// `SparseAttentionImpl::forward_cached`.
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

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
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

  /// Writes the block's name, as `stream << module` shows it before the two layers.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::TransformerBlock";
  }

  /// The options that the block was made with. Its two layers have their own copies.
  TransformerBlockOptions options;
  at::Tensor norm_weight;  ///< The weight of the norm before the attention: [embed_dim].
  SparseAttention attention{nullptr};  ///< The first branch, which takes the normed input.
  FusedFFN ffn{nullptr};               ///< The second branch, which holds its own norm.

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

/// Holds a shared `TransformerBlockImpl`, and takes the arguments of its constructors.
TORCH_MODULE(TransformerBlock);

}  // namespace hearth::nn
