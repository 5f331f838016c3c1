#include "runtime/torch_gpu.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/Exception.h>
#include <torch/version.h>

#include <algorithm>
#include <mutex>
#include <vector>

#if defined(HEARTH_TORCH_CUDA)
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#elif defined(HEARTH_TORCH_HIP)
#include <ATen/hip/HIPGraph.h>
#include <ATen/hip/impl/HIPStreamMasqueradingAsCUDA.h>
#include <c10/hip/HIPCachingAllocator.h>
#endif

namespace hearth::detail {

#if defined(HEARTH_TORCH_CUDA) || defined(HEARTH_TORCH_HIP)

namespace {

// From 2.11 on, a ROCm LibTorch renames its headers but keeps CUDA's names inside them.
#if defined(HEARTH_TORCH_HIP) && TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
namespace allocator = c10::hip::HIPCachingAllocator;
constexpr auto kAdoptStream = c10::hip::getStreamFromExternalMasqueradingAsCUDA;
#else
namespace allocator = c10::cuda::CUDACachingAllocator;
constexpr auto kAdoptStream = c10::cuda::getStreamFromExternal;
#endif

// The global mode would make it an error for a prefetcher's thread to pin memory meanwhile.
#ifdef HEARTH_TORCH_CUDA
constexpr auto kCaptureMode = cudaStreamCaptureModeThreadLocal;
using NativeStream = cudaStream_t;
bool create(NativeStream* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking) == cudaSuccess;
}
#else
constexpr auto kCaptureMode = hipStreamCaptureModeThreadLocal;
using NativeStream = hipStream_t;
bool create(NativeStream* stream) {
  return hipStreamCreateWithFlags(stream, hipStreamNonBlocking) == hipSuccess;
}
#endif

/// Streams are used again and never destroyed, since LibTorch keeps memory and workspaces for each.
struct IdleStreams {
  std::mutex mutex;
  std::vector<c10::Stream> streams;

  static IdleStreams& instance() {
    static auto* const idle = new IdleStreams;  // It outlives any static recorder.
    return *idle;
  }
};

c10::Stream take_stream(c10::Device device) {
  IdleStreams& idle = IdleStreams::instance();
  const std::scoped_lock lock(idle.mutex);
  if (const auto found = std::ranges::find(idle.streams, device, &c10::Stream::device);
      found != idle.streams.end()) {
    const c10::Stream stream = *found;
    idle.streams.erase(found);
    return stream;
  }
  const c10::DeviceGuard guard(device);
  NativeStream native = nullptr;
  TORCH_CHECK(create(&native), "a stream could not be created on ", device);
  return kAdoptStream(native, guard.current_device().index()).unwrap();
}

bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

/// When the driver refuses a capture, LibTorch leaves its allocator and generators recording. Only
/// the end of another capture stops the generators, and that needs a sound stream.
void repair(c10::Device device, c10::MempoolId_t pool) {
  succeeds([&] { allocator::endAllocateToPool(device.index(), pool); });
  succeeds([&] { allocator::releasePool(device.index(), pool); });
  succeeds([&] {
    const GraphRecorder other(device);
    const c10::StreamGuard guard(other.stream());
    at::cuda::CUDAGraph empty;
    empty.capture_begin({0, 0}, kCaptureMode);
    empty.capture_end();
  });
}

}  // namespace

void set_gpu_memory_fraction(double fraction, c10::DeviceIndex index) {
  allocator::setMemoryFraction(fraction, index);
}

GraphRecorder::GraphRecorder(c10::Device device) : stream_(take_stream(device)) {}

GraphRecorder::~GraphRecorder() {
  if (is_spoiled_) return;
  IdleStreams& idle = IdleStreams::instance();
  const std::scoped_lock lock(idle.mutex);
  idle.streams.push_back(stream_);
}

std::function<void()> GraphRecorder::record(const std::function<void()>& work) {
  TORCH_CHECK(!is_spoiled_, "an earlier graph was refused on this stream");
  const c10::StreamGuard guard(stream_);
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  graph->capture_begin(pool, kCaptureMode);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  is_spoiled_ = !succeeds([&] { graph->capture_end(); });
  if (is_spoiled_) repair(stream_.device(), pool);
  if (failure) std::rethrow_exception(failure);
  TORCH_CHECK(!is_spoiled_, "the driver refused the graph");
  return [graph] { graph->replay(); };
}

#else

constexpr const char* kNoGpu = "this Hearth was built against a LibTorch without a GPU back end";

void set_gpu_memory_fraction(double /*fraction*/, c10::DeviceIndex /*index*/) {
  TORCH_CHECK(false, kNoGpu);
}

GraphRecorder::GraphRecorder(c10::Device device) : stream_(c10::Stream::DEFAULT, device) {}

GraphRecorder::~GraphRecorder() = default;

std::function<void()> GraphRecorder::record(const std::function<void()>& /*work*/) {
  is_spoiled_ = true;
  TORCH_CHECK(false, kNoGpu);
}

#endif

}  // namespace hearth::detail
