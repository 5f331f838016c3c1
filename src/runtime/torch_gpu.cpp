#include "runtime/torch_gpu.hpp"

#include <c10/util/Exception.h>
#include <torch/version.h>

#if defined(HEARTH_TORCH_CUDA)
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#elif defined(HEARTH_TORCH_HIP)
#include <ATen/hip/HIPGraph.h>
#include <c10/hip/HIPCachingAllocator.h>
#endif

namespace hearth::detail {

#if defined(HEARTH_TORCH_CUDA) || defined(HEARTH_TORCH_HIP)

void set_gpu_memory_fraction(double fraction, c10::DeviceIndex index) {
  // From 2.11 on, a ROCm LibTorch renames its headers but keeps CUDA's names inside them.
#if defined(HEARTH_TORCH_HIP) && TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
  c10::hip::HIPCachingAllocator::setMemoryFraction(fraction, index);
#else
  c10::cuda::CUDACachingAllocator::setMemoryFraction(fraction, index);
#endif
}

std::function<void()> capture_gpu_graph(const std::function<void()>& work) {
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  // The global mode would make it an error for a prefetcher's thread to pin memory meanwhile.
#ifdef HEARTH_TORCH_CUDA
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
#else
  graph->capture_begin({0, 0}, hipStreamCaptureModeThreadLocal);
#endif
  try {
    work();
  } catch (...) {
    try {
      graph->capture_end();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the first error names the cause.
    }
    throw;
  }
  graph->capture_end();
  return [graph] { graph->replay(); };
}

#else

constexpr const char* kNoGpu = "this Hearth was built against a LibTorch without a GPU back end";

void set_gpu_memory_fraction(double /*fraction*/, c10::DeviceIndex /*index*/) {
  TORCH_CHECK(false, kNoGpu);
}

std::function<void()> capture_gpu_graph(const std::function<void()>& /*work*/) {
  TORCH_CHECK(false, kNoGpu);
}

#endif

}  // namespace hearth::detail
