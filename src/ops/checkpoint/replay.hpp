// What a checkpointed call depends on and changes, apart from the autograd graph.
#pragma once

#include <ATen/record_function.h>
#include <hearth/ops/detail/recompute.hpp>
#include <hearth/ops/path.hpp>

namespace hearth::detail {

/// Random state, autocast and the forced paths, as they stand on this thread.
class Conditions {
 public:
  explicit Conditions(const std::vector<c10::Device>& devices);

  void apply() const;
  [[nodiscard]] const std::vector<c10::Device>& devices() const { return devices_; }

  /// A cached cast would tie the graphs of separate calls together.
  bool cache_casts;

 private:
  std::vector<c10::Device> devices_;
  Tensors random_;
  std::vector<std::pair<bool, at::ScalarType>> autocast_;
  ForcedPaths paths_;
};

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// Notes the storages that this thread's ops write to, outside autograd, while it lives.
class WriteWatch {
 public:
  explicit WriteWatch(std::vector<WeakStorage>& written);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

 private:
  std::vector<WeakStorage>* outer_;
  at::CallbackHandle handle_ = 0;
};

/// Calls `again` under `conditions`, then puts back this thread's own and the bytes of `written`.
Tensors replay(const std::function<Tensors()>& again, const Conditions& conditions,
               const std::vector<WeakStorage>& written);

}  // namespace hearth::detail
