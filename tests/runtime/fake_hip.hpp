// What src/runtime/torch_gpu.cpp uses of a ROCm LibTorch, with HIP's rules for graph capture:
//   - a stream whose capture has failed stays invalid, and a new capture on it cannot go on;
//   - the generators and the allocator stay recording after such a failure.
// The build points that file's includes here.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <set>

namespace fake_hip {

struct State {
  c10::StreamId streams = 0;
  std::set<c10::StreamId> invalid;
  bool generators_recording = false;
  int pools_recording = 0;
  int captures_on_invalid_streams = 0;  ///< On a card, each ends the process.
  int replays = 0;
};

inline State state;

inline c10::StreamId current_stream() {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream({c10::kCUDA, 0}).id();
}

/// What a wait for the device does during a capture.
[[noreturn]] inline void synchronize() {
  state.invalid.insert(current_stream());
  TORCH_CHECK(false, "operation not permitted when stream is capturing");
}

struct Stream {
  c10::Stream stream;
  [[nodiscard]] c10::Stream unwrap() const { return stream; }
};

inline Stream adopt(const void* /*native*/, c10::DeviceIndex index) {
  return {c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index}, state.streams)};
}

struct Graph {
  static void capture_begin(c10::MempoolId_t /*pool*/, int /*mode*/) {
    state.captures_on_invalid_streams += state.invalid.contains(current_stream()) ? 1 : 0;
    state.generators_recording = true;
    ++state.pools_recording;
  }
  static void capture_end() {
    TORCH_CHECK(!state.invalid.contains(current_stream()), "the capture was invalidated");
    state.generators_recording = false;
    --state.pools_recording;
  }
  static void replay() { ++state.replays; }
};

// NOLINTBEGIN(readability-identifier-naming): the names are LibTorch's and HIP's.
namespace allocator {
inline void endAllocateToPool(c10::DeviceIndex /*index*/, c10::MempoolId_t /*pool*/) {
  --state.pools_recording;
}
inline void releasePool(c10::DeviceIndex /*index*/, c10::MempoolId_t /*pool*/) {}
inline void setMemoryFraction(double /*fraction*/, c10::DeviceIndex /*index*/) {}
}  // namespace allocator

inline c10::MempoolId_t graph_pool_handle() { return {0, 1}; }

}  // namespace fake_hip

using hipStream_t = void*;
inline constexpr int hipSuccess = 0;
inline constexpr int hipStreamNonBlocking = 1;
inline constexpr int hipStreamCaptureModeThreadLocal = 1;
inline int hipStreamCreateWithFlags(hipStream_t* /*stream*/, int /*flags*/) {
  ++fake_hip::state.streams;
  return hipSuccess;
}

// Aliases, so that no symbol here has the name of one in a real LibTorch.
namespace at::cuda {
using CUDAGraph = fake_hip::Graph;
using fake_hip::graph_pool_handle;
}  // namespace at::cuda

namespace c10::cuda {
namespace CUDACachingAllocator = fake_hip::allocator;
inline constexpr auto getStreamFromExternal = fake_hip::adopt;
}  // namespace c10::cuda

namespace c10::hip {
namespace HIPCachingAllocator = fake_hip::allocator;
inline constexpr auto getStreamFromExternalMasqueradingAsCUDA = fake_hip::adopt;
}  // namespace c10::hip
// NOLINTEND(readability-identifier-naming)
