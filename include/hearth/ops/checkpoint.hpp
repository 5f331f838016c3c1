// Gradient checkpointing, which saves memory at the cost of a second forward pass. For checkpoint
// files, see `TrainingState`.
#pragma once

#include <ATen/ops/cat.h>
#include <hearth/ops/detail/recompute.hpp>

#include <cmath>

namespace hearth {

/// Returns `callee(args...)` and drops its activations. Backward calls it again, with the same
/// random numbers, autocast and forced path, and undoes what that call writes to buffers.
///
/// `callee` is a module holder, such as `torch::nn::Linear`, or a function. It returns a tensor, or
/// tuples, vectors and optionals of tensors. Gradients reach every tensor that it uses, whether
/// passed or captured. It and `args` are copied, so what they only refer to must live until
/// backward. It must not write to its arguments.
template <class Callee, class... Args>
auto checkpoint(Callee callee, Args... args) {
  if constexpr (requires { callee.ptr()->buffers(); }) {
    return detail::recomputed_in(
        *callee, [module = callee.get()](const Args&... all) { return module->forward(all...); },
        std::move(args)...);
  } else {
    return detail::recomputed(std::nullopt, std::move(callee), std::move(args)...);
  }
}

/// Returns `rnn(input, state)` for a `torch::nn::LSTM`, `GRU` or `RNN`, with a checkpoint for every
/// `segment` time steps. 0 takes the square root of the length. `input` has a batch dimension.
template <class Rnn, class State = std::tuple_element_t<
                         1, decltype(std::declval<Rnn&>()->forward(at::Tensor()))>>
std::tuple<at::Tensor, State> checkpoint_rnn(Rnn rnn, const at::Tensor& input,
                                             std::optional<std::type_identity_t<State>> state = {},
                                             int64_t segment = 0) {
  TORCH_CHECK(!rnn->options.bidirectional(),
              "checkpoint_rnn: a bidirectional layer cannot be cut in time; use checkpoint");
  const int64_t time = rnn->options.batch_first() ? 1 : 0;
  TORCH_CHECK(input.dim() == 3 && input.size(time) > 0, "checkpoint_rnn: input has shape ",
              input.sizes(), "; expected three dimensions and at least one time step");
  TORCH_CHECK(segment >= 0, "checkpoint_rnn: segment is ", segment, "; expected 0 or more");
  if (segment == 0) segment = static_cast<int64_t>(std::ceil(std::sqrt(input.size(time))));
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& part : input.split(segment, time)) {
    std::tie(outputs.emplace_back(), state) =
        state ? checkpoint(rnn, part, *state) : checkpoint(rnn, part);
  }
  return {at::cat(outputs, time), *state};
}

/// A second base class for modules that `HardwareConfig::gradient_checkpointing` should reach:
///
///     struct BlockImpl : torch::nn::Module, hearth::Checkpointable {
///       at::Tensor forward(const at::Tensor& x) { return checkpointed(&BlockImpl::run, x); }
///       at::Tensor run(const at::Tensor& x);
///     };
class HEARTH_API Checkpointable {
 public:
  /// Turns recomputation on or off for this module, but not for the modules within it.
  void set_checkpointing(bool on) { checkpointing_ = on; }
  /// Returns whether the module recomputes its activations in backward. At first it does not.
  [[nodiscard]] bool checkpointing() const { return checkpointing_; }

 protected:
  /// Calls the method, through `checkpoint` while checkpointing is on.
  template <class Self, class Result, class... Parameters>
  Result checkpointed(Result (Self::*method)(Parameters...),
                      const std::decay_t<Parameters>&... args) {
    Self& self = static_cast<Self&>(*this);
    if (!checkpointing_) return (self.*method)(args...);
    return detail::recomputed_in(
        self, [&self, method](const auto&... all) { return (self.*method)(all...); }, args...);
  }

 private:
  bool checkpointing_ = false;
};

}  // namespace hearth
