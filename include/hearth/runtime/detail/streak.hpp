#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

namespace hearth::detail {

/// Counts events in a row on a device, without waiting for it.
class HEARTH_API Streak {
 public:
  explicit Streak(int64_t length = 0);

  /// `happened` is one number: 1 lengthens the streak and 0 ends it.
  void record(const at::Tensor& happened);

  /// Whether the streak has reached `limit`, in which case it starts again. On a GPU the answer
  /// lags by the work that is still queued.
  [[nodiscard]] bool reached(int64_t limit);

  /// Waits for the device.
  [[nodiscard]] int64_t length() const { return length_.item<int64_t>(); }
  void set_length(int64_t length);

 private:
  at::Tensor length_;
  at::Tensor on_host_;
};

}  // namespace hearth::detail
