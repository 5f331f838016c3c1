#pragma once

#include <ATen/core/Generator.h>
#include <hearth/train/train_step.hpp>

#include <filesystem>

namespace hearth {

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
  TrainingState() = default;
  /// For a loop without `TrainStep` on the ranks of a `ProcessGroup`.
  explicit TrainingState(detail::Ranks& ranks) : ranks_(&ranks) {}
  /// Adds "model", "optimizer", "scaler", "steps" and, if there is one, "schedule".
  explicit TrainingState(TrainStep& step);

  /// A name holds no dot, and is used once.
  TrainingState& add(const std::string& name, torch::nn::Module& module);
  /// The optimizer must implement `save` and `load`, as all of LibTorch's and Hearth's do.
  TrainingState& add(const std::string& name, torch::optim::Optimizer& optimizer);
  TrainingState& add(const std::string& name, GradScaler& scaler);
  TrainingState& add(const std::string& name, const at::Generator& generator);
  TrainingState& add(const std::string& name, at::Tensor& tensor);  ///< Loaded in place.
  TrainingState& add(const std::string& name, int64_t& value);
  TrainingState& add(const std::string& name, double& value);
  TrainingState& add(const std::string& name, std::string& text);

  /// Anything else, such as a `WarmupCosine` or your own type.
  template <class T>
    requires requires(T& part) { part.load_state_dict(TensorMap(part.state_dict())); }
  TrainingState& add(const std::string& name, T& part) {
    return add({name, [&part] { return TensorMap(part.state_dict()); },
                [&part](const TensorMap& state) { part.load_state_dict(state); }});
  }

  /// Replaces the file atomically, and syncs it. Throws within an accumulation window.
  void save(const std::filesystem::path& path) const;

  /// Throws, and changes nothing, if the file is damaged, newer, or does not fit the parts. What
  /// the file holds beyond them is passed over.
  void load(const std::filesystem::path& path);

  /// `load` if the file exists. Returns whether it did.
  bool resume(const std::filesystem::path& path);

  /// Calls `trial`, then puts back all parts, and the modules' gradients and modes, even if it
  /// threw. Meanwhile it keeps a copy of them in main memory.
  void preserve(const std::function<void()>& trial);

  /// The `ProcessGroup` that saves and loads together, or null.
  [[nodiscard]] detail::Ranks* ranks() const { return ranks_; }

 private:
  struct Part {
    std::string name;
    std::function<TensorMap()> save;
    std::function<void(const TensorMap&)> load;
    /// Its tensors are overwritten in place, which cannot fail once names and shapes are checked.
    bool in_place = false;
  };

  TrainingState& add(Part part);
  void check_window() const;
  void apply(const TensorMap& tensors, bool in_place, const std::string& source);
  [[nodiscard]] TensorMap copy(bool with_in_place) const;

  std::vector<Part> parts_;
  std::vector<torch::nn::Module*> modules_;
  TrainStep* step_ = nullptr;
  detail::Ranks* ranks_ = nullptr;
};

}  // namespace hearth
