#include "ops/planner.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>

#include "ops/skeleton/registration.hpp"

namespace hearth::detail {
namespace {

using SizesOp = Tensor(const Tensor&, c10::SymIntArrayRef);
using SizedOp = std::vector<Tensor>(const Tensor&, c10::SymIntArrayRef, c10::SymIntArrayRef);

/// A compiled graph reuses the memory of an op's results, so it must not get a remembered tensor.
Tensor own_copy(const Tensor& tensor) {
  return tensor.numel() == 0 ? tensor.new_empty_strided(tensor.sizes(), tensor.strides())
                             : tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

TracedPlanner::TracedPlanner(const PlanRecipe& recipe) : recipe_(recipe), library_(open_library()) {
  const std::string sizes_op = c10::str("_", recipe.name, "_sizes");
  const std::string sized_op = c10::str("_", recipe.name, "_sized");
  library_.def((sizes_op + "(Tensor source, SymInt[] numbers) -> Tensor").c_str());
  library_.def(
      (sized_op + "(Tensor source, SymInt[] numbers, SymInt[] sizes) -> Tensor[]").c_str());
  const auto measure = [recipe](const Tensor& source, c10::SymIntArrayRef numbers) {
    if (!holds_data(source)) return source.new_empty({recipe.size_count}, at::kLong);
    const std::vector<Tensor> plan = recipe.make(source, C10_AS_INTARRAYREF_SLOW(numbers));
    return at::tensor(recipe.sizes_of(plan), at::kLong).to(source.device());
  };
  const auto make = [recipe](const Tensor& source, c10::SymIntArrayRef numbers,
                             c10::SymIntArrayRef sizes) {
    if (!holds_data(source)) return recipe.empty(source, numbers, sizes);
    std::vector<Tensor> plan = recipe.make(source, C10_AS_INTARRAYREF_SLOW(numbers));
    TORCH_CHECK(C10_AS_INTARRAYREF_SLOW(sizes).equals(recipe.sizes_of(plan)), recipe.name,
                ": its input changed while a compiled graph was planning it");
    for (Tensor& tensor : plan) tensor = own_copy(tensor);
    return plan;
  };
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library_.impl(sizes_op.c_str(), torch::dispatch(key, measure));
    library_.impl(sized_op.c_str(), torch::dispatch(key, make));
  }
}

std::vector<Tensor> TracedPlanner::operator()(const Tensor& source,
                                              c10::SymIntArrayRef numbers) const {
  const Tensor found =
      find_private_op(recipe_.name, "sizes").typed<SizesOp>().call(source, numbers).cpu();
  std::vector<c10::SymInt> sizes;
  for (int64_t i = 0; i < recipe_.size_count; ++i) {
    sizes.push_back(found[i].item().toSymInt());
    TORCH_SYM_CHECK(sizes.back().sym_ge(0), "a plan's size cannot be negative");
  }
  return find_private_op(recipe_.name, "sized").typed<SizedOp>().call(source, numbers, sizes);
}

}  // namespace hearth::detail
