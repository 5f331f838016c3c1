#include "ops/checkpoint/replay.hpp"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "ops/random_state.hpp"

namespace hearth::detail {
namespace {

thread_local std::vector<WeakStorage>* watched = nullptr;

std::unique_ptr<at::ObserverContext> note_writes(const at::RecordFunction& op) {
  const auto note = [&](size_t argument) {
    if (watched == nullptr || argument >= op.inputs().size()) return;
    if (!op.inputs()[argument].isTensor()) return;
    const at::Tensor tensor = op.inputs()[argument].toTensor();
    if (tensor.has_storage() && !tensor.requires_grad()) {
      watched->push_back(tensor.storage().getWeakStorageImpl());
    }
  };
  const std::string_view name = op.name();
  if (name == "aten::batch_norm" || name == "aten::instance_norm") {
    // Their schemas do not say that they write the running statistics.
    constexpr size_t kRunningMean = 3;
    constexpr size_t kRunningVariance = 4;
    note(kRunningMean);
    note(kRunningVariance);
  } else if (name.ends_with('_')) {
    note(0);
  }
  return nullptr;
}

}  // namespace

Conditions::Conditions(const std::vector<c10::Device>& devices)
    : cache_casts(at::autocast::is_autocast_cache_enabled()),
      devices_(devices),
      paths_(forced_paths()) {
  for (const c10::Device device : devices) random_.push_back(state_of(default_generator(device)));
  for (const c10::DeviceType type : kAutocastDevices) {
    autocast_.emplace_back(at::autocast::is_autocast_enabled(type),
                           at::autocast::get_autocast_dtype(type));
  }
}

void Conditions::apply() const {
  for (size_t i = 0; i < devices_.size(); ++i)
    set_state(default_generator(devices_[i]), random_[i]);
  for (size_t i = 0; i < autocast_.size(); ++i) {
    at::autocast::set_autocast_enabled(kAutocastDevices.at(i), autocast_[i].first);
    at::autocast::set_autocast_dtype(kAutocastDevices.at(i), autocast_[i].second);
  }
  at::autocast::set_autocast_cache_enabled(cache_casts);
  forced_paths() = paths_;
}

WriteWatch::WriteWatch(std::vector<WeakStorage>& written)
    : outer_(std::exchange(watched, &written)) {
  if (outer_ != nullptr) return;
  handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(note_writes)
                                           .needsInputs(true)
                                           .scopes({at::RecordScope::FUNCTION}));
}

WriteWatch::~WriteWatch() {
  if (outer_ == nullptr) {
    at::removeCallback(handle_);
  } else {
    outer_->insert(outer_->end(), watched->begin(), watched->end());
  }
  watched = outer_;
}

Tensors replay(const std::function<Tensors()>& again, const Conditions& conditions,
               const std::vector<WeakStorage>& written) {
  // Through the storage, since a write to the tensor would fail autograd's check of its version.
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  std::unordered_set<const void*> seen;
  for (const WeakStorage& weak : written) {
    if (auto storage = weak.lock(); storage && seen.insert(storage.get()).second) {
      const at::Tensor bytes = at::empty({0}, at::device(storage->device()).dtype(at::kByte))
                                   .set_(c10::Storage(std::move(storage)));
      kept.emplace_back(bytes, bytes.clone());
    }
  }
  const Conditions own(conditions.devices());
  const auto restore = c10::make_scope_exit([&] { own.apply(); });
  conditions.apply();
  const c10::AutoGradMode with_graph(true);
  Tensors outputs = again();
  for (const auto& [bytes, before] : kept) bytes.copy_(before);
  return outputs;
}

}  // namespace hearth::detail
