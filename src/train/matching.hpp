// Pairs stored tensors with those that they are for.
#pragma once

#include <hearth/train/weights.hpp>

#include "train/stored_tensor.hpp"

namespace hearth::detail {

/// Equal for the names of a tied weight: one tensor, or the same view of the same memory.
std::string identity_of(const at::Tensor& tensor);

/// Throws, beginning with any `what`, if a shape differs or, when `strict`, a name.
LoadedWeights check_matching(const TensorMap& targets, const StoredMap& sources, bool strict,
                             const std::string& what = {});

/// For tensors that match. Whatever can be refused is refused here, before anything changes. The
/// result then overwrites the targets, a piece at a time.
std::function<void()> prepare_copy(const TensorMap& targets, const StoredMap& sources,
                                   const std::string& what = {});

}  // namespace hearth::detail
