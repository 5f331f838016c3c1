#include <c10/util/ScopeExit.h>
#include <hearth/device/log.hpp>
#include <hearth/train/train_step.hpp>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cmath>
#include <unordered_set>

namespace hearth {
namespace {

GradScalerOptions scaler_options(GradScalerOptions options, const HardwareManager& hardware) {
  options.enabled = options.enabled && hardware.settings().loss_scaling.value;
  return options;
}

/// True also where there is nothing to train.
bool trains_any(const torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& weights) {
  std::unordered_set<const void*> held;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& p : group.params()) held.insert(p.unsafeGetTensorImpl());
  }
  const auto is_held = [&](const at::Tensor& p) { return held.contains(p.unsafeGetTensorImpl()); };
  return std::ranges::none_of(weights, &at::Tensor::requires_grad) ||
         std::ranges::any_of(weights, is_held);
}

}  // namespace

TrainStep::TrainStep(HardwareManager& hardware, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer, const TrainStepOptions& options)
    : hardware_(hardware),
      model_(model),
      optimizer_(optimizer),
      options_(options),
      scaler_(scaler_options(options.scaler, hardware)) {
  set_accumulation_steps(options.accumulation_steps);
  TORCH_CHECK(options.clip_norm >= 0, "TrainStep: clip_norm is ", options.clip_norm,
              "; expected a positive norm, or 0 for no clipping");
  const auto parameters = model.parameters();
  const auto placed = [&](const at::Tensor& p) { return p.device() == hardware.device(); };
  TORCH_CHECK(parameters.empty() || std::ranges::any_of(parameters, placed),
              "TrainStep: the model is on ", parameters[0].device(), " but the manager uses ",
              hardware.device(), "; call prepare_model first");
  // Not an error, since a run may tune its inputs through a model that it leaves alone.
  if (!trains_any(optimizer, parameters)) {
    detail::log(LogLevel::Warning,
                "TrainStep: the optimizer holds none of the model's parameters, so the model will "
                "not change");
  }
  if (options.schedule) schedule_.emplace(optimizer, *options.schedule);
}

TrainStep::TrainStep(HardwareManager& hardware, detail::Replicas& model,
                     torch::optim::Optimizer& optimizer, const TrainStepOptions& options)
    : TrainStep(hardware, model.module(), optimizer, options) {
  if (model.ranks().world_size() > 1) replicas_ = &model;
}

void TrainStep::set_accumulation_steps(int64_t calls) {
  TORCH_CHECK(calls >= 1, "TrainStep: accumulation_steps is ", calls, "; expected at least 1");
  TORCH_CHECK(calls_ == 0, "TrainStep: an accumulation window is open; call flush() first");
  options_.accumulation_steps = calls;
}

WarmupCosine& TrainStep::schedule() {
  TORCH_CHECK(schedule_, "TrainStep: there is no schedule; set TrainStepOptions::schedule");
  return *schedule_;
}

StepResult TrainStep::train(const std::function<at::Tensor()>& compute_loss, double weight) {
  TORCH_CHECK(weight >= 0 && std::isfinite(weight), "TrainStep: weight is ", weight,
              "; expected 0 or a positive number");
  if (calls_ == 0) drop_window();  // Gradients from before are no part of this window.
  const bool last = calls_ + 1 == options_.accumulation_steps;
  const auto totals = last ? start_totals({weight_ + weight, true}) : nullptr;
  at::Tensor loss;
  if (weight > 0) {
    auto on_error = c10::make_scope_exit([&] {
      if (last && replicas_ != nullptr) replicas_->ranks().fall_out_of_step();
    });
    const AutocastGuard autocast = hardware_.autocast();
    loss = compute_loss();
    detail::check_loss(loss);
    on_error.release();
  }

  auto drop = c10::make_scope_exit([&] { drop_window(); });
  StepResult result;
  if (last) {
    result = end_window(loss, weight, totals());
  } else {
    // Assume a window of weights like the first, which keeps fp16 gradients in their usual range.
    if (assumed_total_ == 0) {
      assumed_total_ = weight * static_cast<double>(options_.accumulation_steps);
    }
    if (weight > 0) detail::backward(share_of(loss, weight / assumed_total_));
    weight_ += weight;
    ++calls_;
    drop.release();
  }
  if (loss.defined()) result.loss = loss.detach();
  return result;
}

