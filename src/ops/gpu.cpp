#include "ops/gpu.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

// LibTorch's stable C interface, under this name for ROCm too. Weak, since a CPU LibTorch lacks it.
#ifdef HEARTH_WITH_GPU
extern "C" [[gnu::weak]] int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream);
#endif

namespace hearth::detail {

#ifdef HEARTH_WITH_GPU

const kernels::KernelSet* built_gpu_kernels() { return &kernels::gpu::device::kernel_set(); }

void* current_native_stream(c10::Device device) {
  return [&](const auto& stream) {
    if constexpr (requires { stream.native_handle(); }) {
      return stream.native_handle();
    } else {
      void* handle = nullptr;
      TORCH_CHECK(aoti_torch_get_current_cuda_stream != nullptr &&
                      aoti_torch_get_current_cuda_stream(device.index(), &handle) == 0,
                  "cannot find the current stream of ", device);
      return handle;
    }
  }(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

#else

const kernels::KernelSet* built_gpu_kernels() { return nullptr; }

void* current_native_stream(c10::Device /*device*/) { return nullptr; }

#endif

}  // namespace hearth::detail
