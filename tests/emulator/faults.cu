#include "emulator/faults.hpp"
#include "platform/gpu/staging.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

using emulator::Fault;
using emulator::kSampleThreads;

struct OppositeWaveSum {
  struct alignas(16) Shared {
    float in[kSampleThreads];
    float sums[kSampleThreads];
  };
  static constexpr int threads(int /*wave*/) { return kSampleThreads; }

  Fault fault;
  const float* in;
  float* out;

  HEARTH_DEVICE void operator()(int64_t /*block*/, Shared& shared) const {
    const int t = thread_index();
    TileCopy<float, 1, kSampleThreads, kSampleThreads> copy;
    copy.begin(shared.in, in, kSampleThreads, 1, kSampleThreads);
    if (fault != Fault::LateCommit) copy.commit();
    if (fault != Fault::NoWait && fault != Fault::LateWait) copy.wait();
    barrier();
    float* sums = shared.sums;
    sums[t + (fault == Fault::SharedOverrun ? 1 : 0)] =
        LaneGroup{fault == Fault::Wave32 ? 32 : kWave}.sum(shared.in[t]);
    copy.commit();
    if (fault != Fault::NoWait) copy.wait();
    if (fault != Fault::NoBarrier && (fault != Fault::BarrierInBranch || t > 0)) barrier();
    out[t + (fault == Fault::OutputOverrun ? 1 : 0)] = sums[kSampleThreads - 1 - t];
  }
};

}  // namespace

void run_sample(Fault fault, const float* in, float* out) {
  launch(OppositeWaveSum{fault, in, out}, 1, nullptr);
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
