// The options and the state of LibTorch's and Hearth's optimizers, as named values.
#pragma once

#include <torch/optim/optimizer.h>

#include "train/state_part.hpp"

namespace hearth::detail {

struct OptimizerKind {
  std::string_view name;
  /// Optimizers of one family load each other's state.
  std::string_view family;
  const std::type_info& type;
  /// True for its subclasses too.
  bool (*includes)(const torch::optim::Optimizer& optimizer);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
};

/// Of the optimizer's class or a base of it, or null.
const OptimizerKind* kind_of(const torch::optim::Optimizer& optimizer);
const OptimizerKind* kind_named(std::string_view name);

/// Whether the optimizer is of exactly a known class. A subclass may have state of its own.
bool is_plain(const torch::optim::Optimizer& optimizer);
std::string class_name(const torch::optim::Optimizer& optimizer);

/// These are empty for a type that is not known.
TensorMap tensors_of(torch::optim::OptimizerOptions& options);
TensorMap tensors_of(torch::optim::OptimizerParamState& state);
RunSettings settings_of(torch::optim::OptimizerOptions& options);

void set_fields(torch::optim::OptimizerOptions& options, const StoredMap& saved);

/// Numbers are read at once. For each tensor, `place` gives the one that is to hold it.
using PlaceTensor = std::function<at::Tensor(const std::string& key, const StoredTensor& saved)>;
void set_fields(torch::optim::OptimizerParamState& state, const StoredMap& saved,
                const PlaceTensor& place);

}  // namespace hearth::detail
