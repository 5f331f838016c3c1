#include "train/matching.hpp"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <set>

#include "train/sparse_storage.hpp"

namespace hearth::detail {
namespace {

std::string as_prefix(const std::string& what) { return what.empty() ? what : what + ": "; }

std::function<void()> prepare_one(const at::Tensor& target, const StoredTensor& source) {
  if (target.layout() != at::kStrided)
    return
        [target, values = sparse_like(target, source.read())] { overwrite_sparse(target, values); };
  if (source.dtype() != target.scalar_type()) {
    // Tries the conversion on one element, since LibTorch lacks some.
    const auto width = static_cast<int64_t>(c10::elementSize(source.dtype()));
    const at::Tensor zero = at::zeros({width}, at::kByte).view(source.dtype());
    at::empty({1}, target.options()).copy_(zero);
  }
  if (source.is_dense()) return [target, source] { source.copy_to(target); };
  return [target, source] { StoredTensor(source.read().to_dense()).copy_to(target); };
}

}  // namespace

std::string identity_of(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.const_data_ptr() == nullptr)
    return c10::str(tensor.unsafeGetTensorImpl());
  return c10::str(tensor.const_data_ptr(), tensor.device(), tensor.scalar_type(), tensor.sizes(),
                  tensor.strides());
}

LoadedWeights check_matching(const TensorMap& targets, const StoredMap& sources, bool strict,
                             const std::string& what) {
  LoadedWeights report;
  std::vector<std::string> misshapen;
  std::set<std::string> filled;
  for (const auto& [name, source] : sources) {
    const auto target = targets.find(name);
    if (target == targets.end()) {
      report.unexpected.push_back(name);
      continue;
    }
    filled.insert(identity_of(target->second));
    if (source.sizes() != target->second.sizes()) {
      misshapen.push_back(c10::str(name, " is ", source.sizes(), ", not ", target->second.sizes()));
    }
  }
  for (const auto& [name, target] : targets) {
    if (!filled.contains(identity_of(target))) report.missing.push_back(name);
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
  TORCH_CHECK(false, as_prefix(what), "the tensors do not fit.", faults);
}

std::function<void()> prepare_copy(const TensorMap& targets, const StoredMap& sources,
                                   const std::string& what) {
  std::vector<std::function<void()>> copies;
  for (const auto& [name, target] : targets) {
    const auto source = sources.find(name);
    if (source == sources.end()) continue;
    source->second.check();
    try {
      copies.push_back(prepare_one(target, source->second));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, as_prefix(what), "cannot turn ", name, ", of type ",
                  source->second.dtype(), ", into ", target.toString(), ": ",
                  error.what_without_backtrace());
    }
  }
  return [copies = std::move(copies)] {
    for (const auto& copy : copies) copy();
    at::autocast::clear_cache();
  };
}

}  // namespace hearth::detail