StepResult TrainStep::flush() {
  StepResult result;
  for (bool more = true; more;) {
    const Totals totals = start_totals({weight_, false})();
    more = totals.more;
    if (calls_ == 0 && totals.mean_weight == 0 && !more) break;
    if (calls_ == 0) drop_window();
    const auto drop = c10::make_scope_exit([&] { drop_window(); });
    result = end_window({}, 0, totals);
  }
  return result;
}

std::function<TrainStep::Totals()> TrainStep::start_totals(Totals own) const {
  if (replicas_ == nullptr) return [own] { return own; };
  detail::Ranks& ranks = replicas_->ranks();
  const at::Tensor sums = at::tensor({own.mean_weight, own.more ? 1.0 : 0.0}, at::kDouble);
  return [sums, wait = ranks.start_sum(sums), size = ranks.world_size()] {
    wait();
    const auto* values = sums.const_data_ptr<double>();
    return Totals{values[0] / size, values[1] > 0};
  };
}

at::Tensor TrainStep::share_of(const at::Tensor& loss, double share) {
  const at::Tensor scaled = scaler_.scale(loss);
  return share == 1 ? scaled : scaled * share;
}

StepResult TrainStep::end_window(const at::Tensor& loss, double weight, Totals totals) {
  const double total = totals.mean_weight;
  if (total == 0) {
    steps_ += static_cast<int64_t>(totals.more);  // The data position moves on all the same.
    return {};
  }
  if (assumed_total_ != 0 && assumed_total_ != total) {
    detail::Gradients(optimizer_).multiply(assumed_total_ / total);
  }
  const at::Tensor share = loss.defined() ? share_of(loss, weight / total) : loss;
  if (replicas_ != nullptr) {
    replicas_->backward(share);
  } else if (share.defined()) {
    detail::backward(share);
  }
  return apply_gradients(loss);
}

StepResult TrainStep::apply_gradients(const at::Tensor& loss) {
  StepResult result{.window_ended = true};
  const detail::Gradients gradients(optimizer_);
  scaler_.unscale(optimizer_);
  if (observer_) observer_(loss);
  if (options_.clip_norm > 0) result.grad_norm = gradients.clip(options_.clip_norm);

  if (scaler_.is_enabled()) {
    result.overflow = scaler_.step(optimizer_).overflow;
  } else {
    if (options_.skip_nonfinite.value_or(hardware_.device().is_cpu())) {
      const auto floats = at::device(hardware_.device()).dtype(at::kFloat);
      result.overflow = result.grad_norm.defined()
                            ? result.grad_norm.isfinite().logical_not().to(floats)
                            : gradients.multiply_and_check(at::ones({}, floats));
      skipped_.record(result.overflow);
    }
    detail::step_unless(result.overflow, optimizer_);
  }
  if (schedule_) schedule_->step(result.overflow);
  ++steps_;
  scaler_.update();
  check_progress();
  return result;
}

void TrainStep::check_progress() {
  TORCH_CHECK(!skipped_.reached(options_.scaler.patience),
              "TrainStep: gradients were Inf or NaN for ", options_.scaler.patience,
              " steps in a row. Those steps left the weights untouched. Look for NaN in the data "
              "or the loss, or lower the learning rate");
}

void TrainStep::drop_window() {
  optimizer_.zero_grad();
  scaler_.abandon_step();
  calls_ = 0;
  weight_ = 0;
  assumed_total_ = 0;
}

}  // namespace hearth
