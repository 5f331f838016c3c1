#pragma once

#include <hearth/runtime/detail/replicas.hpp>
#include <hearth/train/hook.hpp>

#include <exception>

namespace hearth {

class TrainStep;

/// While it lives, SIGTERM and Ctrl-C ask the run to stop at the next step's end:
///
///     hearth::StopHandler stop(step, [&] { state.save("run/checkpoint.safetensors"); });
///     while (step.steps() < total && !stop.stopped()) step(...);
///
/// With several ranks all make one, and a signal to any of them stops all after the same step. A
/// second Ctrl-C ends the process at once.
class HEARTH_API StopHandler {
 public:
  /// Calls `save` once, on all ranks, within the call of `step` that ends the window. That may be
  /// `flush`, which ranks with uneven numbers of calls still owe each other after they stop.
  explicit StopHandler(TrainStep& step, std::function<void()> save = {});
  /// Makes a handler for a loop without `TrainStep`, which calls `poll` itself.
  StopHandler();
  /// Does the same on the ranks of a `ProcessGroup`.
  explicit StopHandler(Ranks& ranks);

  /// Puts back the earlier handlers, and passes on to them a signal that stopped nothing.
  ~StopHandler();
  StopHandler(const StopHandler&) = delete;
  StopHandler& operator=(const StopHandler&) = delete;

  /// Looks for a signal now, saves if there is one, and returns `stopped()`. All ranks call it.
  bool poll();

  /// Returns whether the run should stop, which is the same on all ranks. It changes only at a
  /// step's end and in `poll`.
  [[nodiscard]] bool stopped() const { return signal_ != 0; }
  /// Returns SIGTERM or SIGINT once `stopped()`, and 0 before.
  [[nodiscard]] int signal() const { return signal_; }

 private:
  TrainStep* step_ = nullptr;
  Ranks* ranks_ = nullptr;
  std::function<void()> save_;
  Hook hook_;
  int signal_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace hearth
