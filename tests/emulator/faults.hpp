// Small kernels with and without a known fault, to show what the emulator catches.
#pragma once

#include <cstdint>

namespace hearth::emulator {

enum class Fault : uint8_t {
  None,
  NoBarrier,
  BarrierInBranch,
  SharedOverrun,
  OutputOverrun,
  Wave32,
  NoWait,
  LateWait,
  LateCommit
};

inline constexpr int kSampleThreads = 128;

/// One block writes, for each thread, the sum of `in` over the wave of the thread opposite it.
using Sample = void(Fault fault, const float* in, float* out);

}  // namespace hearth::emulator

namespace hearth::kernels::gpu {
namespace emulated_sm80 {
emulator::Sample run_sample;
}
namespace emulated_cdna {
emulator::Sample run_sample;
}
}  // namespace hearth::kernels::gpu
