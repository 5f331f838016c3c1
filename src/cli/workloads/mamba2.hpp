// Mamba-2 (Dao and Gu, 2024), which predicts each next return.
#pragma once

#include <hearth/ops/norm.hpp>
#include <hearth/runtime/autocast.hpp>
#include <torch/nn/modules/linear.h>

#include "cli/workloads/market.hpp"
#include "cli/workloads/workload.hpp"

namespace hearth::workloads {

/// For each head: `state = exp(log_decay[t]) state + x[t] b[t]ᵀ`, and `y[t] = state c[t]`.
///
/// `x` and the result are [B, L, H, P], `log_decay` [B, L, H], and `b` and `c` [B, L, N]. Within a
/// chunk this is attention under a decaying causal mask. Only the chunks' last states are
/// recurrent.
inline at::Tensor chunked_state_space(const at::Tensor& x, const at::Tensor& log_decay,
                                      const at::Tensor& b, const at::Tensor& c, int64_t chunk) {
  const int64_t length = x.size(1);
  const auto cut = [&](const at::Tensor& t) {  // [B, L, H, ...] to [B, chunks, H, chunk, ...]
    const at::Tensor whole =
        at::constant_pad_nd(t, {0, 0, 0, 0, 0, (chunk - length % chunk) % chunk});
    return whole.unflatten(1, {-1, chunk}).transpose(2, 3);
  };
  const at::Tensor xs = cut(x);
  const at::Tensor bs = cut(b.unsqueeze(2));
  const at::Tensor cs = cut(c.unsqueeze(2));
  const at::Tensor since_start = cut(log_decay.unsqueeze(3)).cumsum(3);
  const at::Tensor whole_chunk = since_start.slice(3, -1);

  const at::Tensor between = (since_start - since_start.mT()).clamp_max(0).exp();
  const at::Tensor within = (cs.matmul(bs.mT()).tril() * between).matmul(xs);

  const auto added = bs.mT().matmul(xs * (whole_chunk - since_start).exp()).unbind(1);
  const auto kept = whole_chunk.exp().unbind(1);
  std::vector<at::Tensor> entering{at::zeros_like(added[0])};
  for (size_t i = 0; i + 1 < added.size(); ++i)
    entering.push_back(added[i].addcmul(entering.back(), kept[i]));
  const at::Tensor carried = cs.matmul(at::stack(entering, 1)) * since_start.exp();
  return (within + carried).transpose(2, 3).flatten(1, 2).slice(1, 0, length);
}

class Mamba2BlockImpl : public torch::nn::Module {
 public:
  static constexpr int64_t kWidth = 64;

  at::Tensor forward(const at::Tensor& input) {
    const auto parts = in_(fused_rms_norm(input, norm_))
                           .to(at::kFloat)
                           .split_with_sizes({kInner, kMixed, kHeads}, 2);
    at::Tensor y;
    {
      const AutocastGuard full(input.device().type(), Precision::FP32);  // Decays multiply up.
      const auto xbc =
          at::silu(causal_convolution(parts[1])).split_with_sizes({kInner, kState, kState}, 2);
      const at::Tensor x = xbc[0].unflatten(2, {kHeads, -1});
      const at::Tensor step = at::softplus(parts[2] + step_bias_);
      y = chunked_state_space(x * step.unsqueeze(3), -step * log_rate_.exp(), xbc[1], xbc[2], 32) +
          x * skip_;
    }
    return input + out_(fused_rms_norm(y.flatten(2) * at::silu(parts[0]), gate_norm_));
  }

 private:
  static constexpr int64_t kInner = 2 * kWidth;
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kState = 16;
  static constexpr int64_t kMixed = kInner + 2 * kState;
  static constexpr int64_t kTaps = 4;

  /// Each channel on its own, over this step and the three before it.
  [[nodiscard]] at::Tensor causal_convolution(const at::Tensor& x) const {
    const at::Tensor padded = at::constant_pad_nd(x, {0, 0, kTaps - 1, 0});
    return at::conv1d(padded.mT(), taps_, tap_bias_, 1, at::IntArrayRef{0}, 1, kMixed).mT();
  }

  at::Tensor norm_ = register_parameter("norm", at::ones({kWidth}));
  torch::nn::Linear in_ =
      register_module("in", torch::nn::Linear(kWidth, kInner + kMixed + kHeads));
  at::Tensor taps_ = register_parameter("taps", at::rand({kMixed, 1, kTaps}) - 0.5);
  at::Tensor tap_bias_ = register_parameter("tap_bias", at::zeros({kMixed}));
  // The heads start with memories from about a thousand steps down to one.
  at::Tensor step_bias_ =
      register_parameter("step_bias", at::logspace(-3, -1, kHeads).expm1().log());
  at::Tensor log_rate_ = register_parameter("log_rate", at::linspace(1, 16, kHeads).log());
  at::Tensor skip_ = register_parameter("skip", at::ones({kHeads, 1}));
  at::Tensor gate_norm_ = register_parameter("gate_norm", at::ones({kInner}));
  torch::nn::Linear out_ = register_module("out", torch::nn::Linear(kInner, kWidth));
};
TORCH_MODULE(Mamba2Block);

class Mamba2 final : public Workload {
 public:
  explicit Mamba2(const Market& market) : market_(market), context_(market.context(128)) {
    to(market.features.device());
  }

  /// From features [B, L, 4] to the return after each, [B, L].
  at::Tensor predict(const at::Tensor& features) {
    const at::Tensor hidden = second_(first_(embed_(features).to(at::kFloat)));
    return head_(fused_rms_norm(hidden, norm_)).squeeze(2).to(at::kFloat);
  }

  at::Tensor loss(int64_t batch) override {
    const at::Tensor rows =
        market_.features.index({market_.training_stretches(batch, context_ + 1)});
    return at::mse_loss(predict(rows.slice(1, 0, -1)), rows.slice(1, 1).select(2, 0));
  }

  std::optional<Score> score() override {
    const at::Tensor rows = market_.features.index({market_.test_stretches(context_, 1)});
    std::vector<at::Tensor> guesses;
    for (const at::Tensor& part : rows.slice(1, 0, -1).split(16))
      guesses.push_back(predict(part).select(1, -1).clone());
    const at::Tensor truth = rows.select(1, -1).select(1, 0);
    return Score{"squared error", at::mse_loss(at::cat(guesses), truth).item<double>(), "no change",
                 truth.square().mean().item<double>()};
  }

 private:
  static constexpr int64_t kWidth = Mamba2BlockImpl::kWidth;

  Market market_;
  int64_t context_;
  torch::nn::Linear embed_ = register_module("embed", torch::nn::Linear(Market::kFeatures, kWidth));
  Mamba2Block first_ = register_module("first", Mamba2Block());
  Mamba2Block second_ = register_module("second", Mamba2Block());
  at::Tensor norm_ = register_parameter("norm", at::ones({kWidth}));
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(kWidth, 1));
};

}  // namespace hearth::workloads
