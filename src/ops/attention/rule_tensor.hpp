// The tensors that masks hold, and how they reach the planner that reads them.
#pragma once

#include <map>

#include "ops/cached.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// A host tensor on `device`. On a GPU the copy joins the current stream, and the host goes on.
inline Tensor upload(const Tensor& host, c10::Device device) {
  if (!has_streams(device) || host.numel() == 0) return host.to(device);
  return host.pin_memory().to(device, host.scalar_type(), /*non_blocking=*/true);
}

/// A contiguous tensor that stays on its GPU if it is on one, and otherwise lies on the host.
class RuleTensor {
 public:
  /// Without `copy`, this must not outlive the next change to `tensor`.
  RuleTensor(const Tensor& tensor, at::ScalarType dtype, bool copy)
      : RuleTensor(tensor
                       .to(is_gpu(tensor.device()) ? tensor.device() : at::kCPU, dtype,
                           /*non_blocking=*/false, copy, at::MemoryFormat::Contiguous)
                       .contiguous(),
                   is_gpu(tensor.device())) {}
  RuleTensor(Tensor contiguous, bool on_gpu)
      : tensor_(std::move(contiguous)), on_gpu_(on_gpu), made_(tensor_.device()) {}

  [[nodiscard]] bool is_on_gpu() const { return on_gpu_; }
  [[nodiscard]] at::IntArrayRef sizes() const { return tensor_.sizes(); }

  /// This waits for a GPU.
  [[nodiscard]] Tensor on_host() const {
    made_.join();
    return on_gpu_ ? read_on_host(tensor_) : tensor_;
  }

  /// Memory that the current stream of a GPU may read. This never waits.
  [[nodiscard]] const void* data_on(c10::Device device) const {
    made_.join();
    const Tensor& there = on_gpu_ && tensor_.device() == device ? tensor_ : copy_on(device);
    record_stream(there);
    return there.const_data_ptr();
  }

 private:
  const Tensor& copy_on(c10::Device device) const {
    const std::scoped_lock lock(mutex_);
    return copies_[device.index()].get(
        device, [&] { return on_gpu_ ? tensor_.to(device) : upload(tensor_, device); });
  }

  Tensor tensor_;
  bool on_gpu_;
  StreamMark made_;
  mutable std::mutex mutex_;
  mutable std::map<c10::DeviceIndex, Cached<Tensor>> copies_;
};

}  // namespace hearth::detail
