// Deep Q-learning (Mnih et al., 2015) with double Q targets (van Hasselt et al., 2016).
#pragma once

#include <hearth/train/weights.hpp>

#include "cli/workloads/trading.hpp"

namespace hearth::workloads {

/// A ring of the latest rows of some tensors.
class ReplayBuffer {
 public:
  explicit ReplayBuffer(int64_t capacity) : capacity_(capacity) {}

  /// The number of rows divides the capacity.
  void add(const std::vector<at::Tensor>& fields) {
    for (size_t i = 0; i < fields.size(); ++i) {
      std::vector<int64_t> shape = fields[i].sizes().vec();
      const int64_t rows = std::exchange(shape[0], capacity_);
      if (added_ == 0) store_.push_back(fields[i].new_empty(shape));
      store_[i].narrow(0, added_ % capacity_, rows).copy_(fields[i]);
    }
    added_ += fields[0].size(0);
  }

  [[nodiscard]] std::vector<at::Tensor> sample(int64_t count) const {
    const at::Tensor rows =
        at::randint(std::min(added_, capacity_), {count}, store_[0].options().dtype(at::kLong));
    std::vector<at::Tensor> fields;
    for (const at::Tensor& field : store_) fields.push_back(field.index_select(0, rows));
    return fields;
  }

 private:
  int64_t capacity_;
  int64_t added_ = 0;
  std::vector<at::Tensor> store_;
};

class Dqn final : public Workload {
 public:
  explicit Dqn(const Market& market, double discount = 0.9)
      : discount_(discount),
        trading_(market, /*traders=*/16),
        online_(register_module("q", Mlp(trading_.inputs(), Trading::kActions))),
        target_(trading_.inputs(), Trading::kActions) {
    to(market.features.device());
    target_->to(market.features.device());
    load_weights(*target_, weights_of(*online_));
    for (int i = 0; i < 64; ++i) explore(1);
  }

  void advance() override {
    explore(std::max(0.05, 1 - static_cast<double>(steps_) / 200));
    if (++steps_ % 25 == 0) load_weights(*target_, weights_of(*online_));
  }

  at::Tensor loss(int64_t batch) override {
    const auto fields = replay_.sample(batch);
    const auto& [seen, action, reward, seen_next] =
        std::tie(fields[0], fields[1], fields[2], fields[3]);
    // This comes first, since under autocast LibTorch 2.10 would reuse casts that have no gradient.
    const at::Tensor value = value_of(action, online_(seen));
    at::Tensor goal;
    {
      // One network chooses and the other values, so that their errors do not add up.
      const at::NoGradGuard no_grad;
      goal = reward + discount_ * value_of(greedy(seen_next), target_(seen_next));
    }
    return at::smooth_l1_loss(value, goal);
  }

  std::optional<Score> score() override {
    return trading_.test([&](const at::Tensor& seen) { return greedy(seen); });
  }

  /// The mean value of the best action, over remembered states.
  double mean_value() { return online_(replay_.sample(1024)[0]).amax(1).mean().item<double>(); }

 private:
  static at::Tensor value_of(const at::Tensor& action, const at::Tensor& values) {
    return values.gather(1, action.unsqueeze(1)).squeeze(1);
  }

  at::Tensor greedy(const at::Tensor& seen) { return online_(seen).argmax(1); }

  void explore(double epsilon) {
    const at::NoGradGuard no_grad;
    const Transition t = trading_.step([&](const at::Tensor& seen) {
      const at::Tensor best = greedy(seen);
      return at::where(at::rand(best.sizes(), seen.options()) < epsilon,
                       at::randint_like(best, Trading::kActions), best);
    });
    replay_.add({t.seen, t.action, t.reward, t.seen_next});
  }

  double discount_;
  Trading trading_;
  Mlp online_;
  Mlp target_;  // Not registered, so it is not trained.
  ReplayBuffer replay_{1 << 15};
  int64_t steps_ = 0;
};

}  // namespace hearth::workloads
