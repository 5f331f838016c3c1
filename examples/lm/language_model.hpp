#pragma once

#include <hearth/nn/transformer_block.hpp>
#include <torch/nn/modules/embedding.h>

namespace example {

/// The defaults are nanoGPT's for a CPU.
struct ModelShape {
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t width = 128;
  int64_t context = 64;
  int64_t window = 0;  ///< How many characters each one sees, itself included; 0 for all before it.
  double dropout = 0;
};

/// A causal transformer with rotary positions.
class LanguageModelImpl : public torch::nn::Module {
 public:
  LanguageModelImpl(int64_t vocabulary, const ModelShape& shape)
      : mask_(shape.window > 0 ? hearth::AttentionMask::window(shape.window - 1, 0)
                               : hearth::AttentionMask::causal()),
        embedding_(register_module("embedding", torch::nn::Embedding(vocabulary, shape.width))),
        norm_weight_(register_parameter("norm_weight", torch::ones({shape.width}))),
        head_(register_module(
            "head",
            torch::nn::Linear(torch::nn::LinearOptions(shape.width, vocabulary).bias(false)))) {
    // A gated FFN of 8/3 the width has the parameters of a plain one of four times the width.
    const int64_t hidden = (shape.width * 8 / 3 + 31) / 32 * 32;
    const auto options = hearth::nn::TransformerBlockOptions(shape.width, shape.heads, hidden)
                             .rotary(true)
                             .dropout(shape.dropout);
    for (int64_t i = 0; i < shape.layers; ++i) {
      blocks_.push_back(
          register_module("block" + std::to_string(i), hearth::nn::TransformerBlock(options)));
    }
    // GPT-2's initialisation: smaller where a product adds to the residual stream.
    for (const auto& p : named_parameters()) {
      const bool adds = p.key().ends_with("out_proj.weight") || p.key().ends_with("down.weight");
      if (p.value().dim() == 2)
        p.value().data().normal_(0, adds ? 0.02 / std::sqrt(2 * shape.layers) : 0.02);
    }
  }

  /// From ids [B, L] to the logits of each next character.
  at::Tensor forward(const at::Tensor& ids) {
    at::Tensor x = embedding_(ids.to(at::kLong));
    for (auto& block : blocks_) x = block(x, mask_);
    return head_(hearth::fused_rms_norm(x, norm_weight_));
  }

  /// The mean loss of predicting each character of `rows` [B, L + 1] from those before it.
  at::Tensor loss(const at::Tensor& rows) {
    return at::cross_entropy_loss(forward(rows.slice(1, 0, -1)).flatten(0, 1),
                                  rows.slice(1, 1).flatten().to(at::kLong));
  }

 private:
  hearth::AttentionMask mask_;
  torch::nn::Embedding embedding_;
  at::Tensor norm_weight_;
  torch::nn::Linear head_;
  std::vector<hearth::nn::TransformerBlock> blocks_;
};

TORCH_MODULE(LanguageModel);

}  // namespace example
