#pragma once

#include <hearth/nn/detail/rotary.hpp>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

struct SparseAttentionOptions {
  SparseAttentionOptions(int64_t embed_dim, int64_t heads, double dropout = 0.0)
      : embed_dim_(embed_dim), heads_(heads), dropout_(dropout) {}

  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, heads);
  /// On the probabilities, in training.
  TORCH_ARG(double, dropout);
  /// Heads of keys and values, a divisor of `heads`. By default as many.
  TORCH_ARG(std::optional<int64_t>, key_heads) = std::nullopt;
  /// Of both projections.
  TORCH_ARG(bool, bias) = true;
  /// Rotary embedding of queries and keys, on pairs of neighbouring channels.
  TORCH_ARG(bool, rotary) = false;
  TORCH_ARG(double, rotary_base) = 10000.0;
};

/// Multi-head attention on `sparse_attention`, for input of shape [B, L, embed_dim].
///
/// One product makes queries, keys and values, in the row order of
/// `torch::nn::MultiheadAttention`'s `in_proj_weight`, and the kernel reads them where they lie.
/// Note that in a bool mask true keeps, which is the opposite of that module.
class SparseAttentionImpl : public torch::nn::Cloneable<SparseAttentionImpl>,
                            public Checkpointable {
 public:
  SparseAttentionImpl(int64_t embed_dim, int64_t heads, double dropout = 0.0)
      : SparseAttentionImpl(SparseAttentionOptions(embed_dim, heads, dropout)) {}

  explicit SparseAttentionImpl(const SparseAttentionOptions& layer_options)
      : options(layer_options) {
    SparseAttentionImpl::reset();
  }

  /// Self-attention. `mask` may be a plain bool tensor, which is planned on every call. `bias` is
  /// added to the scores, and broadcasts to [B, heads, L, L].
  at::Tensor forward(const at::Tensor& x, const AttentionMask& mask = {},
                     const at::Tensor& bias = {}) {
    return checkpointed(&SparseAttentionImpl::attend_to_self, x, mask, bias);
  }

  /// Cross-attention: queries from `x`, and keys and values from `context` [B, Lk, embed_dim]. For
  /// rotary embedding, the last query is at the last key.
  at::Tensor forward_cross(const at::Tensor& x, const at::Tensor& context,
                           const AttentionMask& mask = {}, const at::Tensor& bias = {}) {
    return checkpointed(&SparseAttentionImpl::attend_to_context, x, context, mask, bias);
  }

  void reset() override {
    const int64_t width = options.embed_dim();
    TORCH_CHECK(width > 0 && options.heads() > 0 && width % options.heads() == 0,
                "SparseAttention: embed_dim is ", width, "; expected a positive multiple of the ",
                options.heads(), " heads");
    TORCH_CHECK(key_heads() > 0 && options.heads() % key_heads() == 0,
                "SparseAttention: key_heads is ", key_heads(), "; expected a divisor of the ",
                options.heads(), " heads");
    TORCH_CHECK(!options.rotary() || head_size() % 2 == 0,
                "SparseAttention: rotary embedding needs an even head size, not ", head_size());
    TORCH_CHECK(options.dropout() >= 0 && options.dropout() <= 1, "SparseAttention: dropout is ",
                options.dropout(), "; expected a value from 0 to 1");
    const auto projection = [&](const char* name, int64_t outputs) {
      return register_module(
          name, torch::nn::Linear(torch::nn::LinearOptions(width, outputs).bias(options.bias())));
    };
    in_proj = projection("in_proj", width + 2 * key_heads() * head_size());
    out_proj = projection("out_proj", width);
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::SparseAttention(" << options.embed_dim() << ", heads=" << options.heads()
           << ")";
  }

  SparseAttentionOptions options;
  torch::nn::Linear in_proj{nullptr};
  torch::nn::Linear out_proj{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(AttentionMask())},
                           {2, torch::nn::AnyValue(at::Tensor())})

 private:
  [[nodiscard]] int64_t head_size() const { return options.embed_dim() / options.heads(); }
  [[nodiscard]] int64_t key_heads() const { return options.key_heads().value_or(options.heads()); }

  void check_input(const char* name, const at::Tensor& x) const {
    TORCH_CHECK(x.defined(), "SparseAttention: ", name, " is undefined");
    TORCH_CHECK(x.dim() == 3 && x.size(2) == options.embed_dim(), "SparseAttention: ", name,
                " has shape ", x.sizes(), "; expected [batch, length, ", options.embed_dim(), "]");
  }

  [[nodiscard]] at::Tensor split_heads(const at::Tensor& x) const {
    return x.unflatten(2, {x.size(2) / head_size(), head_size()});
  }

  [[nodiscard]] at::Tensor rotated(const at::Tensor& x, int64_t first) const {
    return options.rotary() ? hearth::detail::rotate(x, first, options.rotary_base()) : x;
  }

  at::Tensor attend_to_self(const at::Tensor& x, const AttentionMask& mask,
                            const at::Tensor& bias) {
    check_input("x", x);
    const at::Tensor all = split_heads(in_proj(x));
    const int64_t heads = options.heads();
    if (!options.rotary()) {
      const auto parts = all.split_with_sizes({heads, key_heads(), key_heads()}, 2);
      return attend(parts[0], parts[1], parts[2], mask, bias);
    }
    const auto parts = all.split_with_sizes({heads + key_heads(), key_heads()}, 2);
    const auto turned = rotated(parts[0], 0).split_with_sizes({heads, key_heads()}, 2);
    return attend(turned[0], turned[1], parts[1], mask, bias);
  }

  at::Tensor attend_to_context(const at::Tensor& x, const at::Tensor& context,
                               const AttentionMask& mask, const at::Tensor& bias) {
    check_input("x", x);
    check_input("context", context);
    const std::array rows{options.embed_dim(), 2 * key_heads() * head_size()};
    const auto weights = in_proj->weight.split_with_sizes(rows);
    const auto biases =
        options.bias() ? in_proj->bias.split_with_sizes(rows) : std::vector<at::Tensor>(2);
    const at::Tensor q = split_heads(at::linear(x, weights[0], biases[0]));
    const auto kv = split_heads(at::linear(context, weights[1], biases[1])).chunk(2, 2);
    return attend(rotated(q, context.size(1) - x.size(1)), rotated(kv[0], 0), kv[1], mask, bias);
  }

  /// Takes [B, L, heads, head size].
  at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const AttentionMask& mask, const at::Tensor& bias) {
    const at::Tensor out =
        sparse_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask,
                         {.bias = bias, .dropout_p = is_training() ? options.dropout() : 0.0});
    return out_proj(out.transpose(1, 2).flatten(2));
  }
};

TORCH_MODULE(SparseAttention);

}  // namespace hearth::nn
