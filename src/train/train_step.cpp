#include <hearth/runtime/detail/gradients.hpp>
#include <hearth/train/train_step.hpp>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cmath>

namespace hearth {
namespace {

GradScalerOptions scaler_options(GradScalerOptions options, const HardwareManager& hardware) {
  options.enabled = options.enabled && hardware.settings().loss_scaling.value;
  return options;
}

}  // namespace

TrainStep::TrainStep(HardwareManager& hardware, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer, const TrainStepOptions& options)
    : hardware_(hardware),
      optimizer_(optimizer),
      options_(options),
      scaler_(scaler_options(options.scaler, hardware)) {
  TORCH_CHECK(options.accumulation_steps >= 1, "TrainStep: accumulation_steps is ",
              options.accumulation_steps, "; expected at least 1");
  TORCH_CHECK(options.clip_norm >= 0, "TrainStep: clip_norm is ", options.clip_norm,
              "; expected a positive norm, or 0 for no clipping");
  const auto parameters = model.parameters();
  const auto placed = [&](const at::Tensor& p) { return p.device() == hardware.device(); };
  TORCH_CHECK(parameters.empty() || std::ranges::any_of(parameters, placed),
              "TrainStep: the model is on ", parameters[0].device(), " but the manager uses ",
              hardware.device(), "; call prepare_model first");
}

StepResult TrainStep::train_on(const at::Tensor& loss, double weight) {
  detail::check_loss(loss);
  TORCH_CHECK(weight > 0 && std::isfinite(weight), "TrainStep: weight is ", weight,
              "; expected a positive number");
  if (calls_ == 0) first_weight_ = weight;
  // Assume a full window of weights like the first, which keeps fp16 gradients in their usual
  // range. `apply_gradients` corrects the total.
  const double share = weight / first_weight_ / static_cast<double>(options_.accumulation_steps);
  try {
    const at::Tensor scaled = scaler_.scale(loss);
    detail::backward(share == 1 ? scaled : scaled * share);
  } catch (...) {
    drop_window();
    throw;
  }
  total_weight_ += weight / first_weight_;
  StepResult result = ++calls_ == options_.accumulation_steps ? flush() : StepResult();
  result.loss = loss.detach();
  return result;
}

StepResult TrainStep::flush() {
  if (calls_ == 0) return {};
  try {
    StepResult result = apply_gradients();
    drop_window();
    return result;
  } catch (...) {
    drop_window();
    throw;
  }
}

StepResult TrainStep::apply_gradients() {
  StepResult result{.loss = {}, .grad_norm = {}, .window_ended = true, .overflow = {}};
  const detail::Gradients gradients(optimizer_);
  const double correction = static_cast<double>(options_.accumulation_steps) / total_weight_;
  if (correction != 1) gradients.multiply(correction);
  scaler_.unscale(optimizer_);
  if (options_.clip_norm > 0) result.grad_norm = gradients.clip(options_.clip_norm);

  if (scaler_.is_enabled()) {
    result.overflow = at::scalar_tensor(scaler_.step(optimizer_) ? 0 : 1);
    scaler_.update();
    return result;
  }
  if (options_.skip_nonfinite.value_or(hardware_.device().is_cpu())) {
    const auto floats = at::device(hardware_.device()).dtype(at::kFloat);
    result.overflow = result.grad_norm.defined()
                          ? result.grad_norm.isfinite().logical_not()
                          : gradients.multiply_and_check(at::ones({}, floats));
  }
  if (!result.skipped()) {
    skipped_in_a_row_ = 0;
    detail::step(optimizer_);
  } else if (++skipped_in_a_row_ >= options_.scaler.patience) {
    TORCH_CHECK(false, "TrainStep: gradients were Inf or NaN for ",
                std::exchange(skipped_in_a_row_, 0),
                " steps in a row. Those steps left the weights untouched. Look for NaN in the data "
                "or the loss");
  }
  return result;
}

void TrainStep::drop_window() {
  optimizer_.zero_grad();
  scaler_.abandon_step();
  calls_ = 0;
  total_weight_ = 0;
}

}  // namespace hearth
