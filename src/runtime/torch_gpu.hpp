// What needs the headers of a CUDA or ROCm LibTorch.
#pragma once

#include <c10/core/Stream.h>

#include <functional>

namespace hearth::detail {

void set_gpu_memory_fraction(double fraction, c10::DeviceIndex index);

/// Records graphs on a stream of its own. On ROCm a stream whose capture has failed can launch
/// nothing again, so this takes none from LibTorch's pool, which would hand it to someone else.
class GraphRecorder {
 public:
  explicit GraphRecorder(c10::Device device);
  ~GraphRecorder();  // NOLINT(performance-trivially-destructible): not in a build for a GPU.
  GraphRecorder(const GraphRecorder&) = delete;
  GraphRecorder& operator=(const GraphRecorder&) = delete;

  [[nodiscard]] c10::Stream stream() const { return stream_; }

  /// Records the device work of `work` on `stream()`, and runs none of it. Returns a function that
  /// launches it. Throws if it cannot be recorded, after which the stream must get no more work.
  std::function<void()> record(const std::function<void()>& work);

 private:
  c10::Stream stream_;
  bool is_spoiled_ = false;
};

}  // namespace hearth::detail
