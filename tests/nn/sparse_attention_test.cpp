#include <hearth/nn/sparse_attention.hpp>
#include <torch/nn/modules/activation.h>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

using nn::SparseAttention;
using nn::SparseAttentionOptions;

TEST(SparseAttention, EqualsMultiheadAttention) {
  SparseAttention ours(24, 3);
  torch::nn::MultiheadAttention theirs(24, 3);
  theirs->in_proj_weight = ours->in_proj->weight;
  theirs->in_proj_bias = ours->in_proj->bias;
  theirs->out_proj = ours->out_proj;
  const Tensor x = at::randn({2, 70, 24});
  for (const Tensor& context : {x, at::randn({2, 90, 24})}) {
    const Tensor keep = at::rand({70, context.size(1)}).lt(0.6);
    const Tensor keys = context.transpose(0, 1);
    const Tensor expected = std::get<0>(
        theirs(x.transpose(0, 1), keys, keys, Tensor(), false, keep.to(at::kFloat).log()));
    const Tensor actual =
        context.is_same(x) ? ours(x, keep) : ours->forward_cross(x, context, keep);
    expect_all_close(with_gradients({actual}, ours->parameters()),
                     with_gradients({expected.transpose(0, 1)}, ours->parameters()), 2e-5);
  }
}

TEST(SparseAttention, RotaryTurnsNeighborsByTheirPosition) {
  SparseAttention layer(SparseAttentionOptions(4, 1).rotary(true).rotary_base(100).bias(false));
  layer->in_proj->weight.detach().copy_(at::eye(4).repeat({3, 1}));
  nn::KVCache cache;
  const Tensor x = torch::tensor({1.0, 0.0, 0.0, 2.0}).view({1, 1, 4});
  layer->forward_cached(x, cache, {}, torch::tensor({3}));
  const Tensor nothing = at::empty({1, 1, 0, 4});
  EXPECT_TRUE(
      close(cache.append(nothing, nothing).first.flatten(),
            torch::tensor({std::cos(3.0), std::sin(3.0), -2 * std::sin(0.3), 2 * std::cos(0.3)})));
}

TEST(SparseAttention, PositionsStandForTheTokensBetween) {
  SparseAttention layer(SparseAttentionOptions(10, 3).head_size(8).rotary(true).qk_norm(true));
  const Tensor x = at::randn({2, 9, 10});
  const Tensor kept = torch::tensor({0, 1, 5, 8});
  const Tensor keep = at::zeros({9, 9}, at::kBool).index_fill_(1, kept, true);
  EXPECT_TRUE(close(layer(x.index_select(1, kept), AttentionMask(), Tensor(), kept),
                    layer(x, keep).index_select(1, kept)));
  EXPECT_TRUE(close(layer->forward_cross(x.slice(1, 6), x), layer(x).slice(1, 6)));
  EXPECT_ERROR(SparseAttention(10, 2)(x, AttentionMask(), Tensor(), at::arange(9)),
               "the option rotary is off");
}

TEST(SparseAttention, DecodingTheLastTokensEqualsTheWholePass) {
  SparseAttention layer(SparseAttentionOptions(32, 4).key_heads(2).rotary(true).bias(false));
  const Tensor x = at::randn({2, 80, 32});
  const AttentionMask mask = AttentionMask::window(30, 0);
  const Tensor whole = layer(x, mask).slice(1, 75);
  EXPECT_TRUE(close(layer->forward_cross(x.slice(1, 75), x, mask), whole));
  // Only distances count, so dropping tokens that lie outside the window changes nothing.
  EXPECT_TRUE(close(layer(x.slice(1, 40), mask).slice(1, 35), whole));
  layer->options.rotary(false);
  EXPECT_FALSE(close(layer(x, mask).slice(1, 75), whole, 1e-4));
}

TEST(SparseAttention, TheKernelReadsAndWritesTheProjectionsLayout) {
  const auto parts = at::randn({2, 70, 3, 4, 8}).unbind(2);
  const Tensor out = sparse_attention(parts[0].transpose(1, 2), parts[1].transpose(1, 2),
                                      parts[2].transpose(1, 2));
  EXPECT_TRUE(out.transpose(1, 2).is_contiguous());
}

TEST(SparseAttention, DropsOnlyInTrainingAndChecksItsOptions) {
  SparseAttention layer(16, 2, 0.5);
  const Tensor x = at::randn({1, 9, 16});
  EXPECT_FALSE(close(layer(x), layer(x)));
  layer->eval();
  EXPECT_TRUE(close(layer(x), layer(x), 0));
  EXPECT_ERROR(layer(x[0]), "x has shape [9, 16]; expected [batch, length, 16]");
  EXPECT_ERROR(SparseAttention(10, 3),
               "embed_dim is 10; expected a positive multiple of the 3 heads");
  EXPECT_ERROR(SparseAttention(SparseAttentionOptions(12, 4).key_heads(3)), "key_heads is 3");
  EXPECT_ERROR(SparseAttention(SparseAttentionOptions(12, 4).rotary(true)), "an even head size");
}

}  // namespace
}  // namespace hearth::testing
