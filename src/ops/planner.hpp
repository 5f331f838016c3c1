// Lets torch.compile trace an op that makes a plan.
//
// Some sizes of a plan depend on values, and a meta kernel in C++ cannot declare such a size. Only
// reading a number from a tensor gives one. So a trace holds two private ops in the op's place:
//
//   _name_sizes(source, numbers) -> a tensor of those sizes
//   _name_sized(source, numbers, sizes) -> the plan
//
// Both ask for the plan, so a planner whose work is costly should remember its last ones.
#pragma once

#include <torch/library.h>

#include "ops/support.hpp"

namespace hearth::detail {

struct PlanRecipe {
  const char* name;
  int64_t size_count;  ///< How many sizes depend on values.
  /// The plan, on the device of `source`. Its tensors may be shared with other callers.
  std::vector<Tensor> (*make)(const Tensor& source, at::IntArrayRef numbers);
  std::vector<int64_t> (*sizes_of)(at::TensorList plan);
  /// A plan without values. Each of `sizes` that it uses must be a size of one of its tensors.
  std::vector<Tensor> (*empty)(const Tensor& source, c10::SymIntArrayRef numbers,
                               c10::SymIntArrayRef sizes);
};

/// Defined at namespace scope, this registers the two private ops.
class TracedPlanner {
 public:
  explicit TracedPlanner(const PlanRecipe& recipe);

  std::vector<Tensor> operator()(const Tensor& source, c10::SymIntArrayRef numbers) const;

 private:
  PlanRecipe recipe_;
  torch::Library library_;
};

/// The dispatcher runs `direct` on real tensors. PyTorch's tracers take `traced` in its place.
template <class Function>
void define_planner(torch::Library& library, const char* schema, Function* direct,
                    Function* traced) {
  const std::string name = torch::schema(schema).name();
  library.def(schema, {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, direct);
  library.impl(name.c_str(), c10::DispatchKey::CompositeImplicitAutograd, traced);
}

}  // namespace hearth::detail
