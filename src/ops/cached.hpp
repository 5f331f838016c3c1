// Shares tensors between streams without making the host wait.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <optional>

#include "ops/dispatch.hpp"

namespace hearth::detail {

/// The work that a GPU's current stream holds when this is made. On other devices it does nothing.
class StreamMark {
 public:
  explicit StreamMark(c10::Device device) {
    if (!device.is_cuda()) return;
    mark_.emplace(Mark{current(device), c10::Event(device.type())});
    mark_->event.record(mark_->stream);
  }

  /// Orders the current stream's later work after the marked work. A capturing stream may not wait
  /// for work outside its graph; whoever captures has run and awaited a step before.
  void join() const {
    if (!mark_) return;
    const c10::Stream now = current(mark_->stream.device());
    if (now != mark_->stream && !is_recording(now)) mark_->event.block(now);
  }

  /// Whether work on `device` is being captured in a graph, and not run.
  static bool is_recording(c10::Device device) {
    return device.is_cuda() ? is_recording(current(device)) : is_capturing(device);
  }

 private:
  static c10::Stream current(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  /// An older LibTorch cannot tell, and then the kernels' back end is asked.
  template <class Stream>
  static bool is_recording(const Stream& stream) {
    if constexpr (requires { stream.is_capturing(); }) {
      return stream.is_capturing();
    } else {
      return is_capturing(stream.device());
    }
  }

  struct Mark {
    c10::Stream stream;
    c10::Event event;
  };

  std::optional<Mark> mark_;
};

/// Tensors that are made on first use, and then shared between threads, streams and grad modes.
template <class T>
class Cached {
 public:
  template <class F>
  const T& get(c10::Device device, const F& make) {
    const std::scoped_lock lock(mutex_);
    if (!entry_) {
      TORCH_CHECK(!StreamMark::is_recording(device),
                  "a plan cannot be made during a graph capture; run a step before it");
      const c10::InferenceMode usable_in_training(false);
      entry_.emplace(Entry{make(), StreamMark(device)});
    }
    entry_->made.join();
    return entry_->value;
  }

 private:
  struct Entry {
    T value;
    StreamMark made;
  };

  std::mutex mutex_;
  std::optional<Entry> entry_;
};

}  // namespace hearth::detail
