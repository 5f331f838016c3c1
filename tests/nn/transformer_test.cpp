// The block's agreement with plain PyTorch is in parity/test_ffn.py.
#include <hearth/nn/pointwise_conv.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <hearth/runtime/autocast.hpp>
#include <torch/nn/modules/container/sequential.h>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

constexpr std::array kFormats{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast};

TEST(PointwiseConv, EqualsConv2dInBothLayouts) {
  for (const auto format : kFormats) {
    for (const bool bias : {true, false}) {
      nn::PointwiseConv conv(nn::PointwiseConvOptions(5, 7).bias(bias));
      const Tensor x = at::randn({2, 5, 3, 4}).contiguous(format).requires_grad_();
      const std::vector inputs{x, conv->weight, conv->bias};
      expect_all_close(with_gradients({conv(x)}, inputs),
                       with_gradients({at::conv2d(x, conv->weight, conv->bias)}, inputs), 1e-5);
      EXPECT_TRUE(conv(x).is_contiguous(format));
      EXPECT_TRUE(close(conv(x[0]), conv(x)[0]));
      EXPECT_ERROR(conv(x.transpose(1, 2)), "x has shape [2, 3, 5, 4]");
    }
  }
}

TEST(FusedFFN, OnImagesEqualsThreeConvolutionsWhoseWeightsItLoaded) {
  nn::FusedFFN ffn(nn::FusedFFNOptions(6, 10).channels_first(true).bias(true).norm(false));
  nn::PointwiseConv gate(6, 10);
  nn::PointwiseConv up(6, 10);
  ffn->load_gate_and_up(gate->weight, up->weight, gate->bias, up->bias);
  for (const auto format : kFormats) {
    const Tensor x = at::randn({2, 6, 3, 6}).contiguous(format);
    EXPECT_TRUE(
        close(ffn(x), x + at::conv2d(at::silu(gate(x)) * up(x),
                                     ffn->down->weight.view({6, 10, 1, 1}), ffn->down->bias)));
    EXPECT_TRUE(ffn(x).is_contiguous(format));
  }
  EXPECT_ERROR(ffn->load_gate_and_up(gate->weight, up->weight), "two biases of shape [10]");
  EXPECT_ERROR(ffn->load_gate_and_up(ffn->down->weight, up->weight), "a weight has shape [6, 10]");
  EXPECT_ERROR(nn::FusedFFN(6, 10)(at::ones({2, 6, 3, 3})), "set the option channels_first");
}

TEST(TransformerBlock, KeepsItsResidualInFloat32UnderAutocast) {
  nn::TransformerBlock block(nn::TransformerBlockOptions(32, 4, 48).rotary(true).bias(true));
  const Tensor x = at::randn({2, 40, 32});
  const auto expected = with_gradients({block(x, AttentionMask::causal())}, block->parameters());
  Tensor out;
  {
    const AutocastGuard autocast(at::kCPU, Precision::BF16);
    out = block(x, AttentionMask::causal());
  }
  EXPECT_EQ(out.scalar_type(), at::kFloat);
  EXPECT_FALSE(close(out, expected[0], 1e-6));
  expect_all_close(with_gradients({out}, block->parameters()), expected, 3e-2);
}

TEST(TransformerBlock, DropsOnlyInTrainingAndClones) {
  const auto make = [](double dropout) {
    at::manual_seed(0);
    return nn::TransformerBlock(nn::TransformerBlockOptions(16, 2, 24).dropout(dropout));
  };
  nn::TransformerBlock block = make(0.5);
  const Tensor x = at::randn({1, 9, 16});
  const Tensor expected = make(0)(x);
  EXPECT_FALSE(close(block(x), expected));
  block->eval();
  EXPECT_TRUE(close(block(x), expected));
  EXPECT_TRUE(
      close(std::dynamic_pointer_cast<nn::TransformerBlockImpl>(make(0)->clone())->forward(x),
            expected, 0));
}

TEST(TransformerBlock, HasBiasesAndDropoutOnlyWhereAsked) {
  nn::TransformerBlock block(
      nn::TransformerBlockOptions(16, 2, 24).qkv_bias(true).attention_dropout(0.5));
  EXPECT_TRUE(block->attention->in_proj->bias.defined());
  EXPECT_FALSE(block->attention->out_proj->bias.defined() || block->ffn->down->bias.defined());
  const Tensor x = at::randn({1, 9, 16});
  EXPECT_FALSE(close(block(x), block(x)));
  block->attention->eval();
  EXPECT_TRUE(close(block(x), block(x), 0));
}

TEST(TransformerBlock, StandsInASequentialAndIsCloned) {
  nn::TransformerBlock block(8, 2, 16);
  nn::SparseAttention attention(8, 2);
  nn::FusedFFN ffn(8, 16);
  const torch::nn::Sequential all(block, attention, ffn);
  const Tensor x = at::randn({2, 5, 8});
  const auto copy = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(all->clone());
  EXPECT_TRUE(close(copy->forward(x), ffn(attention(block(x))), 0));
}

}  // namespace
}  // namespace hearth::testing
