#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace hearth::detail {

/// Copies to a GPU on a stream of their own, beside the computation.
class SideStream {
 public:
  explicit SideStream(c10::Device device)
      : backend_(device.type()), stream_(backend_.getStreamFromGlobalPool(device)) {}
  explicit SideStream(c10::Stream stream) : backend_(stream.device_type()), stream_(stream) {}

  /// Runs `work` on the side stream, after all that the main stream has queued. Memory that the
  /// side stream allocated and the host has since freed is thus idle before it is used again.
  template <class F>
  void run(const F& work) {
    order(main(), stream_);
    const c10::StreamGuard guard(stream_);
    work();
  }

  /// Makes the main stream wait for what `run` has queued. The host does not wait.
  void join() { order(stream_, main()); }

 private:
  [[nodiscard]] c10::Stream main() const { return backend_.getStream(stream_.device()); }

  static void order(c10::Stream first, c10::Stream second) {
    c10::Event event(first.device_type());
    event.record(first);
    event.block(second);
  }

  c10::impl::VirtualGuardImpl backend_;
  c10::Stream stream_;
};

}  // namespace hearth::detail
