// The machinery of `checkpoint`.
#pragma once

#include <c10/core/GradMode.h>
#include <hearth/detail/export.hpp>
#include <hearth/detail/tensors_in.hpp>

#include <functional>
#include <memory>
#include <optional>

namespace hearth::detail {

using Tensors = std::vector<at::Tensor>;

/// Watches one call, from its construction to `finish`.
class HEARTH_API Recording {
 public:
  /// `buffers` are all that the call may write to. Without them, its ops are watched for writes.
  Recording(Tensors inputs, const std::optional<Tensors>& buffers);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  /// Replaces the graph behind `outputs` with one node, which calls `again` in backward.
  void finish(const std::vector<at::Tensor*>& outputs, std::function<Tensors()> again);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

template <class F, class... Args>
auto recomputed(const std::optional<Tensors>& buffers, F function, Args... args) {
  if (!c10::GradMode::is_enabled()) return std::invoke(function, std::as_const(args)...);
  Recording recording(tensors_in(args...), buffers);
  auto call = [function = std::move(function), ... args = std::move(args)]() mutable {
    return std::invoke(function, std::as_const(args)...);
  };
  auto result = call();
  std::vector<at::Tensor*> outputs;
  for_each_tensor(result, [&](at::Tensor& output) { outputs.push_back(&output); });
  recording.finish(outputs, [call = std::move(call)]() mutable { return tensors_in(call()); });
  return result;
}

/// `function` uses `module`, whose owners it joins if it has any.
template <class Module, class F, class... Args>
auto recomputed_in(Module& module, F function, Args... args) {
  return recomputed(
      module.buffers(),
      [&module, function, owner = module.weak_from_this().lock(),
       training = module.is_training()](const Args&... all) {
        TORCH_CHECK(module.is_training() == training, "checkpoint: ", module.name(),
                    " was switched between train() and eval() after its forward");
        return function(all...);
      },
      std::move(args)...);
}

}  // namespace hearth::detail
