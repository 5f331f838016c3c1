#include "train/closure.hpp"

#include <ATen/autocast_mode.h>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "runtime/trained.hpp"
#include "train/state_part.hpp"

namespace hearth::detail {
namespace {

namespace optim = torch::optim;

/// Carries an overflow out through the optimizer's step.
struct Overflow : std::exception {};

using States = std::remove_reference_t<decltype(std::declval<optim::Optimizer&>().state())>;

/// No value where a state of the user's own class does not implement `clone`.
std::optional<States> copy_states(const optim::Optimizer& optimizer) {
  States copies;
  for (const auto& [key, state] : optimizer.state()) {
    auto& copy = copies[key];
    try {
      if (state) copy = state->clone();
    } catch (const c10::Error&) {
      return std::nullopt;
    }
    // That shares the tensors. LBFGS replaces all of them but this one.
    auto* lbfgs = dynamic_cast<optim::LBFGSParamState*>(copy.get());
    if (lbfgs != nullptr && lbfgs->prev_flat_grad().defined())
      lbfgs->prev_flat_grad(lbfgs->prev_flat_grad().clone());
  }
  return copies;
}

class StepUndo {
 public:
  StepUndo(optim::Optimizer& optimizer, bool on_host)
      : optimizer_(optimizer), states_(copy_states(optimizer)) {
    for (const at::Tensor& weight : held_by(optimizer)) {
      const c10::Device device = on_host ? at::kCPU : weight.device();
      weights_.push_back({weight, weight.detach().to(device, false, /*copy=*/true), weight.grad()});
    }
  }

  void apply() {
    const at::NoGradGuard no_grad;
    for (const auto& [weight, before, grad] : weights_) weight.copy_(before).mutable_grad() = grad;
    if (states_) optimizer_.state() = std::move(*states_);
  }

 private:
  optim::Optimizer& optimizer_;
  std::vector<std::array<at::Tensor, 3>> weights_;  // each with its old values and its gradient
  std::optional<States> states_;
};

/// Changes when a weight or a gradient is written, or a gradient is dropped.
int64_t count_writes(const std::vector<at::Tensor>& weights) {
  constexpr int64_t kDropped = int64_t{1} << 32;
  int64_t writes = 0;
  for (const at::Tensor& weight : weights)
    writes += weight._version() + (weight.grad().defined() ? weight.grad()._version() : kDropped);
  return writes;
}

bool asks_for_closure(const std::exception& error) {
  const std::string message = message_of(error);
  return dynamic_cast<const std::bad_function_call*>(&error) != nullptr ||
         message.find("closure") != std::string_view::npos ||
         message.find("Closure") != std::string_view::npos;
}

/// Returns false, with nothing changed, if the optimizer asks for a closure.
bool step_without_closure(optim::Optimizer& optimizer) {
  StepUndo undo(optimizer, /*on_host=*/true);
  try {
    step_unless({}, optimizer);
    return true;
  } catch (const std::exception& error) {
    undo.apply();
    if (asks_for_closure(error)) return false;
    throw;
  }
}

}  // namespace

bool ClosureStep::may_need_closure(optim::Optimizer& optimizer) const {
  if (needs_closure_) return *needs_closure_;
  const std::type_info& type = typeid(optimizer);
  return as_device_optimizer(optimizer) == nullptr && type != typeid(optim::SGD) &&
         type != typeid(optim::Adam) && type != typeid(optim::AdamW) &&
         type != typeid(optim::RMSprop) && type != typeid(optim::Adagrad);
}

bool is_lbfgs(const optim::Optimizer& optimizer) {
  return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr;
}

bool ClosureStep::run(optim::Optimizer& optimizer, const std::function<at::Tensor()>& present,
                      const std::function<std::optional<at::Tensor>()>& evaluate) {
  if (!needs_closure_) needs_closure_ = is_lbfgs(optimizer) || !step_without_closure(optimizer);
  if (!*needs_closure_) return true;
  StepUndo undo(optimizer, /*on_host=*/false);
  const std::vector<at::Tensor> weights = held_by(optimizer);
  const int64_t writes = count_writes(weights);
  bool first = true;
  const auto closure = [&] {
    if (std::exchange(first, false) && count_writes(weights) == writes) return present();
    at::autocast::clear_cache();
    const std::optional<at::Tensor> loss = evaluate();
    if (loss) return *loss;
    throw Overflow();
  };
  try {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    optimizer.step(closure);
  } catch (const Overflow&) {
    undo.apply();
    return false;
  } catch (...) {
    undo.apply();
    throw;
  }
  at::autocast::clear_cache();
  return true;
}

}  // namespace hearth::detail
