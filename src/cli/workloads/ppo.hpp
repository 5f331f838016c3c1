// Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation.
#pragma once

#include "cli/workloads/trading.hpp"

namespace hearth::workloads {

/// From one-step errors [time, trader]: the sum of those that follow, each `decay` times less, up
/// to and with a step that is `cut`.
inline at::Tensor advantages(const at::Tensor& errors, const at::Tensor& cut, double decay) {
  at::Tensor sums = errors.clone();
  for (int64_t t = errors.size(0) - 2; t >= 0; --t)
    sums[t].addcmul_(sums[t + 1], 1 - cut[t], decay);
  return sums;
}

/// To be maximised. Nothing is gained by moving a probability further than `clip` from what it was.
inline at::Tensor clipped_objective(const at::Tensor& ratio, const at::Tensor& advantage,
                                    double clip) {
  return at::minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean();
}

/// A step is one update. Every sixteenth also gathers a new rollout.
class Ppo final : public Workload {
 public:
  explicit Ppo(const Market& market)
      : trading_(market, /*traders=*/64),
        policy_(register_module("policy", Mlp(trading_.inputs(), Trading::kActions))),
        critic_(register_module("critic", Mlp(trading_.inputs(), 1))) {
    to(market.features.device());
    roll_out();
  }

  void advance() override {
    if (++steps_ % 16 == 0) roll_out();
  }

  at::Tensor loss(int64_t batch) override {
    const at::Tensor rows = at::randint(action_.size(0), {batch}, action_.options());
    const auto some = [&](const at::Tensor& all) { return all.index_select(0, rows); };
    const at::Tensor seen = some(seen_);
    const at::Tensor log_chances = policy_(seen).log_softmax(1);
    const at::Tensor ratio = (log_chances.gather(1, some(action_)) - some(log_chance_)).exp();
    const at::Tensor entropy = -(log_chances.exp() * log_chances).sum(1).mean();
    return 0.5 * at::mse_loss(critic_(seen), some(goal_)) -
           clipped_objective(ratio, some(advantage_), 0.2) - 0.01 * entropy;
  }

  std::optional<Score> score() override {
    return trading_.test([&](const at::Tensor& seen) { return policy_(seen).argmax(1); });
  }

 private:
  static constexpr double kDiscount = 0.9;
  static constexpr double kLambda = 0.8;

  void roll_out() {
    const at::NoGradGuard no_grad;
    std::vector<Transition> walk(16);
    for (Transition& t : walk) {
      // The Gumbel trick samples the softmax, and unlike multinomial survives a diverged policy.
      t = trading_.step([&](const at::Tensor& seen) {
        const at::Tensor logits = policy_(seen);
        return (logits - at::empty_like(logits).exponential_().log()).argmax(1);
      });
    }
    const auto stacked = [&](at::Tensor Transition::* field) {
      std::vector<at::Tensor> steps;
      for (const Transition& t : walk) steps.push_back(t.*field);
      return at::stack(steps);
    };
    const at::Tensor seen = stacked(&Transition::seen);
    const at::Tensor value = critic_(seen).squeeze(2);
    const at::Tensor errors = stacked(&Transition::reward) +
                              kDiscount * critic_(stacked(&Transition::seen_next)).squeeze(2) -
                              value;
    const at::Tensor gain = advantages(errors, stacked(&Transition::cut), kDiscount * kLambda);
    seen_ = seen.flatten(0, 1);
    action_ = stacked(&Transition::action).view({-1, 1});
    log_chance_ = policy_(seen_).log_softmax(1).gather(1, action_);
    advantage_ = ((gain - gain.mean()) / (gain.std() + 1e-8)).view({-1, 1});
    goal_ = (gain + value).view({-1, 1});
  }

  Trading trading_;
  Mlp policy_;
  Mlp critic_;
  int64_t steps_ = 0;
  at::Tensor seen_;  // The last rollout, with a row for each step of each trader.
  at::Tensor action_;
  at::Tensor log_chance_;
  at::Tensor advantage_;
  at::Tensor goal_;
};

}  // namespace hearth::workloads
