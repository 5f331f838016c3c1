// The HIP back end. backend.cuh lists what it defines. It uses the compiler's builtins where HIP's
// own functions have changed between releases.
#pragma once

#include <hip/hip_runtime.h>

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "platform/gpu/architecture.cuh"

#define HEARTH_GPU device
#define HEARTH_DEVICE __device__ __forceinline__
#define HEARTH_UNROLL _Pragma("unroll")
#define HEARTH_NO_UNROLL _Pragma("unroll 1")

namespace hearth::kernels::gpu::device {

inline constexpr const char* kBackendName = "hip";
inline constexpr bool kBuildsTf32 = false;

// The host pass takes the wider wave, which bounds the block size of every target.
#if defined(__GFX9__) || defined(__GFX8__) || !defined(__HIP_DEVICE_COMPILE__)
inline constexpr int kWave = 64;
#else
inline constexpr int kWave = 32;
#endif

/// `target` is a name such as gfx942.
constexpr Architecture architecture_of(std::string_view target) {
  if (target == "gfx90a" || target.starts_with("gfx94") || target == "gfx950")
    return Architecture::Cdna;
  if (target.starts_with("gfx11")) return Architecture::Rdna3;
  return target.starts_with("gfx120") ? Architecture::Rdna4 : Architecture::Plain;
}

#ifdef __HIP_DEVICE_COMPILE__
inline constexpr Architecture kArchitecture = architecture_of(__amdgcn_processor__);
#else
inline constexpr Architecture kArchitecture = Architecture::Plain;
#endif

HEARTH_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
HEARTH_DEVICE void force_compute(float& x) { asm volatile("" : "+v"(x)); }
HEARTH_DEVICE void scheduling_barrier() { __builtin_amdgcn_sched_barrier(0); }
HEARTH_DEVICE void barrier() { __syncthreads(); }
HEARTH_DEVICE void note_load(const void* /*address*/, int /*bytes*/) {}
HEARTH_DEVICE void note_store(const void* /*address*/, int /*bytes*/) {}

HEARTH_DEVICE uint32_t shuffle(uint32_t bits, int lane, int width) {
  const int first_lane = thread_index() & (kWave - 1) & -width;
  const int source = first_lane + lane;
  return __builtin_amdgcn_ds_bpermute(source * 4, static_cast<int>(bits));
}

template <int Width>
HEARTH_DEVICE uint32_t shuffle_wave(uint32_t bits, int lane) {
  return shuffle(bits, lane, Width);
}
HEARTH_DEVICE uint32_t shuffle_xor(uint32_t bits, int bit) {
  return shuffle(bits, (thread_index() & (kWave - 1)) ^ bit, kWave);
}
HEARTH_DEVICE bool any_lane(bool condition) {
  if constexpr (kWave == 64) {
    return __builtin_amdgcn_ballot_w64(condition) != 0;
  } else {
    return __builtin_amdgcn_ballot_w32(condition) != 0;
  }
}
HEARTH_DEVICE int wave_uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

/// A scalar load. Vector loads return in order, so one of those would wait for the tiles under way.
HEARTH_DEVICE int load_uniform(const int32_t* from) {
  return *(const __attribute__((address_space(4))) int32_t*)from;
}

HEARTH_DEVICE int no_hoist(int x) {
  asm volatile("" : "+v"(x));
  return x;
}

HEARTH_DEVICE float to_float(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
HEARTH_DEVICE Half to_half(float x) {
  return {__builtin_bit_cast(uint16_t, static_cast<_Float16>(x))};
}
HEARTH_DEVICE BFloat16 to_bfloat16(float x) {
  return {static_cast<uint16_t>(round_to_bfloat16(__builtin_bit_cast(uint32_t, x)))};
}

HEARTH_DEVICE uint32_t join_halves(uint32_t first, uint32_t second, int which) {
  return __builtin_amdgcn_perm(second, first, which == 0 ? 0x05040100 : 0x07060302);
}

template <class T>
HEARTH_DEVICE uint32_t to_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(low).bits | uint32_t{to_half(high).bits} << 16;
  } else {
    // These cards have no such conversion. Rounding ties away from zero takes a quarter of the
    // instructions, and keeps every NaN that arithmetic makes or that came from a bfloat16.
    constexpr uint32_t kHalfStep = 0x8000;
    return join_halves(__builtin_bit_cast(uint32_t, low) + kHalfStep,
                       __builtin_bit_cast(uint32_t, high) + kHalfStep, 1);
  }
}

