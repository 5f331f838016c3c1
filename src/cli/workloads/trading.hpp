// The environment of the two reinforcement learners.
#pragma once

#include <torch/nn/modules/linear.h>

#include "cli/workloads/market.hpp"
#include "cli/workloads/workload.hpp"

namespace hearth::workloads {

/// Each has a row for each trader.
struct Transition {
  at::Tensor seen;
  at::Tensor action;
  at::Tensor reward;
  at::Tensor seen_next;
  at::Tensor
      cut;  ///< 1 where the data ran out, and the trader starts elsewhere. No state is final.
};

/// Traders who walk through the training period side by side. Each sees the last bars and its
/// position, and goes short, flat or long. It earns the next return, less a cost for trading.
class Trading {
 public:
  static constexpr int64_t kActions = 3;
  static constexpr double kCost = 0.02;  ///< In standard deviations of a return.

  /// From what traders see to their actions.
  using Policy = std::function<at::Tensor(const at::Tensor&)>;

  Trading(const Market& market, int64_t traders)
      : market_(market),
        window_(market.context(16)),
        rows_(starts(traders)),
        held_(at::zeros_like(rows_)) {}

  [[nodiscard]] int64_t inputs() const { return window_ * Market::kFeatures + 1; }

  Transition step(const Policy& policy) {
    Transition t;
    t.seen = see(rows_, held_);
    t.action = policy(t.seen);
    const at::Tensor position = t.action - 1;
    const at::Tensor next = rows_ + 1;
    t.reward = reward(next, held_, position);
    t.seen_next = see(next, position);
    const at::Tensor cut = next >= market_.split - 1;
    t.cut = cut.to(at::kFloat);
    rows_ = at::where(cut, starts(rows_.numel()), next);
    held_ = position.masked_fill(cut, 0);
    return t;
  }

  /// One trader's walk through the start of the test period, beside staying long.
  [[nodiscard]] Score test(const Policy& policy) const {
    const int64_t end = std::min(market_.rows(), market_.split + 2048);
    const at::Tensor rows = at::arange(market_.split, end, rows_.options());
    at::Tensor held = rows.new_zeros({1});
    std::vector<at::Tensor> rewards;
    for (const at::Tensor& next : rows.split(1)) {
      const at::Tensor position = policy(see(next - 1, held)) - 1;
      rewards.push_back(reward(next, std::exchange(held, position), position));
    }
    return {"mean reward", at::cat(rewards).mean().item<double>(), "staying long",
            market_.returns().index({rows}).mean().item<double>()};
  }

 private:
  [[nodiscard]] at::Tensor starts(int64_t count) const {
    return market_.training_stretches(count, window_ + 1).select(1, window_ - 1);
  }

  [[nodiscard]] at::Tensor see(const at::Tensor& rows, const at::Tensor& held) const {
    const at::Tensor recent = market_.features.unfold(0, window_, 1).index({rows - (window_ - 1)});
    return at::cat({recent.flatten(1), held.unsqueeze(1).to(at::kFloat)}, 1);
  }

  [[nodiscard]] at::Tensor reward(const at::Tensor& next, const at::Tensor& held,
                                  const at::Tensor& position) const {
    return position * market_.returns().index({next}) - kCost * (position - held).abs();
  }

  Market market_;
  int64_t window_;
  at::Tensor rows_;
  at::Tensor held_;
};

/// Two hidden layers. The result is float32 under any precision.
struct MlpImpl : torch::nn::Module {
  MlpImpl(int64_t inputs, int64_t outputs)
      : first(register_module("first", torch::nn::Linear(inputs, 128))),
        second(register_module("second", torch::nn::Linear(128, 128))),
        last(register_module("last", torch::nn::Linear(128, outputs))) {}

  at::Tensor forward(const at::Tensor& x) {
    return last(second(first(x).relu()).relu()).to(at::kFloat);
  }

  torch::nn::Linear first;
  torch::nn::Linear second;
  torch::nn::Linear last;
};
TORCH_MODULE(Mlp);

}  // namespace hearth::workloads
