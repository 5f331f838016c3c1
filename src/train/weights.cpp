#include <ATen/autocast_mode.h>
#include <torch/nn/module.h>

#include <unordered_set>

#include "train/matching.hpp"

namespace hearth {
namespace {

LoadedWeights load(torch::nn::Module& module, const TensorMap& weights,
                   const LoadWeightsOptions& options, const std::string& what) {
  const TensorMap targets = weights_of(module);
  const TensorMap sources = detail::under(options.prefix, weights);
  const auto in_checkpoint = [&](const auto& target) {
    return !sources.contains(target.first) && sources.contains("model." + target.first);
  };
  TORCH_CHECK(!options.strict || targets.empty() || !std::ranges::all_of(targets, in_checkpoint),
              what,
              ": the weights stand under \"model.\", as in a checkpoint; resume from it, or "
              "load it with that prefix");
  LoadedWeights report = detail::check_matching(targets, sources, options.strict, what);
  detail::copy_matching(targets, sources);
  return report;
}

}  // namespace

TensorMap detail::under(const std::string& prefix, const TensorMap& tensors) {
  TensorMap found;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) found.emplace(name.substr(prefix.size()), tensor);
  }
  return found;
}

LoadedWeights detail::check_matching(const TensorMap& targets, const TensorMap& sources,
                                     bool strict, const std::string& what) {
  LoadedWeights report;
  std::vector<std::string> misshapen;
  std::unordered_set<const void*> filled;
  for (const auto& [name, source] : sources) {
    const auto target = targets.find(name);
    if (target == targets.end()) {
      report.unexpected.push_back(name);
      continue;
    }
    filled.insert(target->second.unsafeGetTensorImpl());
    TORCH_CHECK(source.defined(), what, ": ", name, " is undefined");
    if (source.sizes() != target->second.sizes()) {
      misshapen.push_back(c10::str(name, " is ", source.sizes(), ", not ", target->second.sizes()));
    }
  }
  for (const auto& [name, target] : targets) {
    if (!filled.contains(target.unsafeGetTensorImpl())) report.missing.push_back(name);
  }
  if (misshapen.empty() && (!strict || (report.missing.empty() && report.unexpected.empty()))) {
    return report;
  }
  std::string faults;
  const auto list = [&](const char* label, const std::vector<std::string>& names) {
    if (!names.empty()) faults += c10::str(' ', label, ": ", c10::Join(", ", names), '.');
  };
  list("Missing", report.missing);
  list("Unexpected", report.unexpected);
  list("Misshapen", misshapen);
  TORCH_CHECK(false, what, ": the tensors do not fit.", faults);
}

void detail::copy_matching(const TensorMap& targets, const TensorMap& sources) {
  const at::NoGradGuard no_grad;
  for (const auto& [name, target] : targets) {
    const auto source = sources.find(name);
    if (source == sources.end()) continue;
    target.copy_(target.is_sparse() ? source->second.to_sparse(target.sparse_dim())
                                    : source->second);
  }
  at::autocast::clear_cache();
}

TensorMap weights_of(const torch::nn::Module& module) {
  TensorMap weights;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) weights.emplace(item.key(), item.value());
  }
  return weights;
}

LoadedWeights load_weights(torch::nn::Module& module, const TensorMap& weights,
                           const LoadWeightsOptions& options) {
  return load(module, weights, options, "load_weights");
}

LoadedWeights load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                           const LoadWeightsOptions& options) {
  return load(module, read_safetensors(path).tensors, options, path.string());
}

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  write_safetensors(path, {weights_of(module), {{"format", "pt"}}});
}

}  // namespace hearth