HEARTH_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

template <class T, int N>
using Register = T __attribute__((ext_vector_type(N)));

/// MFMA or WMMA, 16 x 16 x 16.
template <class T, int N>
HEARTH_DEVICE void mma_instruction(const Words<N>& a, const Words<N>& b, float* acc) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  using Operand = Register<std::conditional_t<kHalf, _Float16, short>, 2 * N>;
  const auto x = __builtin_bit_cast(Operand, a);
  const auto y = __builtin_bit_cast(Operand, b);
  Register<float, N == 2 ? 4 : 8> c;
  __builtin_memcpy(&c, acc, sizeof(c));
  if constexpr (kArchitecture == Architecture::Cdna && kHalf) {
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, c, 0, 0, 0);
  } else if constexpr (kArchitecture == Architecture::Cdna) {
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, c, 0, 0, 0);
  } else if constexpr (kArchitecture == Architecture::Rdna3 && kHalf) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
  } else if constexpr (kArchitecture == Architecture::Rdna3) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, c);
  } else if constexpr (kHalf) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, c);
  } else {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, c);
  }
  __builtin_memcpy(acc, &c, sizeof(c));
}

// NVIDIA's alone, so declared and never defined.
__device__ uint32_t to_tf32(float x);
template <bool Transposed>
__device__ Words<4> load_matrices(const void* row);
__device__ void begin_copy(void* to, const void* from, bool inside);
__device__ void commit_copies();
__device__ void wait_for_copies();

inline void check(hipError_t status, const char* what) {
  if (status == hipSuccess) return;
  (void)hipGetLastError();  // Or LibTorch's next check would report it again.
  throw std::runtime_error(std::string(what) + ": " + hipGetErrorString(status));
}

/// Asked each time: one process may hold cards of both widths.
inline int wave_width() {
  int device = 0;
  int width = 0;
  check(hipGetDevice(&device), "device query");
  check(hipDeviceGetAttribute(&width, hipDeviceAttributeWarpSize, device), "device query");
  return width;
}

/// Remembered for each card, since the query is slow.
inline Architecture architecture() {
  thread_local std::map<int, Architecture> known;
  int device = 0;
  check(hipGetDevice(&device), "device query");
  if (!known.contains(device)) {
    hipDeviceProp_t properties{};
    check(hipGetDeviceProperties(&properties, device), "device query");
    const std::string_view name = properties.gcnArchName;  // Such as gfx90a:sramecc+:xnack-
    known[device] = architecture_of(name.substr(0, name.find(':')));
  }
  return known[device];
}

inline bool is_capturing(void* stream) {
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  check(hipStreamIsCapturing(static_cast<hipStream_t>(stream), &status), "stream query");
  return status != hipStreamCaptureStatusNone;
}

// With two waves on each SIMD, CDNA's accumulators stay in ordinary registers and need no moves.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads(kWave), 2)
    entry(const Kernel kernel, int64_t first) {
  extern __shared__ __attribute__((aligned(16))) unsigned char shared[];
  kernel(first + __builtin_amdgcn_workgroup_id_x(),
         *reinterpret_cast<typename Kernel::Shared*>(shared));
}

template <class Kernel>
void launch_blocks(Kernel kernel, int64_t first, int count, int threads, int shared_bytes,
                   void* stream) {
  void* arguments[] = {&kernel, &first};
  check(hipLaunchKernel(reinterpret_cast<const void*>(entry<Kernel>), dim3(count), dim3(threads),
                        arguments, shared_bytes, static_cast<hipStream_t>(stream)),
        "kernel launch");
}

}  // namespace hearth::kernels::gpu::device
