#include <ATen/ATen.h>
#include <hearth/device/log.hpp>
#include <hearth/train/schedule.hpp>
#include <torch/optim/optimizer.h>

#include <numbers>

namespace hearth {

WarmupCosine::WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options)
    : optimizer_(optimizer), options_(options) {
  TORCH_CHECK(options.warmup_steps >= 0 && options.total_steps >= 1,
              "WarmupCosine: warmup_steps is ", options.warmup_steps, " and total_steps is ",
              options.total_steps, "; expected at least 0 and 1");
  TORCH_CHECK(options.final_ratio >= 0 && options.final_ratio <= 1, "WarmupCosine: final_ratio is ",
              options.final_ratio, "; expected a value from 0 to 1");
  detail::DeviceOptimizer* fused = detail::as_device_optimizer(optimizer);
  const c10::Device device = fused != nullptr ? detail::device_of(optimizer) : c10::kCPU;
  steps_ = at::zeros({}, at::device(device).dtype(at::kLong));
  factor_ = at::ones({}, at::device(device).dtype(device.is_mps() ? at::kFloat : at::kDouble));
  if (fused != nullptr) fused->follow(factor_);
  update();
}

WarmupCosine::~WarmupCosine() {
  try {
    factor_.fill_(1);                  // A fused optimizer keeps this tensor.
  } catch (const c10::Error& error) {  // The GPU's runtime may have shut down first.
    detail::log(LogLevel::Debug, error.what());
  }
}

std::vector<double> WarmupCosine::peaks() const {
  std::vector<double> all =
      detail::as_device_optimizer(optimizer_) != nullptr ? std::vector<double>() : peaks_;
  const auto& groups = optimizer_.param_groups();
  while (all.size() < groups.size()) all.push_back(groups[all.size()].options().get_lr());
  return all;
}

void WarmupCosine::step(const at::Tensor& overflow) {
  steps_.add_(1);
  if (overflow.defined()) steps_.sub_(overflow.to(steps_));
  update();
}

void WarmupCosine::update() {
  const int64_t warmup = options_.warmup_steps;
  const double fall = (1 - options_.final_ratio) / 2;
  const at::Tensor step = steps_.to(factor_.scalar_type());
  const at::Tensor done = (step - warmup) / std::max<int64_t>(options_.total_steps - warmup, 1);
  const at::Tensor cosine =
      done.clamp_(0, 1).mul_(std::numbers::pi).cos_().mul_(fall).add_(1 - fall);
  at::minimum_out(factor_, cosine, (step + 1).div_(warmup + 1));

  auto& groups = optimizer_.param_groups();
  peaks_ = peaks();
  if (detail::as_device_optimizer(optimizer_) != nullptr) return;
  for (size_t i = 0; i < groups.size(); ++i) groups[i].options().set_lr(learning_rate(i));
}

double WarmupCosine::learning_rate(size_t group) const {
  TORCH_CHECK(group < optimizer_.param_groups().size(),
              "WarmupCosine: there is no parameter group ", group);
  return peaks()[group] * factor_.item<double>();
}

TensorMap WarmupCosine::state_dict() const {
  return {{"steps", steps_}, {"peaks", at::tensor(peaks(), at::kDouble)}};
}

void WarmupCosine::load_state_dict(const TensorMap& state) {
  const at::Tensor& peaks = state.at("peaks");
  TORCH_CHECK(peaks.dim() == 1 && peaks.numel() == std::ssize(optimizer_.param_groups()),
              "WarmupCosine: the saved schedule has another number of parameter groups");
  steps_.copy_(state.at("steps"));
  peaks_.resize(peaks.numel());
  for (size_t i = 0; i < peaks_.size(); ++i) {
    peaks_[i] = peaks[static_cast<int64_t>(i)].item<double>();
    optimizer_.param_groups()[i].options().set_lr(peaks_[i]);
  }
  update();
}

}  // namespace hearth
