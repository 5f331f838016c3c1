#include "runtime/buffer_snapshot.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <hearth/device/log.hpp>
#include <torch/nn/module.h>

#include <cstring>

#include "runtime/trained.hpp"

namespace hearth::detail {
namespace {

constexpr int64_t kSmallBytes = int64_t{64} << 10;
constexpr int64_t kHugeBytes = int64_t{64} << 20;

bool is_dense(const at::Tensor& t) { return t.layout() == at::kStrided; }

int64_t bytes_in(const at::Tensor& t) {
  return (is_dense(t) ? t.numel() : t._nnz()) * t.element_size();
}

/// Whether `cat` and `where` take it on every device.
bool has_common_type(const at::Tensor& t) {
  const at::ScalarType type = t.scalar_type();
  return is_dense(t) && t.numel() > 0 && !t.is_conj() && !t.is_neg() && !c10::isQIntType(type) &&
         !c10::isBarebonesUnsignedType(type) && !c10::isBitsType(type) &&
         type != at::kComplexHalf && (!t.is_floating_point() || t.element_size() > 1);
}

bool can_be_written(const at::Tensor& t) {
  return t.defined() && !t.is_inference() && !t.is_mkldnn() && !t.is_nested() &&
         (!is_dense(t) || at::has_internal_overlap(t) != at::MemOverlap::Yes);
}

void collect(const torch::nn::Module& module, Buffers& all) {
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    const at::Tensor& buffer = item.value();
    if (!can_be_written(buffer)) continue;
    const bool small = item.key().starts_with("running_") || bytes_in(buffer) <= kSmallBytes;
    (small && has_common_type(buffer) ? all.small : all.large).push_back(buffer);
  }
  for (const auto& child : module.children()) collect(*child, all);
}

at::Tensor joined(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.reshape({-1}));
  return at::cat(flat);
}

bool fits(const at::Tensor& copy, const at::Tensor& buffer) {
  return copy.sizes() == buffer.sizes() && copy.dtype() == buffer.dtype();
}

/// False where finding out would wait for a device. A constant may lie in read-only memory.
bool is_known_equal(const at::Tensor& copy, const at::Tensor& buffer) {
  return buffer.is_cpu() && std::memcmp(copy.const_data_ptr(), buffer.contiguous().const_data_ptr(),
                                        copy.nbytes()) == 0;
}

}  // namespace

Buffers::Buffers(const std::vector<const torch::nn::Module*>& modules) {
  for (const torch::nn::Module* module : modules) collect(*module, *this);
  small = without_repeats(std::move(small));
  large = without_repeats(std::move(large));
}

Stamp::Stamp(const at::Tensor& tensor)
    : version(tensor._version()), data(tensor.has_storage() ? tensor.const_data_ptr() : nullptr) {}

at::Tensor LargeCopies::copy_of(const at::Tensor& buffer) {
  const Stamp now(buffer);
  const auto [place, is_new] =
      entries_.try_emplace(buffer.unsafeGetTensorImpl(), Entry{buffer, now});
  Entry& entry = place->second;
  entry.asked_for = true;
  if (std::exchange(entry.stamp, now) != now) entry.copy.reset();
  if (entry.changes) return buffer.clone();
  if (bytes_in(buffer) <= kHugeBytes) {
    if (!entry.copy.defined()) entry.copy = buffer.clone();
    return entry.copy;
  }
  try {
    if (is_new) return buffer.to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  } catch (const c10::OutOfMemoryError&) {
    log(LogLevel::Debug, "there is no room to copy a large buffer, so it is taken to be constant");
  }
  return {};
}

void LargeCopies::end_call() {
  std::erase_if(entries_, [](const auto& item) { return !item.second.asked_for; });
  for (auto& [key, entry] : entries_) {
    entry.asked_for = false;
    if (entry.stamp == Stamp(entry.buffer)) continue;
    entry.changes = true;
    entry.copy.reset();
  }
}

BufferSnapshot::BufferSnapshot(const Buffers& buffers, LargeCopies* copies) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<std::vector<at::Tensor>> kinds;
  for (const at::Tensor& buffer : buffers.small) {
    auto kind = std::ranges::find_if(kinds, [&](const std::vector<at::Tensor>& members) {
      return members[0].device() == buffer.device() && members[0].dtype() == buffer.dtype();
    });
    if (kind == kinds.end()) kind = kinds.emplace(kind);
    kind->push_back(buffer);
  }
  for (const std::vector<at::Tensor>& kind : kinds) {
    Batch& batch = batches_.emplace_back(Batch{{}, joined(kind)});
    const std::vector<at::Tensor> views = at::unflatten_dense_tensors(batch.flat, kind);
    for (size_t i = 0; i < kind.size(); ++i)
      batch.members.push_back({kind[i], Stamp(kind[i]), views[i]});
  }
  if (copies == nullptr) return;
  for (const at::Tensor& buffer : buffers.large)
    large_.push_back({buffer, Stamp(buffer), copies->copy_of(buffer)});
}

void BufferSnapshot::put_back(const at::Tensor& wanted) const {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for (const Batch& batch : batches_) put_back(batch, wanted);
  for (const Saved& saved : large_) {
    if (saved.stamp != Stamp(saved.buffer)) put_back(saved, wanted);
  }
}

void BufferSnapshot::put_back(const Saved& saved, const at::Tensor& wanted) {
  const at::Tensor& buffer = saved.buffer;
  if (!saved.copy.defined()) {
    if (wanted.defined() && !wanted.item<bool>()) return;  // It waits once for each such buffer.
    log(LogLevel::Warning,
        c10::str("a buffer of shape ", buffer.sizes(),
                 " changed for the first time in a step that ",
                 "did not count, and keeps that change. From now on it is copied for each step"));
    return;
  }
  at::Tensor value = saved.copy.to(buffer.device());
  const bool in_place = fits(value, buffer) && has_common_type(buffer);
  if (wanted.defined() && in_place) {
    value = at::where(wanted.to(buffer.device()), value, buffer);
  } else if (wanted.defined() && !wanted.item<bool>()) {
    return;
  }
  // New data may be shared with a tensor of the user's, so it is replaced and not overwritten.
  if (at::sparse_csr::is_sparse_compressed(buffer)) {  // These ignore `set_data`.
    buffer.resize_as_sparse_(value).copy_(value);
  } else if (in_place && saved.stamp.data == Stamp(buffer).data) {
    buffer.copy_(value);
  } else {
    buffer.set_data(value.clone());
  }
}

void BufferSnapshot::put_back(const Batch& batch, const at::Tensor& wanted) {
  const auto moved = [](const Saved& saved) {
    return saved.stamp.data != Stamp(saved.buffer).data || !fits(saved.copy, saved.buffer);
  };
  if (std::ranges::any_of(batch.members, moved)) {
    for (const Saved& saved : batch.members) put_back(saved, wanted);
    return;
  }
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> values;
  for (const Saved& saved : batch.members) {
    if (!wanted.defined() && is_known_equal(saved.copy, saved.buffer)) continue;
    // A constant keeps its version, on which autograd and the caches of plans rely.
    const bool written = saved.stamp != Stamp(saved.buffer);
    targets.push_back(written ? saved.buffer : saved.buffer.variable_data());
    values.push_back(saved.copy);
  }
  if (wanted.defined()) {
    values = at::unflatten_dense_tensors(
        at::where(wanted.to(batch.flat.device()), batch.flat, joined(targets)), targets);
  }
  if (!targets.empty()) at::_foreach_copy_(targets, values);
}

}  // namespace hearth::detail
