// Pairs stored tensors with those that they are for.
#pragma once

#include <hearth/train/weights.hpp>

namespace hearth::detail {

/// The entries whose names begin with `prefix`, without it.
TensorMap under(const std::string& prefix, const TensorMap& tensors);

/// Throws, beginning with `what`, unless `copy_matching` can go ahead.
LoadedWeights check_matching(const TensorMap& targets, const TensorMap& sources, bool strict,
                             const std::string& what);

void copy_matching(const TensorMap& targets, const TensorMap& sources);

}  // namespace hearth::detail
