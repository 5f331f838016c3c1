#include <hearth/bench/stability.hpp>
#include <torch/nn/module.h>

namespace hearth {
namespace {

constexpr size_t kFewestLosses = 30;

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The change of the median as a share of the earlier one, or 0 if chance explains it: by the
/// Mann-Whitney test, at one in a thousand.
double change(const std::vector<double>& earlier, const std::vector<double>& later) {
  double balance = 0;
  for (const double a : earlier) {
    for (const double b : later) balance += static_cast<int>(b > a) - static_cast<int>(b < a);
  }
  const auto m = static_cast<double>(earlier.size());
  const auto n = static_cast<double>(later.size());
  if (std::abs(balance) < 3.3 * std::sqrt(m * n * (m + n + 1) / 3)) return 0;
  const double before = median_of(earlier);
  return (median_of(later) - before) / std::max(std::abs(before), 1e-30);
}

}  // namespace

std::string_view to_string(Instability kind) {
  constexpr std::array kNames{"loss is NaN or Inf", "gradient is NaN or Inf", "exploding gradient",
                              "vanishing gradient"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view to_string(LossTrend trend) {
  constexpr std::array kNames{"unknown", "converging", "flat", "diverging"};
  return kNames.at(static_cast<size_t>(trend));
}

StabilityValidator::StabilityValidator(const torch::nn::Module& model,
                                       const StabilityOptions& options)
    : options_(options) {
  TORCH_CHECK(
      options.vanishing_norm >= 0 && options.vanishing_norm < options.exploding_norm &&
          options.vanishing_steps >= 1 && options.trend_steps >= int64_t{kFewestLosses},
      "StabilityValidator: expected 0 <= vanishing_norm < exploding_norm, vanishing_steps of at "
      "least 1 and trend_steps of at least 30");
  for (const auto& item : model.named_parameters()) watched_.push_back({item.key(), item.value()});
}

StabilityValidator::StabilityValidator(TrainStep& step, const StabilityOptions& options)
    : StabilityValidator(step.model(), options) {
  hook_ = step.on_gradients([this](const at::Tensor& loss) { check(loss); });
  step_ = &step;
}

StabilityValidator::~StabilityValidator() = default;

void StabilityValidator::check(const at::Tensor& loss) {
  TORCH_CHECK(!loss.defined() || loss.numel() == 1, "StabilityValidator: the loss has shape ",
              loss.sizes(), "; expected one number");
  const at::NoGradGuard no_grad;
  std::vector<Watched*> present;
  std::vector<at::Tensor> numbers;
  for (Watched& watched : watched_) {
    const at::Tensor& grad = watched.parameter.grad();
    if (!grad.defined() || grad.numel() == 0) continue;
    present.push_back(&watched);
    const at::Tensor values = grad.is_sparse() ? grad.coalesce()._values() : grad;
    numbers.push_back(
        at::linalg_vector_norm(values.element_size() < 4 ? values.to(at::kFloat) : values));
  }
  if (loss.defined()) numbers.push_back(loss.detach().reshape({}));
  if (numbers.empty()) return;
  for (at::Tensor& number : numbers) number = number.to(numbers[0].device());
  const at::Tensor read = at::stack(numbers).cpu().to(at::kDouble);
  const auto* values = read.const_data_ptr<double>();

  if (loss.defined()) {
    const double value = values[present.size()];
    if (!std::isfinite(value)) report(loss_, Instability::NonFiniteLoss, value);
    last_losses_.push_back(std::isfinite(value) ? value : INFINITY);
    if (std::ssize(last_losses_) > options_.trend_steps) last_losses_.pop_front();
    if (first_losses_.size() < kFewestLosses / 3) first_losses_.push_back(last_losses_.back());
  }
  const bool overflow =
      !std::all_of(values, values + present.size(), [](double x) { return std::isfinite(x); });
  const bool expected = overflow && step_ != nullptr && step_->scaler().is_enabled() &&
                        step_->scaler().get_scale() > step_->scaler().options().min_scale;
  for (size_t i = 0; i < present.size() && !expected; ++i) check_gradient(*present[i], values[i]);
  ++checks_;
}

void StabilityValidator::check_gradient(Watched& watched, double norm) {
  watched.small_in_a_row = norm < options_.vanishing_norm ? watched.small_in_a_row + 1 : 0;
  if (!std::isfinite(norm)) {
    report(watched, Instability::NonFiniteGradient, norm);
  } else if (norm > options_.exploding_norm) {
    report(watched, Instability::ExplodingGradient, norm);
  } else if (watched.small_in_a_row >= options_.vanishing_steps) {
    report(watched, Instability::VanishingGradient, norm);
  }
}

void StabilityValidator::report(Watched& watched, Instability kind, double value) {
  const unsigned bit = 1U << static_cast<unsigned>(kind);
  if ((watched.reported & bit) == 0) findings_.push_back({kind, watched.name, checks_, value});
  watched.reported |= bit;
}

bool StabilityValidator::stable() const {
  return std::ranges::count(findings_, Instability::VanishingGradient, &StabilityFinding::kind) ==
         std::ssize(findings_);
}

LossTrend StabilityValidator::trend() const {
  if (!last_losses_.empty() && !std::isfinite(last_losses_.back())) return LossTrend::Diverging;
  if (last_losses_.size() < kFewestLosses) return LossTrend::Unknown;
  const int64_t third = std::ssize(last_losses_) / 3;
  const std::vector<double> latest(last_losses_.end() - third, last_losses_.end());
  const double lately = change({last_losses_.begin(), last_losses_.begin() + third}, latest);
  if (lately < -0.02) return LossTrend::Converging;
  return lately > 0.1 || change(first_losses_, latest) > 0.1 ? LossTrend::Diverging
                                                             : LossTrend::Flat;
}

}  // namespace hearth
