// Its agreement with PEFT is in models/test_lora.py.
#include <hearth/nn/transformer_block.hpp>
#include <hearth/runtime/autocast.hpp>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

/// Gives the adapters values that matter, and returns them.
std::vector<Tensor> randomize_adapters(const torch::nn::Module& module) {
  std::vector<Tensor> adapters;
  for (const Tensor& parameter : module.parameters()) {
    if (!parameter.requires_grad()) continue;
    parameter.detach().normal_(0, 0.2);
    adapters.push_back(parameter);
  }
  return adapters;
}

TEST(LoRA, StartsAsPeftDoesAndDropsOnlyItsOwnInput) {
  at::manual_seed(0);
  nn::LoRA lora(64, std::vector<nn::LoRASlice>{{"q_proj", 3}, {"k_proj", 2}, {"v_proj", 3}},
                nn::LoRAConfig{.dropout = 0.5, .targets = {"q_proj", "v_proj"}});
  const auto& q = lora->adapters.at(0);
  const auto& v = lora->adapters.at(1);
  EXPECT_NEAR(q.a.abs().max().item<double>(), 1 / std::sqrt(64.0), 0.002);
  const Tensor x = at::randn({5, 64});
  const Tensor weight = at::randn({8, 64});
  EXPECT_TRUE(close(lora(x, weight, Tensor()), at::linear(x, weight)));

  v.a.detach().copy_(q.a);
  v.b.detach().copy_(q.b.detach().normal_());
  const auto added = [&] {
    return (lora(x, weight, Tensor()) - at::linear(x, weight)).split_with_sizes({3, 2, 3}, 1);
  };
  const auto dropped = added();
  EXPECT_FALSE(close(dropped[0], dropped[2], 1e-2));
  EXPECT_TRUE(close(dropped[1], at::zeros({5, 2})));
  lora->eval();
  EXPECT_TRUE(close(added()[2], at::linear(x, lora->delta(v))));
}

TEST(LoRA, GivesTheSameGradientsWithCheckpointingAndCloseOnesUnderAutocast) {
  nn::TransformerBlock block(nn::TransformerBlockOptions(32, 4, 48).rotary(true).bias(true));
  block->add_lora({.rank = 2, .alpha = 2, .dropout = 0.2});
  const std::vector<Tensor> adapters = randomize_adapters(*block);
  EXPECT_EQ(adapters.size(), 14);
  const Tensor x = at::randn({2, 9, 32});
  const auto run = [&](Precision precision) {
    const AutocastGuard autocast(at::kCPU, precision);
    at::manual_seed(1);
    return block(x);
  };
  const auto expected = with_gradients({run(Precision::FP32)}, adapters);
  for (Checkpointable* part : std::array<Checkpointable*, 2>{block->ffn.get(), block.get()}) {
    part->set_checkpointing(true);
    expect_all_close(with_gradients({run(Precision::FP32)}, adapters), expected, 1e-6);
  }
  block->eval();
  expect_all_close(with_gradients({run(Precision::BF16)}, adapters),
                   with_gradients({run(Precision::FP32)}, adapters), 5e-2);
}

TEST(LoRA, AdaptsCrossAttentionAndRefusesBadConfigs) {
  nn::SparseAttention layer(16, 2);
  EXPECT_ERROR(layer->add_lora({.targets = {"query"}}), "the target \"query\" is unknown");
  EXPECT_ERROR(layer->add_lora({.targets = {"up_proj"}}), "no target; expected any of q_proj");
  EXPECT_ERROR(layer->add_lora({.rank = 0}), "rank is 0");
  EXPECT_TRUE(layer->in_proj->weight.requires_grad());
  layer->add_lora({});
  EXPECT_ERROR(layer->add_lora({}), "there are adapters already");
  randomize_adapters(*layer);
  const Tensor x = at::randn({1, 4, 16});
  const Tensor context = at::randn({1, 7, 16});
  const Tensor adapted = layer->forward_cross(x, context);
  layer->merge_lora();
  EXPECT_EQ(layer->parameters().size(), 4);
  EXPECT_TRUE(close(layer->forward_cross(x, context), adapted));
}

}  // namespace
}  // namespace hearth::testing
