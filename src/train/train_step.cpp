#include <c10/util/ScopeExit.h>
#include <hearth/device/log.hpp>
#include <hearth/train/train_step.hpp>
#include <torch/nn/module.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cmath>

#include "runtime/trained.hpp"
#include "runtime/window.hpp"
#include "train/closure.hpp"
#include "train/step_events.hpp"

namespace hearth {
namespace {

GradScalerOptions scaler_options(GradScalerOptions options, const HardwareManager& hardware) {
  options.enabled = options.enabled && hardware.settings().loss_scaling.value;
  return options;
}

/// True also where there is nothing to train.
bool trains_any(const std::vector<at::Tensor>& held, const std::vector<at::Tensor>& weights) {
  if (std::ranges::none_of(weights, &at::Tensor::requires_grad)) return true;
  return std::ranges::any_of(held, &at::Tensor::requires_grad) &&
         detail::outside_of(weights, held).size() < held.size();
}

std::vector<double> rates_of(const torch::optim::Optimizer& optimizer) {
  std::vector<double> rates;
  try {
    for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  } catch (const c10::Error&) {  // Options of the user's own class need not have a rate.
    return {};
  }
  return rates;
}

/// A user's function may give another share when it is asked again, so its rates are read now.
std::vector<double> rates_for_events(const torch::optim::Optimizer& optimizer,
                                     const Scheduler* scheduler) {
  std::vector<double> rates = rates_of(optimizer);
  if (scheduler == nullptr || scheduler->schedule().is_built_in()) return rates;
  for (size_t group = 0; group < rates.size(); ++group)
    rates[group] = scheduler->learning_rate(group);
  return rates;
}

/// Runs `work`, and `undo` if that throws. A failure of `undo` must not hide the first one.
template <class Work, class Undo>
auto or_else(const Work& work, const Undo& undo) {
  try {
    return work();
  } catch (...) {
    try {
      undo();
    } catch (const std::exception& error) {
      detail::log(LogLevel::Warning,
                  c10::str("TrainStep: a failed step could not be undone: ", error.what()));
    }
    throw;
  }
}

}  // namespace

TrainStep::TrainStep(HardwareManager& hardware, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer, const TrainStepOptions& options)
    : hardware_(hardware),
      model_(model),
      optimizer_(optimizer),
      options_(options),
      scaler_(scaler_options(options.scaler, hardware)),
      first_rates_(rates_of(optimizer)),
      closure_step_(std::make_unique<detail::ClosureStep>()),
      events_(std::make_unique<detail::StepEvents>()) {
  set_accumulation_steps(options.accumulation_steps);
  TORCH_CHECK(options.clip_norm >= 0, "TrainStep: clip_norm is ", options.clip_norm,
              "; expected a positive norm, or 0 for no clipping");
  const auto parameters = model.parameters();
  const auto placed = [&](const at::Tensor& p) { return p.device() == hardware.device(); };
  TORCH_CHECK(parameters.empty() || std::ranges::any_of(parameters, placed),
              "TrainStep: the model is on ", parameters[0].device(), " but the manager uses ",
              hardware.device(), "; call prepare_model first");
  TORCH_CHECK(!options.schedule || !options.lr_schedule,
              "TrainStep: both schedule and lr_schedule are set; expected one of them");
  detail::drop_repeats(optimizer);
  detail::check_precision(optimizer);
  const std::vector<at::Tensor> held = detail::held_by(optimizer);
  // Not an error, since a run may tune its inputs through a model that it leaves alone.
  if (!trains_any(held, parameters)) {
    detail::log(LogLevel::Warning,
                "TrainStep: the optimizer holds none of the model's parameters that need a "
                "gradient, so the model will "
                "not change");
  }
  if (options.schedule) scheduler_ = std::make_unique<WarmupCosine>(optimizer, *options.schedule);
  if (options.lr_schedule)
    scheduler_ = std::make_unique<Scheduler>(optimizer, *options.lr_schedule);
  window_ = std::make_unique<detail::Window>(held, detail::Buffers(with_buffers_));
}

TrainStep::TrainStep(HardwareManager& hardware, Replicas& model, torch::optim::Optimizer& optimizer,
                     const TrainStepOptions& options)
    : TrainStep(hardware, model.module(), optimizer, options) {
  if (model.ranks().world_size() == 1) return;
  wrapper_ = &model;
  model.adopt(detail::held_by(optimizer));
  model.agree();
}

TrainStep::~TrainStep() = default;

Replicas* TrainStep::replicas() const {
  return wrapper_ != nullptr ? wrapper_ : Replicas::of(detail::held_by(optimizer_));
}

Ranks* TrainStep::ranks() const {
  const Replicas* found = replicas();
  return found != nullptr ? &found->ranks() : nullptr;
}

void TrainStep::set_accumulation_steps(int64_t calls) {
  TORCH_CHECK(calls >= 1, "TrainStep: accumulation_steps is ", calls, "; expected at least 1");
  TORCH_CHECK(calls_ == 0, "TrainStep: an accumulation window is open; call flush() first");
  TORCH_CHECK(calls == 1 || !detail::is_lbfgs(optimizer_), "TrainStep: accumulation_steps is ",
              calls, ", but LBFGS evaluates its whole loss again; sum the parts within one call");
  options_.accumulation_steps = calls;
}

WarmupCosine& TrainStep::schedule() {
  TORCH_CHECK(
      options_.schedule,
      "TrainStep: there is no schedule; set TrainStepOptions::schedule, or use scheduler()");
  return static_cast<WarmupCosine&>(*scheduler_);
}

void TrainStep::set_lr_scheduler(torch::optim::LRScheduler& scheduler) {
  TORCH_CHECK(!scheduler_, "TrainStep: the options already set a schedule");
  lr_scheduler_ = &scheduler;
}

StepResult TrainStep::train(const LossFunction& compute_loss, double weight) {
  TORCH_CHECK(weight >= 0 && std::isfinite(weight), "TrainStep: weight is ", weight,
              "; expected 0 or a positive number");
  StepResult result;
  {
    const bool outer = std::exchange(events_->in_call, true);
    const auto leave = c10::make_scope_exit([&] { events_->in_call = outer; });
    events_->call_begins(*this);
    result = accumulate(compute_loss, weight);
  }
  events_->call_counted({result.loss, weight});
  if (calls_ == 0) count_step(result);
  return result;
}

StepResult TrainStep::accumulate(const LossFunction& compute_loss, double weight) {
  detail::Window::Call call(*window_, detail::held_by(optimizer_), detail::Buffers(with_buffers_));
  if (calls_ == 0) drop_gradients();  // Those from before are no part of this window.
  const bool last = calls_ + 1 == options_.accumulation_steps;
  const auto totals = last ? start_totals({weight_ + weight, true}) : nullptr;
  const at::Tensor loss = or_else(
      [&] {
        if (weight == 0) return at::Tensor();
        call.save_buffers();
        return loss_from(compute_loss);
      },
      [&] {
        if (Ranks* others = last ? ranks() : nullptr) others->fall_out_of_step();
        if (calls_ == 0) window_->close({});
        call.undo();
      });

  StepResult result = or_else(
      [&]() -> StepResult {
        if (last) return end_window({&compute_loss, loss}, weight, totals());
        // Assume a window of weights like the first, which keeps fp16 gradients in their usual
        // range.
        if (assumed_total_ == 0)
          assumed_total_ = weight * static_cast<double>(options_.accumulation_steps);
        if (weight > 0) detail::backward(share_of(loss, weight / assumed_total_));
        weight_ += weight;
        ++calls_;
        return {};
      },
      [&] {
        drop_gradients();
        call.undo();
        window_->abandon();
      });
  if (loss.defined()) result.loss = loss.detach();
  if (call.has_neighbours()) {
    // Their windows are not this one, so each call is judged alone.
    if (window_->rehearsing) {
      call.undo_neighbours_if(at::ones({}, at::kFloat));
    } else if (result.overflow.defined()) {
      call.undo_neighbours_if(result.overflow);
    } else if (!last && checks_gradients()) {
      call.undo_neighbours_if(result.loss.isfinite().logical_not().to(at::kFloat));
    }
  }
  if (last) window_->close(result.overflow);
  return result;
}

StepResult TrainStep::flush() {
  StepResult result;
  for (bool more = true; more;) {
    const Totals totals = start_totals({weight_, false})();
    more = totals.more;
    if (calls_ == 0 && totals.mean_weight == 0 && !more) break;
    {
      const detail::Window::Call call(*window_, detail::held_by(optimizer_),
                                      detail::Buffers(with_buffers_));
      if (calls_ == 0) drop_gradients();
      result = or_else([&] { return end_window({}, 0, totals); }, [&] { window_->abandon(); });
      window_->close(result.overflow);
    }
    // An empty window counts where another rank called the step, whose data position moves on.
    if (result.window_ended || more) count_step(result);
  }
  return result;
}

void TrainStep::discard_window() {
  const detail::Window::Call call(*window_, detail::held_by(optimizer_),
                                  detail::Buffers(with_buffers_));
  drop_gradients();
  window_->abandon();
}

std::function<TrainStep::Totals()> TrainStep::start_totals(Totals own) const {
  Ranks* others = ranks();
  if (others == nullptr) return [own] { return own; };
  const at::Tensor sums = at::tensor({own.mean_weight, own.more ? 1.0 : 0.0}, at::kDouble);
  return [sums, wait = others->start_sum(sums), size = others->world_size()] {
    wait();
    const auto* values = sums.const_data_ptr<double>();
    return Totals{values[0] / size, values[1] > 0};
  };
}

at::Tensor TrainStep::loss_from(const LossFunction& compute_loss) const {
  const AutocastGuard autocast = hardware_.autocast();
  at::Tensor loss = compute_loss();
  detail::check_loss(loss);
  return loss;
}

at::Tensor TrainStep::share_of(const at::Tensor& loss, double share) {
  if (!loss.defined()) return loss;
  const at::Tensor scaled = scaler_.scale(loss);
  return share == 1 ? scaled : scaled * share;
}

bool TrainStep::checks_gradients() const {
  return scaler_.is_enabled() || options_.skip_nonfinite.value_or(hardware_.device().is_cpu());
}

StepResult TrainStep::end_window(LastCall last, double weight, Totals totals) {
  const auto drop = c10::make_scope_exit([&] { drop_gradients(); });
  const double total = totals.mean_weight;
  if (total == 0) return {};
  if (assumed_total_ != 0 && assumed_total_ != total)
    detail::Gradients(optimizer_).multiply(assumed_total_ / total);
  last.share = weight / total;
  StepResult result{.window_ended = true};
  finish_gradients(last, result, /*with_hooks=*/true);
  if (scheduler_) scheduler_->prepare();
  if (!first_rates_.empty()) events_->rates = rates_for_events(optimizer_, scheduler_.get());
  if (closure_step_->may_need_closure(optimizer_)) {
    step_with_closure(last, result);
  } else {
    detail::step_unless(result.overflow, optimizer_);
  }
  if (!scaler_.is_enabled() && result.overflow.defined()) skipped_.record(result.overflow);
  if (scheduler_) scheduler_->step(result.overflow);
  if (lr_scheduler_ != nullptr && !result.skipped()) lr_scheduler_->step();
  scaler_.update_scale();
  return result;
}

void TrainStep::finish_gradients(const LastCall& last, StepResult& result, bool with_hooks) {
  const at::Tensor share = share_of(last.loss, last.share);
  if (Replicas* others = replicas()) {
    others->adopt(detail::held_by(optimizer_));
    others->backward(share);
  } else if (share.defined()) {
    detail::backward(share);
  }
  scaler_.unscale(optimizer_);
  if (with_hooks) gradient_hooks_(last.loss);
  const detail::Gradients gradients(optimizer_);
  if (options_.clip_norm > 0) result.grad_norm = gradients.norm();
  if (scaler_.is_enabled()) {
    result.overflow = scaler_.overflow(optimizer_);
  } else if (checks_gradients()) {
    const auto floats = at::device(hardware_.device()).dtype(at::kFloat);
    result.overflow = result.grad_norm.defined()
                          ? result.grad_norm.isfinite().logical_not().to(floats)
                          : gradients.multiply_and_check(at::ones({}, floats));
  }
  agree_on_checks(result);
  if (options_.clip_norm > 0) gradients.clip(result.grad_norm, options_.clip_norm);
}

/// A tensor that is not averaged makes the ranks' norms and overflows differ. The largest decides.
void TrainStep::agree_on_checks(const StepResult& result) const {
  const Replicas* others = replicas();
  if (others == nullptr || !others->has_local_tensors()) return;
  Ranks& all = others->ranks();
  for (const at::Tensor& number : {result.grad_norm, result.overflow}) {
    if (!number.defined()) continue;
    const at::Tensor of_each = at::zeros({all.world_size()}, at::kDouble);
    of_each[all.rank()] = number.item<double>();
    all.start_sum(of_each)();
    number.fill_(of_each.max().item<double>());
  }
}

void TrainStep::step_with_closure(const LastCall& last, StepResult& result) {
  if (result.skipped()) return;
  // Every rank's line search must see the same number.
  const auto mean_of = [&](const at::Tensor& loss) {
    Ranks* others = ranks();
    if (others == nullptr) return loss.defined() ? loss.detach() : loss;
    at::Tensor sum =
        at::tensor({loss.defined() ? loss.item<double>() * last.share : 0}, at::kDouble);
    others->start_sum(sum)();
    return sum.div_(others->world_size()).reshape({});
  };
  const c10::impl::LocalDispatchKeySet callers_modes = c10::impl::tls_local_dispatch_key_set();
  StepResult latest;
  const auto evaluate = [&]() -> std::optional<at::Tensor> {
    TORCH_CHECK(weight_ == 0, "TrainStep: the optimizer evaluates the loss again, which cannot ",
                "include the window's earlier calls; set accumulation_steps to 1");
    const c10::impl::ForceDispatchKeyGuard modes(callers_modes);
    const at::AutoGradMode with_graph(true);
    optimizer_.zero_grad();
    scaler_.abandon_step();
    LastCall again = last;
    if (last.loss.defined()) again.loss = loss_from(*last.compute_loss);
    finish_gradients(again, latest, /*with_hooks=*/false);
    if (latest.skipped()) return std::nullopt;
    return mean_of(again.loss);
  };
  detail::drop_repeats(optimizer_);
  if (!closure_step_->run(optimizer_, [&] { return mean_of(last.loss); }, evaluate))
    result.overflow = latest.overflow;
}

void TrainStep::count_step(const StepResult& result) {
  ++steps_;
  events_->step_counted(result);
  scaler_.check_progress();
  TORCH_CHECK(!skipped_.reached(options_.scaler.patience),
              "TrainStep: gradients were Inf or NaN for ", options_.scaler.patience,
              " steps in a row. Those steps left the weights untouched. Look for NaN in the data "
              "or the loss, or lower the learning rate");
  step_hooks_(result);
}

void TrainStep::drop_gradients() {
  optimizer_.zero_grad();
  scaler_.abandon_step();
  calls_ = 0;
  weight_ = 0;
  assumed_total_ = 0;
}

}  // namespace hearth
