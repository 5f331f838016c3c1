#pragma once

#include <ATen/core/Generator.h>
#include <hearth/train/train_step.hpp>

#include <filesystem>

namespace torch::optim {
class ReduceLROnPlateauScheduler;
}

namespace hearth {

namespace detail {
struct StatePart;
}

/// The options of `TrainingState::save`.
struct SaveStateOptions {
  /// How many checkpoints to keep. The path is always the newest. For "run/a.safetensors", the
  /// earlier ones are "run/a.old-N.safetensors", where N counts up. With 1, no other file is
  /// touched.
  int64_t keep = 1;
};

/// The options of `TrainingState::load` and `TrainingState::resume`.
struct LoadStateOptions {
  /// Whether a setting that differs from the saved run's is an error, and not a warning.
  bool strict = false;
};

/// Everything that a run needs to go on exactly where it was:
///
///     hearth::TrainingState state(step);
///     state.resume("run/checkpoint.safetensors");
///     while (step.steps() < total) {
///       step(...);
///       if (step.steps() % 100 == 0) state.save("run/checkpoint.safetensors");
///     }
///
/// It refers to its parts, which must outlive it. LibTorch's default generators are always among
/// them. With several ranks, all call `save`, `load` and `resume` together, on a path that all can
/// read. Rank 0 writes, and any number of ranks can load.
class HEARTH_API TrainingState {
 public:
  /// Starts without parts, for a loop without `TrainStep` in one process.
  TrainingState() = default;
  /// Starts without parts, for a loop without `TrainStep` on the ranks of a `ProcessGroup`.
  explicit TrainingState(Ranks& ranks) : ranks_(&ranks) {}
  /// Adds "model", "optimizer", "scaler", "steps" and, where the step has them, "schedule" and
  /// "lr_scheduler".
  explicit TrainingState(TrainStep& step);

  /// Adds a module's parameters and buffers. In every `add`, a name holds no dot and is used once.
  TrainingState& add(const std::string& name, torch::nn::Module& module);
  /// Adds an optimizer's state, with its weights that are in no other part. An optimizer that is
  /// not one of LibTorch's or Hearth's own classes must implement `save` and `load`.
  TrainingState& add(const std::string& name, torch::optim::Optimizer& optimizer);
  /// Adds a scheduler's count of steps. The rates are saved with the optimizer.
  TrainingState& add(const std::string& name, torch::optim::LRScheduler& scheduler);
  /// Adds the scheduler's best metric so far, and its counts of steps.
  TrainingState& add(const std::string& name, torch::optim::ReduceLROnPlateauScheduler& scheduler);
  /// Adds the scale and its counters, as in `GradScaler::State`.
  TrainingState& add(const std::string& name, GradScaler& scaler);
  /// Adds the state of a random generator of your own.
  TrainingState& add(const std::string& name, const at::Generator& generator);
  /// Adds a tensor, which must be defined. It is loaded in place.
  TrainingState& add(const std::string& name, at::Tensor& tensor);
  /// Adds a whole number, such as the epoch. `load` overwrites the variable.
  TrainingState& add(const std::string& name, int64_t& value);
  /// Adds a real number, such as the best loss so far. `load` overwrites the variable.
  TrainingState& add(const std::string& name, double& value);
  /// Adds a string. `load` overwrites the variable.
  TrainingState& add(const std::string& name, std::string& text);

  /// Adds anything else that has `state_dict` and `load_state_dict`, such as a `Scheduler`.
  template <class T>
    requires requires(T& part) { part.load_state_dict(TensorMap(part.state_dict())); }
  TrainingState& add(const std::string& name, T& part) {
    const Schedule* schedule = nullptr;
    if constexpr (std::derived_from<T, Scheduler>) schedule = &part.schedule();
    return add_state_dict(
        name, [&part] { return TensorMap(part.state_dict()); },
        [&part](const TensorMap& state) { part.load_state_dict(state); }, schedule);
  }

  /// Works like `add`, for a part that each rank has its own of, such as a generator or a data
  /// position. Otherwise all ranks get rank 0's back, and `save` warns where they differ.
  template <class T>
  TrainingState& add_per_rank(const std::string& name, T&& part) {
    return add(name, std::forward<T>(part)).keep_per_rank(name);
  }
  /// Does the same for a part that is there already, such as "optimizer". It passes through the
  /// ranks' memory.
  TrainingState& keep_per_rank(const std::string& name);

  /// Notes a setting of your own, such as the context length. It is saved, and never restored:
  /// `load` names it if the saved run had another value.
  TrainingState& note(const std::string& name, const std::string& value);
  /// Notes a setting that is a real number, such as a dropout rate.
  TrainingState& note(const std::string& name, double value);
  /// Notes a setting that is a whole number or a bool.
  template <std::integral T>
  TrainingState& note(const std::string& name, T value) {
    return note(name, std::to_string(value));
  }

  /// Replaces the file atomically, and syncs it. Throws within an accumulation window.
  void save(const std::filesystem::path& path, const SaveStateOptions& options = {}) const;

  /// Throws, and changes nothing, if the file is damaged, newer, or does not fit the parts. What
  /// the file holds beyond them is passed over. A warning names each setting that differs from the
  /// saved run's, and says which value holds.
  void load(const std::filesystem::path& path, const LoadStateOptions& options = {});

  /// Calls `load` if the file exists, and returns whether it did.
  bool resume(const std::filesystem::path& path, const LoadStateOptions& options = {});

  /// Calls `trial`, then puts back all parts, the weights' gradients and the modules' modes, even
  /// if it threw. Meanwhile it keeps a copy of them in main memory.
  void preserve(const std::function<void()>& trial);

  /// Returns the `ProcessGroup` that saves and loads together, or null.
  [[nodiscard]] Ranks* ranks() const { return step_ != nullptr ? step_->ranks() : ranks_; }

 private:
  TrainingState& add(detail::StatePart part);
  TrainingState& add_state_dict(const std::string& name, const std::function<TensorMap()>& save,
                                const std::function<void(const TensorMap&)>& load,
                                const Schedule* schedule = nullptr);
  void check_window() const;
  [[nodiscard]] std::vector<std::shared_ptr<detail::StatePart>> parts() const;
  [[nodiscard]] std::map<std::string, std::string> settings() const;

  std::vector<std::shared_ptr<detail::StatePart>> parts_;
  std::map<std::string, std::string> notes_;
  TrainStep* step_ = nullptr;
  Ranks* ranks_ = nullptr;
};

}  // namespace hearth
