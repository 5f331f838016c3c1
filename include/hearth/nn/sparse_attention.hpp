#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/projection.hpp>
#include <hearth/nn/kv_cache.hpp>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/norm.hpp>
#include <hearth/ops/rotary.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// The options of `SparseAttention`.
struct SparseAttentionOptions {
  /// Takes the two sizes that have no default, and the dropout.
  SparseAttentionOptions(int64_t embed_dim, int64_t heads, double dropout = 0.0)
      : embed_dim_(embed_dim), heads_(heads), dropout_(dropout) {}

  /// The width of each token in the input and in the result.
  TORCH_ARG(int64_t, embed_dim);
  /// The number of query heads. It must divide `embed_dim` unless `head_size` is set.
  TORCH_ARG(int64_t, heads);
  /// The share of the probabilities that is dropped in training, from 0 to 1.
  TORCH_ARG(double, dropout);
  /// The number of heads of keys and values, which divides `heads`. By default there are as many.
  TORCH_ARG(std::optional<int64_t>, key_heads) = std::nullopt;
  /// Whether both projections have a bias, unless `out_bias` says otherwise.
  TORCH_ARG(bool, bias) = true;
  /// Whether queries and keys get rotary position embedding. The head size must then be even.
  TORCH_ARG(bool, rotary) = false;
  /// The base of the rotary frequencies, as in `RotaryOptions::base`.
  TORCH_ARG(double, rotary_base) = 10000.0;
  /// Which channels of a head turn together. Weights from Hugging Face need `Halves`.
  TORCH_ARG(RotaryPairs, rotary_pairs) = RotaryPairs::Neighbors;
  /// If set, it lowers the low rotary frequencies, as Llama 3 does.
  TORCH_ARG(std::optional<Llama3Scaling>, rotary_scaling) = std::nullopt;
  /// The channels of a head. By default there are `embed_dim / heads`.
  TORCH_ARG(std::optional<int64_t>, head_size) = std::nullopt;
  /// Whether the attention's output projection has a bias. By default it follows `bias`.
  TORCH_ARG(std::optional<bool>, out_bias) = std::nullopt;
  /// Whether each head's query and key go through an RMSNorm, before rotary embedding.
  TORCH_ARG(bool, qk_norm) = false;
  /// The norms of `qk_norm` add this to the mean square.
  TORCH_ARG(double, eps) = 1e-6;
  /// Without it the projections hold arbitrary values, which saves time if you load them next.
  TORCH_ARG(bool, initialize) = true;
};

