#include <ATen/ops/scalar_tensor.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/runtime/detail/streak.hpp>

namespace hearth::detail {

Streak::Streak(int64_t length) : length_(at::scalar_tensor(length, at::kInt)), on_host_(length_) {}

void Streak::record(const at::Tensor& happened) {
  if (length_.device() != happened.device()) {
    length_ = length_.to(happened.device());
    on_host_ = has_streams(length_.device()) ? length_.cpu().pin_memory() : length_.cpu();
  }
  length_.add_(1).mul_(happened.to(at::kInt));
  if (!length_.is_cpu()) on_host_.copy_(length_, /*non_blocking=*/has_streams(length_.device()));
}

bool Streak::reached(int64_t limit) {
  if (*on_host_.const_data_ptr<int32_t>() < limit) return false;
  set_length(0);
  return true;
}

void Streak::set_length(int64_t length) {
  length_.fill_(length);
  if (!length_.is_cpu()) on_host_.copy_(length_);
}

}  // namespace hearth::detail
