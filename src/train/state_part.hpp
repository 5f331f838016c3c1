// What a TrainingState needs of each of its parts.
#pragma once

#include <hearth/train/training_state.hpp>

#include "train/stored_tensor.hpp"

namespace hearth::detail {

/// Hyperparameters by name, as text.
using RunSettings = std::map<std::string, std::string>;

/// With the fewest digits that give the number back.
std::string setting_text(double value);
std::string setting_text(float value);

/// A load in two stages. In the first, any part may refuse, and each either changes nothing or says
/// how to undo it. In the second, large tensors are overwritten, which only a failing disk stops.
struct Restore {
  struct Difference {
    std::string what;
    std::string holds;
  };

  void differs(const std::string& name, const std::string& saved, const std::string& present,
               bool saved_holds);
  /// Notes each setting that both have, with unequal values.
  void compare(const RunSettings& saved, const RunSettings& present, bool saved_holds);

  /// The tensors of the parts that are loaded in place.
  std::vector<at::Tensor> placed = {};
  /// False where nothing can be refused, which spares the copies for `undo`.
  bool may_refuse = true;
  std::vector<std::function<void()>> undo = {};
  std::vector<std::function<void()>> finish = {};
  std::vector<Difference> differences = {};
};

struct StatePart {
  std::string name;
  /// The tensors share the part's memory. `placed` is as in `Restore`.
  std::function<TensorMap(const std::vector<at::Tensor>& placed)> save;
  std::function<void(const StoredMap& saved, Restore& restore)> load;
  /// Those that are saved, and never restored.
  std::function<RunSettings()> settings = [] { return RunSettings(); };
  torch::nn::Module* module = nullptr;
  torch::optim::Optimizer* optimizer = nullptr;
  /// Its tensors are overwritten in the second stage.
  bool in_place = false;
  bool per_rank = false;
  /// A file without it gives a warning, and is not refused.
  bool optional = false;
  bool warned_of_ranks = false;
};

using StateParts = std::vector<std::shared_ptr<StatePart>>;

/// A part that is small enough to be read whole, and to be copied for an undo.
StatePart small_part(const std::string& name, const std::function<TensorMap()>& save,
                     const std::function<void(const TensorMap&)>& load);

/// `step` is the one that steps the optimizer, or null.
StatePart optimizer_part(const std::string& name, torch::optim::Optimizer& optimizer,
                         const TrainStep* step);

StatePart lr_scheduler_part(const std::string& name, torch::optim::LRScheduler& scheduler);

/// In main memory.
TensorMap copy_of(const TensorMap& tensors);

std::string message_of(const std::exception& error);

}  // namespace hearth::detail