/// Multi-head attention on `sparse_attention`, for input of shape [B, L, embed_dim].
///
/// One product makes queries, keys and values, in the row order of
/// `torch::nn::MultiheadAttention`'s `in_proj_weight`, and the kernel reads them where they lie.
/// Note that in a bool mask true keeps, which is the opposite of that module.
class HEARTH_API SparseAttentionImpl : public torch::nn::Cloneable<SparseAttentionImpl>,
                                       public Checkpointable {
 public:
  /// Makes a layer whose other options have their defaults.
  SparseAttentionImpl(int64_t embed_dim, int64_t heads, double dropout = 0.0)
      : SparseAttentionImpl(SparseAttentionOptions(embed_dim, heads, dropout)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit SparseAttentionImpl(const SparseAttentionOptions& layer_options)
      : options(layer_options) {
    SparseAttentionImpl::reset();
  }

  /// Self-attention. `mask` may be a plain bool tensor, which is planned on every call. `bias` is
  /// added to the scores, and broadcasts to [B, heads, L, L]. `positions` are those of rotary
  /// embedding: int64, [L] or [B, L], and by default 0, 1, 2 and so on.
  at::Tensor forward(const at::Tensor& x, const AttentionMask& mask = {},
                     const at::Tensor& bias = {}, const at::Tensor& positions = {}) {
    return checkpointed(&SparseAttentionImpl::attend_to_self, x, mask, bias, positions);
  }

  /// Causal self-attention for the tokens that follow those in `cache`, to which it adds them. It
  /// keeps to the cache's window, and records no gradients. A `mask` takes the place of that rule,
  /// over the keys that `KVCache::append` returns. `positions` by default go on from the cache's.
  at::Tensor forward_cached(const at::Tensor& x, KVCache& cache,
                            const std::optional<AttentionMask>& mask = std::nullopt,
                            const at::Tensor& positions = {}) {
    const at::NoGradGuard no_grad;
    const auto [q, k, v] = project_self(x, positions, positions.defined() ? 0 : cache.length());
    const auto [keys, values] = cache.append(k, v);
    return attend(q, keys, values, mask ? *mask : cached_mask(x.size(1), cache), {});
  }

  /// Cross-attention: queries from `x`, and keys and values from `context` [B, Lk, embed_dim]. For
  /// rotary embedding, the last query is at the last key.
  at::Tensor forward_cross(const at::Tensor& x, const at::Tensor& context,
                           const AttentionMask& mask = {}, const at::Tensor& bias = {}) {
    return checkpointed(&SparseAttentionImpl::attend_to_context, x, context, mask, bias);
  }

  /// Freezes the layer, and adapts those of q_proj, k_proj, v_proj and o_proj that are targets.
  void add_lora(const LoRAConfig& config) {
    hearth::detail::prepare_for_lora(*this, config, hearth::detail::kAttentionProjections);
    lora_config_ = config;
    attach_adapters();
  }

  /// Adds the adapters to the weights, in float32 at least, removes them and unfreezes the layer.
  void merge_lora() {
    hearth::detail::prepare_for_merge(*this);
    hearth::detail::merge_lora(*this, "in_lora", in_proj, in_lora);
    hearth::detail::merge_lora(*this, "out_lora", out_proj, out_lora);
    lora_config_.reset();
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    const int64_t width = options.embed_dim();
    TORCH_CHECK(
        width > 0 && options.heads() > 0 && (options.head_size() || width % options.heads() == 0),
        "SparseAttention: embed_dim is ", width, "; expected a positive multiple of the ",
        options.heads(), " heads");
    TORCH_CHECK(head_size() > 0, "SparseAttention: head_size is ", head_size(),
                "; expected at least 1");
    TORCH_CHECK(key_heads() > 0 && options.heads() % key_heads() == 0,
                "SparseAttention: key_heads is ", key_heads(), "; expected a divisor of the ",
                options.heads(), " heads");
    TORCH_CHECK(!options.rotary() || head_size() % 2 == 0,
                "SparseAttention: rotary embedding needs an even head size, not ", head_size());
    TORCH_CHECK(options.dropout() >= 0 && options.dropout() <= 1, "SparseAttention: dropout is ",
                options.dropout(), "; expected a value from 0 to 1");
    using hearth::detail::make_projection;
    const bool out_bias = options.out_bias().value_or(options.bias());
    in_proj = register_module("in_proj", make_projection(width, query_width() + 2 * key_width(),
                                                         options.bias(), options.initialize()));
    out_proj = register_module(
        "out_proj", make_projection(query_width(), width, out_bias, options.initialize()));
    if (options.qk_norm()) {
      q_norm_weight = register_parameter("q_norm_weight", torch::ones({head_size()}));
      k_norm_weight = register_parameter("k_norm_weight", torch::ones({head_size()}));
    }
    attach_adapters();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::SparseAttention(" << options.embed_dim() << ", heads=" << options.heads()
           << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  SparseAttentionOptions options;
  /// It holds the rows of the queries, the keys and the values, in that order.
  torch::nn::Linear in_proj{nullptr};
  torch::nn::Linear out_proj{nullptr};  ///< It projects the joined heads back to `embed_dim`.
  /// The weight of the queries' norm: [head size]. It is undefined without `qk_norm`.
  at::Tensor q_norm_weight;
  /// The weight of the keys' norm: [head size]. It is undefined without `qk_norm`.
  at::Tensor k_norm_weight;
  /// The adapters of `in_proj`. It is empty unless `add_lora` targets that.
  LoRA in_lora{nullptr};
  /// The adapter of `out_proj`. It is empty unless `add_lora` targets that.
  LoRA out_lora{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(AttentionMask())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})

 private:
  /// Each is [B, its heads, L, head size].
  struct Projected {
    at::Tensor q, k, v;
  };

  [[nodiscard]] int64_t head_size() const {
    return options.head_size().value_or(options.embed_dim() / options.heads());
  }
  [[nodiscard]] int64_t key_heads() const { return options.key_heads().value_or(options.heads()); }
  [[nodiscard]] int64_t query_width() const { return options.heads() * head_size(); }
  [[nodiscard]] int64_t key_width() const { return key_heads() * head_size(); }

  void attach_adapters() {
    using hearth::detail::attach_lora;
    in_lora =
        attach_lora(*this, "in_lora", in_proj,
                    {{"q_proj", query_width()}, {"k_proj", key_width()}, {"v_proj", key_width()}},
                    lora_config_);
    out_lora =
        attach_lora(*this, "out_lora", out_proj, {{"o_proj", options.embed_dim()}}, lora_config_);
  }

  /// A single token sees every key that the cache returns.
  static AttentionMask cached_mask(int64_t tokens, const KVCache& cache) {
    if (tokens == 1) return {};
    return cache.window() ? AttentionMask::window(*cache.window() - 1, 0) : AttentionMask::causal();
  }

  void check_input(const char* name, const at::Tensor& x) const {
    TORCH_CHECK(x.defined(), "SparseAttention: ", name, " is undefined");
    TORCH_CHECK(x.dim() == 3 && x.size(2) == options.embed_dim(), "SparseAttention: ", name,
                " has shape ", x.sizes(), "; expected [batch, length, ", options.embed_dim(), "]");
  }

  [[nodiscard]] at::Tensor split_heads(const at::Tensor& x) const {
    return x.unflatten(2, {x.size(2) / head_size(), head_size()});
  }

  /// Turns the first `heads` heads of `x` [B, L, all heads, head size].
  [[nodiscard]] at::Tensor rotated(const at::Tensor& x, int64_t heads, const at::Tensor& positions,
                                   int64_t offset) const {
    if (!options.rotary()) return x;
    return rotary_embedding(x, options.rotary_pairs(),
                            {.base = options.rotary_base(),
                             .scaling = options.rotary_scaling(),
                             .positions = positions,
                             .offset = offset,
                             .heads = heads});
  }

  /// Queries or keys on their own, from [B, L, heads, head size] to what `attend` takes.
  [[nodiscard]] at::Tensor normed_and_rotated(const at::Tensor& x, const at::Tensor& norm_weight,
                                              const at::Tensor& positions, int64_t offset) const {
    const at::Tensor normed = options.qk_norm() ? fused_rms_norm(x, norm_weight, options.eps()) : x;
    return rotated(normed, x.size(2), positions, offset).transpose(1, 2);
  }

  Projected project_self(const at::Tensor& x, const at::Tensor& positions, int64_t offset) {
    check_input("x", x);
    TORCH_CHECK(options.rotary() || !positions.defined(),
                "SparseAttention: positions are given, but the option rotary is off");
    const at::Tensor packed = split_heads(hearth::detail::project(x, in_proj, in_lora));
    const std::array heads{options.heads(), key_heads(), key_heads()};
    if (options.qk_norm()) {
      const auto parts = packed.split_with_sizes(heads, 2);
      return {normed_and_rotated(parts[0], q_norm_weight, positions, offset),
              normed_and_rotated(parts[1], k_norm_weight, positions, offset),
              parts[2].transpose(1, 2)};
    }
    // The values are copied along, so that backward keeps nothing of the unrotated tensor.
    const auto parts = rotated(packed, options.heads() + key_heads(), positions, offset)
                           .split_with_sizes(heads, 2);
    return {parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2)};
  }

  /// The channels from `first` on of the input projection, in heads.
  at::Tensor project_part(const at::Tensor& x, int64_t first, int64_t count) {
    const at::Tensor& weight = in_proj->weight;
    if (in_lora) return split_heads(in_lora(x, weight, in_proj->bias).narrow(2, first, count));
    const at::Tensor bias = options.bias() ? in_proj->bias.narrow(0, first, count) : at::Tensor();
    return split_heads(mixed_linear(x, weight.narrow(0, first, count), bias));
  }

  at::Tensor attend_to_self(const at::Tensor& x, const AttentionMask& mask, const at::Tensor& bias,
                            const at::Tensor& positions) {
    const auto [q, k, v] = project_self(x, positions, 0);
    return attend(q, k, v, mask, bias);
  }

  at::Tensor attend_to_context(const at::Tensor& x, const at::Tensor& context,
                               const AttentionMask& mask, const at::Tensor& bias) {
    check_input("x", x);
    check_input("context", context);
    const at::Tensor q = project_part(x, 0, query_width());
    const auto kv = project_part(context, query_width(), 2 * key_width()).chunk(2, 2);
    // Only distances count, so the shorter of the two starts later.
    const int64_t lead = context.size(1) - x.size(1);
    return attend(normed_and_rotated(q, q_norm_weight, {}, std::max<int64_t>(lead, 0)),
                  normed_and_rotated(kv[0], k_norm_weight, {}, std::max<int64_t>(-lead, 0)),
                  kv[1].transpose(1, 2), mask, bias);
  }

  /// Takes [B, heads, L, head size].
  at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const AttentionMask& mask, const at::Tensor& bias) {
    const at::Tensor out = sparse_attention(
        q, k, v, mask, {.bias = bias, .dropout_p = is_training() ? options.dropout() : 0.0});
    return hearth::detail::project(out.transpose(1, 2).flatten(2), out_proj, out_lora);
  }

  std::optional<LoRAConfig> lora_config_;
};

/// Holds a shared `SparseAttentionImpl`, and takes the arguments of its constructors.
TORCH_MODULE(SparseAttention);

}  // namespace hearth::nn
