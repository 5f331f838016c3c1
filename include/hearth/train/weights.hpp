// A module's weights by the names that Python's `state_dict` gives them.
#pragma once

#include <hearth/train/safetensors.hpp>

#include <vector>

namespace torch::nn {
class Module;
}

namespace hearth {

/// Says how `load_weights` matches names.
struct LoadWeightsOptions {
  /// Whether missing and unexpected names are errors. A wrong shape always is.
  bool strict = true;
  /// Only names that begin with this count, without it. "model." reads a `TrainingState`'s file.
  std::string prefix = {};
};

/// The options of `save_weights`.
struct SaveWeightsOptions {
  /// Writes a tied weight under its first name alone, as `load_model` of Python's safetensors
  /// expects. Otherwise it is written under each, as `load_state_dict` expects.
  bool tied_once = false;
};

/// The names that `load_weights` could not match. With `strict`, there are none.
struct LoadedWeights {
  std::vector<std::string> missing = {};     ///< The module has them, and they keep their values.
  std::vector<std::string> unexpected = {};  ///< The module has no place for them.
};

/// Returns the module's parameters and buffers. They share the module's memory.
HEARTH_API TensorMap weights_of(const torch::nn::Module& module);

/// Copies into the module, which keeps its types, devices and strides. Tied weights need only one
/// of their names. An error lists every name at fault, and leaves the module untouched.
HEARTH_API LoadedWeights load_weights(torch::nn::Module& module, const TensorMap& weights,
                                      const LoadWeightsOptions& options = {});

/// Does the same from a safetensors file, a state dict of Python's `torch.save`, the index of a
/// sharded model, or a folder with `model.safetensors`, `pytorch_model.bin` or the `.index.json` of
/// either. It runs no code from the file, and reads a few MiB at a time, straight into the module.
HEARTH_API LoadedWeights load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                                      const LoadWeightsOptions& options = {});

/// Reads onto the CPU whatever `load_weights` takes, so that it can be renamed or reshaped first.
HEARTH_API TensorMap read_weights(const std::filesystem::path& path);

/// Writes `weights_of(module)` as safetensors.
HEARTH_API void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                             const SaveWeightsOptions& options = {});

/// Throws what saving to `path` would throw, so that a run can fail before it trains. It makes
/// missing folders, and leaves an existing file as it is.
HEARTH_API void check_writable(const std::filesystem::path& path);

}  // namespace hearth
