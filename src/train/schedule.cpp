// The formulas of the schedules, on tensors, so that a device can follow them by itself.
#include <ATen/ATen.h>
#include <hearth/train/schedule.hpp>

#include <numbers>

namespace hearth {
namespace {

template <class Options>
std::string checked_decay(const char* name, const Options& options) {
  TORCH_CHECK(options.warmup_steps >= 0 && options.total_steps >= 1, name, ": warmup_steps is ",
              options.warmup_steps, " and total_steps is ", options.total_steps,
              "; expected at least 0 and 1");
  TORCH_CHECK(options.final_ratio >= 0 && options.final_ratio <= 1, name, ": final_ratio is ",
              options.final_ratio, "; expected a value from 0 to 1");
  return c10::str(name, " with total_steps ", options.total_steps, ", final_ratio ",
                  options.final_ratio);
}

/// From 0 at step `first` to 1 at step `last`.
at::Tensor progress(const at::Tensor& step, int64_t first, int64_t last) {
  return ((step - first) / std::max<int64_t>(last - first, 1)).clamp_(0, 1);
}

}  // namespace

Schedule::Schedule(std::string description, int64_t warmup_steps, Formula decay)
    : description_(std::move(description) + ", warmup_steps " + std::to_string(warmup_steps)),
      warmup_steps_(warmup_steps),
      decay_(std::move(decay)) {
  TORCH_CHECK(warmup_steps >= 0, "Schedule: warmup_steps is ", warmup_steps,
              "; expected at least 0");
}

Schedule Schedule::constant(int64_t warmup_steps) {
  return {"Schedule::constant", warmup_steps,
          [](const at::Tensor& step) { return at::ones_like(step); }};
}

Schedule Schedule::linear(const LinearDecayOptions& options) {
  return {checked_decay("Schedule::linear", options), options.warmup_steps,
          [options](const at::Tensor& step) {
            return 1 - progress(step, options.warmup_steps, options.total_steps) *
                           (1 - options.final_ratio);
          }};
}

Schedule Schedule::cosine(const WarmupCosineOptions& options) {
  return {checked_decay("WarmupCosine", options), options.warmup_steps,
          [options](const at::Tensor& step) {
            const double fall = (1 - options.final_ratio) / 2;
            const at::Tensor done = progress(step, options.warmup_steps, options.total_steps);
            return done.mul_(std::numbers::pi).cos_().mul_(fall).add_(1 - fall);
          }};
}

Schedule Schedule::step_decay(const StepDecayOptions& options) {
  TORCH_CHECK(options.step_size >= 1 && options.gamma > 0 && options.gamma <= 1,
              "Schedule::step_decay: step_size is ", options.step_size, " and gamma is ",
              options.gamma, "; expected at least 1, and a value above 0 and up to 1");
  return {c10::str("Schedule::step_decay with step_size ", options.step_size, ", gamma ",
                   options.gamma),
          options.warmup_steps, [options](const at::Tensor& step) {
            return at::full_like(step, options.gamma).pow_(step.div(options.step_size, "floor"));
          }};
}

Schedule Schedule::warmup_stable_decay(const WarmupStableDecayOptions& options) {
  constexpr const char* kName = "Schedule::warmup_stable_decay";
  const std::string description = checked_decay(kName, options);
  const int64_t stable_until = options.total_steps - options.decay_steps;
  TORCH_CHECK(options.decay_steps >= 1 && stable_until >= options.warmup_steps, kName,
              ": decay_steps is ", options.decay_steps, "; expected from 1 to the ",
              options.total_steps - options.warmup_steps, " steps after the warm-up");
  return {c10::str(description, ", decay_steps ", options.decay_steps), options.warmup_steps,
          [=](const at::Tensor& step) {
            return 1 -
                   progress(step, stable_until, options.total_steps) * (1 - options.final_ratio);
          }};
}

at::Tensor Schedule::share_at(const at::Tensor& step) const {
  if (is_built_in()) return at::minimum(decay_(step), (step + 1).div_(warmup_steps_ + 1));
  return at::full_like(step, (*this)(step.item<int64_t>()));
}

double Schedule::operator()(int64_t step) const {
  if (is_built_in()) return share_at(at::scalar_tensor(step, at::kDouble)).item<double>();
  const double share = on_host_(step);
  constexpr double kRounding = 1e-9;
  TORCH_CHECK(share >= -kRounding && std::isfinite(share), "Schedule: the function gives ", share,
              " for step ", step, "; expected a share of the peak, from 0 up");
  return std::max(share, 0.0);
}

}  // namespace hearth
