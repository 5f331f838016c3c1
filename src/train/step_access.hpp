// The parts of a TrainStep that its companions need, and users don't.
#pragma once

#include <hearth/train/training_state.hpp>

namespace hearth::detail {

struct StepAccess {
  static int64_t& steps(TrainStep& step) { return step.steps_; }
  static Replicas*& replicas(TrainStep& step) { return step.replicas_; }
  static auto& observer(TrainStep& step) { return step.observer_; }
  static Ranks* ranks(TrainStep& step) {
    return step.replicas_ != nullptr ? &step.replicas_->ranks() : nullptr;
  }
  static Ranks* ranks(const TrainingState& state) { return state.ranks_; }
  static void drop_window(TrainStep& step) { step.drop_window(); }

  /// The host's part of a step whose device work was replayed.
  static void count_replay(TrainStep& step) {
    ++step.steps_;
    step.check_progress();
    step.scaler_.check_progress();
  }
};

}  // namespace hearth::detail
