#pragma once

#include <hearth/ops/aggregate.hpp>

namespace hearth::detail {

/// `neighbor_aggregate` on a graph's plan.
at::Tensor aggregate_planned(const at::Tensor& x, at::TensorList plan,
                             const NeighborAggregateOptions& options);

}  // namespace hearth::detail
