#include "train/weight_settings.hpp"

#include <c10/util/hash.h>
#include <torch/nn/module.h>

#include <set>

#include "runtime/trained.hpp"

namespace hearth::detail {
namespace {

/// Short enough for a message, and still different for any other list.
std::string summary_of(std::vector<std::string> names) {
  constexpr size_t kNamesShown = 4;
  constexpr size_t kDigestLength = 8;
  if (names.empty()) return "none";
  const std::string whole = c10::Join(", ", names);
  if (names.size() <= kNamesShown) return '[' + whole + ']';
  const size_t others = names.size() - kNamesShown;
  names.erase(names.begin() + kNamesShown, names.end());
  return c10::str('[', c10::Join(", ", names), " and ", others, " more, with the digest ",
                  c10::sha1(whole).str().substr(0, kDigestLength), ']');
}

}  // namespace

std::map<std::string, std::string> weight_settings(const torch::nn::Module& model,
                                                   const torch::optim::Optimizer& optimizer) {
  std::unordered_map<const void*, std::string> first_name;
  std::vector<std::string> frozen;
  std::vector<std::string> tied;
  std::set<std::string> types;
  for (const auto& item : model.named_parameters()) {
    const auto [first, is_new] = first_name.emplace(item->unsafeGetTensorImpl(), item.key());
    if (!is_new) tied.push_back(item.key() + " = " + first->second);
    if (is_new && !item->requires_grad()) frozen.push_back(item.key());
    types.emplace(c10::toString(item->scalar_type()));
  }
  std::vector<std::string> order;
  for (const at::Tensor& weight : held_by(optimizer)) {
    const auto name = first_name.find(weight.unsafeGetTensorImpl());
    order.push_back(name != first_name.end() ? name->second : "one outside the model");
  }
  return {{"the list of frozen weights", summary_of(frozen)},
          {"the list of tied weights", summary_of(tied)},
          {"the type of the weights", summary_of({types.begin(), types.end()})},
          {"the order of the optimizer's weights", summary_of(order)}};
}

}  // namespace hearth::detail
