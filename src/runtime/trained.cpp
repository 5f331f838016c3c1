#include "runtime/trained.hpp"

#include <c10/util/flat_hash_map.h>
#include <hearth/device/log.hpp>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/optim/optimizer.h>

namespace hearth::detail {

std::vector<at::Tensor> outside_of(const std::vector<at::Tensor>& others,
                                   std::vector<at::Tensor> tensors) {
  ska::flat_hash_set<const void*> seen(2 * (others.size() + tensors.size()));
  for (const at::Tensor& other : others) seen.insert(other.unsafeGetTensorImpl());
  std::erase_if(tensors,
                [&](const at::Tensor& t) { return !seen.insert(t.unsafeGetTensorImpl()).second; });
  return tensors;
}

std::vector<at::Tensor> without_repeats(std::vector<at::Tensor> tensors) {
  return outside_of({}, std::move(tensors));
}

std::vector<at::Tensor> held_by(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups())
    all.insert(all.end(), group.params().begin(), group.params().end());
  return without_repeats(std::move(all));
}

void drop_repeats(torch::optim::Optimizer& optimizer) {
  ska::flat_hash_map<const void*, size_t> first_group;
  auto& groups = optimizer.param_groups();
  for (size_t group = 0; group < groups.size(); ++group) {
    std::erase_if(groups[group].params(), [&](const at::Tensor& tensor) {
      const auto [first, is_new] = first_group.emplace(tensor.unsafeGetTensorImpl(), group);
      if (first->second != group) {
        log(LogLevel::Warning,
            c10::str("a weight of shape ", tensor.sizes(),
                     " is in the optimizer's parameter groups ", first->second, " and ", group,
                     "; it is stepped once, with the options of group ", first->second));
      }
      return !is_new;
    });
  }
}

void check_precision(torch::optim::Optimizer& optimizer) {
  if (as_device_optimizer(optimizer) != nullptr) return;
  for (const at::Tensor& weight : held_by(optimizer)) {
    if (!weight.requires_grad() || !at::isReducedFloatingType(weight.scalar_type())) continue;
    log(LogLevel::Warning,
        c10::str(
            "the optimizer steps weights of type ", weight.scalar_type(), ", in which small ",
            "updates are lost. Keep the weights in float32 under autocast, or use FusedAdam or ",
            "FusedAdamW, which keep float32 master weights"));
    return;
  }
}

}  // namespace hearth::detail
