#include <ATen/ATen.h>
#include <hearth/device/log.hpp>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/train/schedule.hpp>
#include <torch/optim/optimizer.h>

#include <mutex>

#include "runtime/trained.hpp"

namespace hearth {

/// What the latest `Scheduler` of an optimizer wrote into its options. It outlives both, and the
/// first weight and the default rate tell the optimizer from a later one at the same address.
struct detail::AppliedRates {
  const torch::optim::Optimizer* optimizer;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> first_weight;
  double default_rate;
  std::vector<double> peaks = {};
  std::vector<double> rates = {};
};

namespace {

std::shared_ptr<detail::AppliedRates> applied_rates(const torch::optim::Optimizer& optimizer) {
  using Applied = std::shared_ptr<detail::AppliedRates>;
  const std::vector<at::Tensor> weights = detail::held_by(optimizer);
  const at::Tensor first = weights.empty() ? at::empty({0}) : weights[0];
  const auto fresh = std::make_shared<detail::AppliedRates>(detail::AppliedRates{
      &optimizer, decltype(detail::AppliedRates::first_weight)(first.getIntrusivePtr()),
      optimizer.defaults().get_lr()});
  static std::mutex known_mutex;
  static auto* const known = new std::vector<Applied>;  // Never freed: LibTorch may end first.
  const std::scoped_lock lock(known_mutex);
  std::erase_if(*known, [](const Applied& other) { return other->first_weight.expired(); });
  const auto found = std::ranges::find_if(*known, [&](const Applied& other) {
    return other->optimizer == &optimizer && other->first_weight == fresh->first_weight &&
           other->default_rate == fresh->default_rate;
  });
  return found != known->end() ? *found : known->emplace_back(fresh);
}

}  // namespace

Scheduler::Scheduler(torch::optim::Optimizer& optimizer, Schedule schedule)
    : optimizer_(optimizer), schedule_(std::move(schedule)), applied_(applied_rates(optimizer)) {
  peaks_ = peaks();
  for (size_t i = 0; i < std::min(peaks_.size(), applied_->rates.size()); ++i) {
    if (peaks_[i] == applied_->rates[i]) peaks_[i] = applied_->peaks[i];
  }
  if (!peaks_.empty() && std::ranges::max(peaks_) == 0)
    detail::log(LogLevel::Warning, "Scheduler: the learning rate is 0, so it will stay 0");
  detail::DeviceOptimizer* fused = detail::as_device_optimizer(optimizer);
  const c10::Device device = fused != nullptr ? detail::device_of(optimizer) : c10::kCPU;
  steps_ = at::zeros({}, at::device(device).dtype(at::kLong));
  const auto factor_type = detail::backend_of(device).has_float64() ? at::kDouble : at::kFloat;
  factor_ = at::ones({}, at::device(device).dtype(factor_type));
  if (fused != nullptr) fused->follow(factor_);
  update();
}

Scheduler::~Scheduler() {
  try {
    factor_.fill_(1);                  // A fused optimizer keeps this tensor.
  } catch (const c10::Error& error) {  // The GPU's runtime may have shut down first.
    detail::log(LogLevel::Debug, error.what());
  }
}

std::vector<double> Scheduler::peaks() const {
  std::vector<double> all =
      detail::as_device_optimizer(optimizer_) != nullptr ? std::vector<double>() : peaks_;
  const auto& groups = optimizer_.param_groups();
  while (all.size() < groups.size()) all.push_back(groups[all.size()].options().get_lr());
  return all;
}

void Scheduler::prepare() {
  if (peaks_.size() < optimizer_.param_groups().size()) update();
  if (!schedule_.is_built_in()) (void)schedule_(position() + 1);
}

void Scheduler::step(const at::Tensor& overflow) {
  steps_.add_(1);
  if (overflow.defined()) steps_.sub_(overflow.to(steps_));
  update();
}

void Scheduler::update() {
  factor_.copy_(schedule_.share_at(steps_.to(factor_.scalar_type())));
  auto& groups = optimizer_.param_groups();
  peaks_ = peaks();
  if (detail::as_device_optimizer(optimizer_) != nullptr) return;
  applied_->peaks = peaks_;
  applied_->rates.resize(groups.size());
  for (size_t i = 0; i < groups.size(); ++i)
    groups[i].options().set_lr(applied_->rates[i] = learning_rate(i));
}

double Scheduler::learning_rate(size_t group) const {
  TORCH_CHECK(group < optimizer_.param_groups().size(), "Scheduler: there is no parameter group ",
              group);
  return peaks()[group] * factor_.item<double>();
}

TensorMap Scheduler::state_dict() const {
  return {{"steps", steps_}, {"peaks", at::tensor(peaks(), at::kDouble)}};
}

void Scheduler::load_state_dict(const TensorMap& state) {
  const at::Tensor& peaks = state.at("peaks");
  TORCH_CHECK(peaks.dim() == 1 && peaks.numel() == std::ssize(optimizer_.param_groups()),
              "Scheduler: the saved schedule has another number of parameter groups");
  steps_.copy_(state.at("steps"));
  peaks_.resize(peaks.numel());
  for (size_t i = 0; i < peaks_.size(); ++i) {
    peaks_[i] = peaks[static_cast<int64_t>(i)].item<double>();
    optimizer_.param_groups()[i].options().set_lr(peaks_[i]);
  }
  update();
}

}  // namespace hearth
