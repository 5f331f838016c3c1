// What Hearth must know of each kind of device, so that other code need not ask which kind it is.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <hearth/ops/path.hpp>

#include <array>
#include <optional>

namespace hearth::kernels {
struct KernelSet;
}

namespace hearth::detail {

/// The kinds of device on which Hearth's ops follow autocast. ROCm counts as CUDA, as in LibTorch.
inline constexpr std::array kAutocastDevices{c10::kCPU, c10::kCUDA, c10::kMPS};

/// The defaults describe a device for which Hearth has no kernels and manages no streams.
class HEARTH_API DeviceBackend {
 public:
  virtual ~DeviceBackend() = default;

  [[nodiscard]] virtual bool accepts(c10::Device device) const = 0;

  /// The path of this back end's kernels, or `Path::Composite` if none were written for it.
  [[nodiscard]] virtual Path kernel_path() const { return Path::Composite; }
  /// Null if this build has none. A set may lack some families.
  [[nodiscard]] virtual const kernels::KernelSet* kernels() const { return nullptr; }
  [[nodiscard]] virtual bool has_float64() const { return true; }
  /// Whether LibTorch's fused Adam leaves out a step when its `found_inf` is set.
  [[nodiscard]] virtual bool fused_adam_skips() const { return true; }

  /// Whether work is queued on streams, which events order, graphs capture, and copies from pinned
  /// memory join without making the host wait.
  [[nodiscard]] virtual bool has_streams() const { return false; }
  /// LibTorch's current stream, if the device has streams.
  [[nodiscard]] std::optional<c10::Stream> stream(c10::Device device) const;
  /// The same as the vendor's handle, which kernels are launched on.
  [[nodiscard]] virtual void* native_stream(c10::Device /*device*/) const { return nullptr; }
  /// Whether the current stream's work is being captured in a graph, and not run.
  [[nodiscard]] virtual bool is_capturing(c10::Device /*device*/) const { return false; }

  /// Waits until the device has done all its work.
  virtual void synchronize(c10::Device device) const = 0;

  /// The current device of this kind, if the process has started it. Asking starts none.
  [[nodiscard]] virtual std::optional<c10::Device> device_in_use() const { return std::nullopt; }
};

/// The first back end that accepts `device`. There is one for every device.
HEARTH_API const DeviceBackend& backend_of(c10::Device device);

/// The CPU, and the current accelerator if the process has started it.
HEARTH_API std::vector<c10::Device> devices_in_use();

/// Puts `backend` before the built-in ones, or with null removes it. The tests' emulator is one.
HEARTH_API void install_backend(const DeviceBackend* backend);

inline bool has_streams(c10::Device device) { return backend_of(device).has_streams(); }
inline bool is_capturing(c10::Device device) { return backend_of(device).is_capturing(device); }

/// Whether tensors on `device` are for the GPU kernels to take.
inline bool is_gpu(c10::Device device) {
  return backend_of(device).kernel_path() == Path::GpuKernel;
}

}  // namespace hearth::detail
