// Packing, which turns a mask that scatters its entries into a few dense blocks for the CPU kernel.
// `kernels::attention::PackedPlan` says what the result is.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/attention/host_lists.hpp"

namespace hearth::detail {

/// A planned mask, by query.
struct ListedMask {
  const Lists& lists;
  const std::vector<Pattern>& patterns;
  int64_t queries;
  int64_t keys;
};

/// The arrays of the packed plan in one int64 tensor. It is empty if packing would save little.
at::Tensor pack_plan(const ListedMask& mask);

/// The arrays in a tensor from `pack_plan`. They are null if it is empty.
kernels::attention::PackedPlan packed_arrays(const at::Tensor& packed);

}  // namespace hearth::detail
