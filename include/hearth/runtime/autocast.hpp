#pragma once

#include <ATen/autocast_mode.h>
#include <hearth/device/config.hpp>

namespace hearth {

/// Sets autocast for one device type on this thread, for a scope. FP32 turns it off. Guards nest.
/// Each drops LibTorch's cached casts of the weights at both of its ends, since that cache records
/// neither a change of a weight nor the type of a cast.
class [[nodiscard]] AutocastGuard {
 public:
  /// Throws for `Precision::Auto`, which only `HardwareManager::autocast` can resolve.
  AutocastGuard(c10::DeviceType device, Precision precision)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        old_type_(at::autocast::get_autocast_dtype(device)) {
    TORCH_CHECK(
        precision != Precision::Auto,
        "AutocastGuard needs FP32, FP16 or BF16; HardwareManager::autocast() resolves Auto");
    const bool enabled = precision != Precision::FP32;
    at::autocast::set_autocast_enabled(device, enabled);
    if (enabled) {
      at::autocast::set_autocast_dtype(device,
                                       precision == Precision::FP16 ? at::kHalf : at::kBFloat16);
    }
    at::autocast::increment_nesting();
    at::autocast::clear_cache();
  }

  ~AutocastGuard() {
    at::autocast::decrement_nesting();
    at::autocast::clear_cache();
    at::autocast::set_autocast_dtype(device_, old_type_);
    at::autocast::set_autocast_enabled(device_, was_enabled_);
  }

  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  at::ScalarType old_type_;
};

}  // namespace hearth
