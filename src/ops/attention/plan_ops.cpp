// The registered ops that plan a mask.
#include <ATen/ops/empty.h>

#include "ops/attention/plan.hpp"
#include "ops/planner.hpp"

namespace hearth::detail {
namespace {

std::vector<Tensor> mask_plan(const Tensor& mask) {
  const Rule rule = array_rule(mask, 1, /*copy=*/false);
  return plan_mask(*rule, mask.size(-2), mask.size(-1), mask.device());
}

/// Its numbers are the batch and the heads of the plan, which has 1 where the mask was expanded.
const TracedPlanner kMaskPlanner(
    {.name = "mask_plan",
     .size_count = MaskPlan::kDataDependentSizes,
     .make =
         [](const Tensor& mask, at::IntArrayRef planes) {
           const Tensor distinct = mask.narrow(0, 0, planes[0]).narrow(1, 0, planes[1]);
           const bool is_expanded = distinct.stride(0) == 0 || distinct.stride(1) == 0;
           return mask_plan(is_expanded ? distinct.contiguous() : distinct);
         },
     .sizes_of = MaskPlan::data_dependent_sizes,
     .empty =
         [](const Tensor& mask, c10::SymIntArrayRef planes, c10::SymIntArrayRef sizes) {
           return MaskPlan::empty(mask, {planes[0], planes[1], mask.sym_size(2), mask.sym_size(3)},
                                  sizes);
         }});

std::vector<Tensor> traced_mask_plan(const Tensor& mask) {
  check_mask_array(mask);
  const Tensor array = mask.dim() == 2 ? mask.unsqueeze(0).unsqueeze(0) : mask;
  const auto planes = [&](int64_t dim) {
    return array.sym_stride(dim) == 0 ? array.sym_size(dim).min(1) : array.sym_size(dim);
  };
  return kMaskPlanner(array, {planes(0), planes(1)});
}

using Bound = std::optional<int64_t>;

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
std::vector<Tensor> window_plan(c10::SymInt q_len, c10::SymInt k_len, Bound left, Bound right,
                                std::optional<c10::Device> device) {
  return plan_mask(*window_rule(left, right, Alignment::BottomRight), q_len.expect_int(),
                   k_len.expect_int(), device.value_or(at::kCPU));
}

/// Its source gives only the device, and its numbers are those of `window_plan`.
const TracedPlanner kWindowPlanner(
    {.name = "window_plan",
     .size_count = MaskPlan::kDataDependentSizes,
     .make = [](const Tensor& like,
                at::IntArrayRef n) { return window_plan(n[0], n[1], n[2], n[3], like.device()); },
     .sizes_of = MaskPlan::data_dependent_sizes,
     .empty =
         [](const Tensor& like, c10::SymIntArrayRef n, c10::SymIntArrayRef sizes) {
           return MaskPlan::empty(like, {1, 1, n[0], n[1]}, sizes);
         }});

std::vector<Tensor> traced_window_plan(c10::SymInt q_len, c10::SymInt k_len, Bound left,
                                       Bound right, std::optional<c10::Device> device) {
  return kWindowPlanner(at::empty({0}, at::device(device.value_or(at::kCPU))),
                        {q_len, k_len, left.value_or(kUnbounded), right.value_or(kUnbounded)});
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  define_planner(m, "mask_plan(Tensor mask) -> Tensor[]", mask_plan, traced_mask_plan);
  define_planner(m,
                 "window_plan(SymInt q_len, SymInt k_len, int? left, int? right, "
                 "Device? device=None) -> Tensor[]",
                 window_plan, traced_window_plan);
}

}  // namespace hearth::detail
