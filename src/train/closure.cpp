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

namespace hearth::detail {
namespace {

namespace optim = torch::optim;

/// Carries an overflow out through the optimizer's step.
struct Overflow : std::exception {};

class StepUndo {
 public:
  explicit StepUndo(optim::Optimizer& optimizer) : optimizer_(optimizer) {
    for (const at::Tensor& weight : held_by(optimizer))
      weights_.emplace_back(weight, weight.detach().clone());
    for (const auto& [key, state] : optimizer.state()) {
      auto& copy = states_[key] = state->clone();
      // That shares the tensors. LBFGS replaces all of them but this one.
      auto* lbfgs = dynamic_cast<optim::LBFGSParamState*>(copy.get());
      if (lbfgs != nullptr && lbfgs->prev_flat_grad().defined())
        lbfgs->prev_flat_grad(lbfgs->prev_flat_grad().clone());
    }
  }

  void apply() {
    const at::NoGradGuard no_grad;
    for (const auto& [weight, before] : weights_) weight.copy_(before);
    optimizer_.state() = std::move(states_);
  }

 private:
  optim::Optimizer& optimizer_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
  std::remove_reference_t<decltype(optimizer_.state())> states_;
};

/// Changes when a weight or a gradient is written, or a gradient is dropped.
int64_t count_writes(const std::vector<at::Tensor>& weights) {
  constexpr int64_t kDropped = int64_t{1} << 32;
  int64_t writes = 0;
  for (const at::Tensor& weight : weights)
    writes += weight._version() + (weight.grad().defined() ? weight.grad()._version() : kDropped);
  return writes;
}

}  // namespace

bool may_use_closure(optim::Optimizer& optimizer) {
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
  std::optional<StepUndo> undo;
  if (evaluates_ || is_lbfgs(optimizer)) undo.emplace(optimizer);
  const std::vector<at::Tensor> weights = held_by(optimizer);
  const int64_t writes = count_writes(weights);
  bool first = true;
  const auto closure = [&] {
    if (std::exchange(first, false) && count_writes(weights) == writes) return present();
    evaluates_ = true;
    at::autocast::clear_cache();
    const std::optional<at::Tensor> loss = evaluate();
    if (loss) return *loss;
    TORCH_CHECK(undo, "TrainStep: the gradients held Inf or NaN when the optimizer's first step ",
                "evaluated the loss again, and it may have moved the weights by then");
    throw Overflow();
  };
  try {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    optimizer.step(closure);
  } catch (const Overflow&) {
    if (undo) undo->apply();
    return false;
  } catch (...) {
    if (undo) undo->apply();
    throw;
  }
  at::autocast::clear_cache();
  return true;
}

}  // namespace hearth::detail
