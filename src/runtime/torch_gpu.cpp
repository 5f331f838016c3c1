#include "runtime/torch_gpu.hpp"

#include <ATen/DeviceAccelerator.h>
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

namespace {

// From 2.11 on, a ROCm LibTorch renames its headers but keeps CUDA's names inside them.
#if defined(HEARTH_TORCH_HIP) && TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
namespace allocator = c10::hip::HIPCachingAllocator;
#else
namespace allocator = c10::cuda::CUDACachingAllocator;
#endif

// The global mode would make it an error for a prefetcher's thread to pin memory meanwhile.
#ifdef HEARTH_TORCH_CUDA
constexpr auto kCaptureMode = cudaStreamCaptureModeThreadLocal;
#else
constexpr auto kCaptureMode = hipStreamCaptureModeThreadLocal;
#endif

bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

/// When the driver refuses a capture, LibTorch leaves its allocator and generators recording.
void repair(c10::DeviceIndex index, c10::MempoolId_t pool) {
  succeeds([&] { allocator::endAllocateToPool(index, pool); });
  succeeds([&] { allocator::releasePool(index, pool); });
  succeeds([] {
    at::cuda::CUDAGraph empty;
    empty.capture_begin({0, 0}, kCaptureMode);
    empty.capture_end();
  });
}

}  // namespace

void set_gpu_memory_fraction(double fraction, c10::DeviceIndex index) {
  allocator::setMemoryFraction(fraction, index);
}

std::function<void()> capture_gpu_graph(const std::function<void()>& work) {
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  const c10::DeviceIndex index = at::accelerator::getDeviceIndex();
  graph->capture_begin(pool, kCaptureMode);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  const bool ended = succeeds([&] { graph->capture_end(); });
  if (!ended) repair(index, pool);
  if (failure) std::rethrow_exception(failure);
  TORCH_CHECK(ended, "the driver refused the graph");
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
