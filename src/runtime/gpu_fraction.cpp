// The only file that includes the headers of a CUDA or ROCm LibTorch.
#include <torch/version.h>

#include "runtime/memory.hpp"

#if defined(HEARTH_TORCH_CUDA)
#include <c10/cuda/CUDACachingAllocator.h>
#elif defined(HEARTH_TORCH_HIP)
#include <c10/hip/HIPCachingAllocator.h>
#endif

namespace hearth::detail {

void set_gpu_memory_fraction([[maybe_unused]] double fraction,
                             [[maybe_unused]] c10::DeviceIndex index) {
  // From 2.11 on, a ROCm LibTorch renames its headers but keeps CUDA's names inside them.
#if defined(HEARTH_TORCH_HIP) && TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
  c10::hip::HIPCachingAllocator::setMemoryFraction(fraction, index);
#elif defined(HEARTH_TORCH_CUDA) || defined(HEARTH_TORCH_HIP)
  c10::cuda::CUDACachingAllocator::setMemoryFraction(fraction, index);
#else
  TORCH_CHECK(false, "this Hearth was built against a LibTorch without a GPU back end");
#endif
}

}  // namespace hearth::detail
