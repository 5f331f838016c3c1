// What a TrainStep tells Hearth's own observers, such as Metrics, beyond its public hooks.
#pragma once

#include <hearth/train/train_step.hpp>

#include "runtime/window.hpp"

namespace hearth::detail {

struct StepEvents {
  struct Call {
    at::Tensor loss;  ///< Undefined at weight 0.
    double weight;
  };

  static StepEvents& of(const TrainStep& step) { return *step.events_; }
  /// Whether the step is being recorded as a graph, so that its tensors hold no values yet.
  static bool is_recording(const TrainStep& step) { return step.window_->recording; }

  /// A replayed step has neither of these two.
  Hooks<TrainStep> call_begins;
  Hooks<Call> call_counted;
  /// Before the `on_step` hooks, one of which may save a checkpoint.
  Hooks<StepResult> step_counted;
  /// Before a `TrainingState` of the step is saved.
  Hooks<TrainStep> save_begins;

  bool in_call = false;
  /// What each group's options showed at the optimizer's last step, before a schedule moved on.
  /// Under a schedule that is a user's function, the rates themselves.
  std::vector<double> rates;
};

/// Marks what this thread does meanwhile as a trial, which is no part of the run.
class TrialScope {
 public:
  TrialScope() { ++depth(); }
  ~TrialScope() { --depth(); }
  TrialScope(const TrialScope&) = delete;
  TrialScope& operator=(const TrialScope&) = delete;

  static bool is_open() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int scopes = 0;
    return scopes;
  }
};

}  // namespace hearth::detail
