#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/scalar_tensor.h>
#include <hearth/runtime/detail/gradients.hpp>
#include <hearth/runtime/grad_scaler.hpp>

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/trained.hpp"

namespace hearth {

GradScaler::GradScaler(const GradScalerOptions& options) : options_(options) {
  const auto require = [](bool holds, const char* name, auto value, const char* expected) {
    TORCH_CHECK(holds, "GradScaler: ", name, " is ", value, "; expected ", expected);
  };
  const GradScalerOptions& o = options;
  require(o.growth_factor > 1, "growth_factor", o.growth_factor, "more than 1");
  require(o.backoff_factor > 0 && o.backoff_factor < 1, "backoff_factor", o.backoff_factor,
          "a value between 0 and 1");
  require(o.growth_interval > 0, "growth_interval", o.growth_interval, "at least 1");
  require(o.patience > 0, "patience", o.patience, "at least 1");
  require(o.min_scale > 0, "min_scale", o.min_scale, "more than 0");
  scale_ = at::scalar_tensor(1, at::kFloat);
  growth_tracker_ = at::scalar_tensor(0, at::kInt);
  set_state({.scale = o.init_scale});
}

at::Tensor GradScaler::scale(const at::Tensor& loss) {
  if (!is_enabled()) return loss;
  scale_ = scale_.to(loss.device());
  growth_tracker_ = growth_tracker_.to(loss.device());
  return loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(scale_);
}

GradScaler::Checked* GradScaler::find(const torch::optim::Optimizer& optimizer) {
  const auto found = std::ranges::find(checked_, &optimizer, &Checked::optimizer);
  return found != checked_.end() ? &*found : nullptr;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  if (!is_enabled()) return;
  TORCH_CHECK(find(optimizer) == nullptr,
              "GradScaler: this optimizer's gradients are already unscaled; call update() first");
  checked_.push_back(
      {&optimizer, detail::Gradients(optimizer).multiply_and_check(scale_.reciprocal())});
}

at::Tensor GradScaler::overflow(const torch::optim::Optimizer& optimizer) {
  if (!is_enabled()) return {};
  const Checked* checked = find(optimizer);
  TORCH_CHECK(checked != nullptr, "GradScaler: overflow() needs an unscale() or step() before it");
  return checked->found_inf;
}

StepOutcome GradScaler::step(torch::optim::Optimizer& optimizer) {
  if (!std::exchange(has_stepped_, true)) detail::check_precision(optimizer);
  StepOutcome outcome;
  if (is_enabled()) {
    if (find(optimizer) == nullptr) unscale(optimizer);
    Checked& checked = *find(optimizer);
    TORCH_CHECK(!std::exchange(checked.stepped, true),
                "GradScaler: this optimizer has already stepped; call update() first");
    outcome.overflow = checked.found_inf;
  }
  detail::step_unless(outcome.overflow, optimizer);
  return outcome;
}

void GradScaler::update() {
  update_scale();
  check_progress();
}

void GradScaler::update_scale() {
  if (!is_enabled()) return;
  TORCH_CHECK(!checked_.empty(), "GradScaler: update() needs a step() or unscale() before it");
  const std::vector<Checked> checked = std::exchange(checked_, {});
  at::Tensor found_inf = checked[0].found_inf;
  for (size_t i = 1; i < checked.size(); ++i) found_inf = found_inf.add(checked[i].found_inf);
  overflows_at_floor_.record(
      scale_.le(static_cast<float>(options_.min_scale)).logical_and_(found_inf));
  at::_amp_update_scale_(scale_, growth_tracker_, found_inf, options_.growth_factor,
                         options_.backoff_factor, options_.growth_interval);
  scale_.clamp_min_(options_.min_scale);
}

void GradScaler::check_progress() {
  TORCH_CHECK(!overflows_at_floor_.reached(options_.patience),
              "GradScaler: gradients were Inf or NaN for ", options_.patience,
              " steps in a row at the lowest scale, ", options_.min_scale,
              ". Those steps left the weights untouched. Look for NaN in the data or the loss, or "
              "use bf16 or fp32");
}

GradScaler::State GradScaler::state() const {
  return {scale_.item<double>(), growth_tracker_.item<int64_t>(), overflows_at_floor_.length()};
}

void GradScaler::set_state(const State& state) {
  TORCH_CHECK(std::isfinite(static_cast<float>(state.scale)) && state.scale >= options_.min_scale,
              "GradScaler: the scale is ", state.scale, "; expected a finite value of at least ",
              options_.min_scale, ", the min_scale");
  scale_.fill_(state.scale);  // In place, since a recorded step holds their addresses.
  growth_tracker_.fill_(state.growth_tracker);
  overflows_at_floor_.set_length(state.overflows_at_floor);
}

}  // namespace hearth
