// Shares tensors between streams without making the host wait.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <hearth/ops/detail/device_backend.hpp>

#include <mutex>
#include <optional>

namespace hearth::detail {

/// The work that a GPU's current stream holds when this is made. On other devices it does nothing.
class StreamMark {
 public:
  explicit StreamMark(c10::Device device) {
    const std::optional<c10::Stream> stream = backend_of(device).stream(device);
    if (!stream) return;
    mark_.emplace(Mark{*stream, c10::Event(device.type())});
    mark_->event.record(*stream);
  }

  /// Orders the current stream's later work after the marked work. A capturing stream may not wait
  /// for work outside its graph; whoever captures has run and awaited a step before.
  void join() const {
    if (!mark_) return;
    const c10::Device device = mark_->stream.device();
    const c10::Stream now = *backend_of(device).stream(device);
    if (now != mark_->stream && !is_capturing(device)) mark_->event.block(now);
  }

 private:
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
      TORCH_CHECK(!is_capturing(device),
                  "a plan cannot be made during a graph capture; run a step before it");
      const c10::InferenceMode usable_in_training(false);
      entry_.emplace(Entry{make(), StreamMark(device)});
    }
    entry_->made.join();
    return entry_->value;
  }

  /// The value if it has been made, and otherwise null.
  const T* find() {
    const std::scoped_lock lock(mutex_);
    if (!entry_) return nullptr;
    entry_->made.join();
    return &entry_->value;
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
