#include <torch/nn/module.h>

#include "train/matching.hpp"
#include "train/safetensors_file.hpp"
#include "train/sparse_storage.hpp"

namespace hearth {
namespace {

LoadedWeights load_into(torch::nn::Module& module, const detail::StoredMap& sources, bool strict,
                        const std::string& what) {
  const TensorMap targets = weights_of(module);
  const auto in_checkpoint = [&](const auto& target) {
    return !sources.contains(target.first) && sources.contains("model." + target.first);
  };
  TORCH_CHECK(!strict || targets.empty() || !std::ranges::all_of(targets, in_checkpoint), what,
              ": the weights stand under \"model.\", as in a checkpoint; resume from it, or "
              "load it with that prefix");
  LoadedWeights report = detail::check_matching(targets, sources, strict, what);
  detail::prepare_copy(targets, sources, what)();
  return report;
}

}  // namespace

TensorMap weights_of(const torch::nn::Module& module) {
  TensorMap weights;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) weights.emplace(item.key(), item.value());
  }
  return weights;
}

LoadedWeights load_weights(torch::nn::Module& module, const TensorMap& weights,
                           const LoadWeightsOptions& options) {
  const std::string what = "load_weights";
  const TensorMap sources = detail::under(options.prefix, weights);
  for (const auto& entry : weights_of(module)) {
    const auto source = sources.find(entry.first);
    TORCH_CHECK(source == sources.end() || source->second.defined(), what, ": ", entry.first,
                " is undefined");
  }
  return load_into(module, detail::join_sparse(detail::as_stored(sources), what), options.strict,
                   what);
}

LoadedWeights load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                           const LoadWeightsOptions& options) {
  const detail::StoredMap sources = detail::under(options.prefix, detail::open_model(path).tensors);
  return load_into(module, detail::join_sparse(sources, path.string()), options.strict,
                   path.string());
}

TensorMap read_weights(const std::filesystem::path& path) {
  return detail::read_all(detail::open_model(path).tensors);
}

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                  const SaveWeightsOptions& options) {
  TensorMap kept;
  detail::Metadata metadata{{"format", "pt"}};
  std::map<std::string, std::string> first_names;
  for (const auto& [name, tensor] : weights_of(module)) {
    const auto [first, is_new] = first_names.emplace(detail::identity_of(tensor), name);
    if (is_new || !options.tied_once) {
      kept.emplace(name, tensor);
    } else {
      metadata.emplace(name, first->second);
    }
  }
  write_safetensors(path, {detail::split_sparse(kept), metadata});
}

void check_writable(const std::filesystem::path& path) { const detail::AtomicFile trial(path); }

}  // namespace hearth
