#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <optional>

namespace hearth::detail {

/// Tensors that are made on first use, and then shared between threads, streams and grad modes.
template <class T>
class Cached {
 public:
  template <class F>
  const T& get(c10::Device device, const F& make) {
    const std::scoped_lock lock(mutex_);
    if (!value_) {
      const c10::InferenceMode usable_in_training(false);
      T made = make();
      // The next user may be on another stream.
      if (device.is_cuda())
        c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
      value_ = std::move(made);
    }
    return *value_;
  }

 private:
  std::mutex mutex_;
  std::optional<T> value_;
};

}  // namespace hearth::detail
