// The CUDA back end. backend.cuh lists what it defines.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "platform/gpu/architecture.cuh"

#define HEARTH_GPU device
#define HEARTH_DEVICE __device__ __forceinline__
#define HEARTH_UNROLL _Pragma("unroll")
#define HEARTH_NO_UNROLL _Pragma("unroll 1")

namespace hearth::kernels::gpu::device {

inline constexpr const char* kBackendName = "cuda";
inline constexpr int kWave = 32;
inline constexpr bool kBuildsTf32 = true;

/// For code that was compiled for compute capability `version`, such as 75.
HEARTH_INLINE constexpr Architecture architecture_of(int version) {
  if (version >= 80) return Architecture::Ampere;
  return version >= 75 ? Architecture::Turing : Architecture::Plain;
}

#ifdef __CUDA_ARCH__
inline constexpr Architecture kArchitecture = architecture_of(__CUDA_ARCH__ / 10);
#else
inline constexpr Architecture kArchitecture = Architecture::Plain;
#endif

HEARTH_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HEARTH_DEVICE void force_compute(float& /*x*/) {}
HEARTH_DEVICE void scheduling_barrier() {}
HEARTH_DEVICE void barrier() { __syncthreads(); }
HEARTH_DEVICE void note_load(const void* /*address*/, int /*bytes*/) {}
HEARTH_DEVICE void note_store(const void* /*address*/, int /*bytes*/) {}

/// Only the group's own lanes are named, since the groups of a warp may diverge.
HEARTH_DEVICE uint32_t shuffle(uint32_t bits, int lane, int width) {
  const uint32_t group_bits = 0xffffffffU >> (32 - width);
  const uint32_t first_lane = threadIdx.x & 31 & -width;
  return __shfl_sync(group_bits << first_lane, bits, lane, width);
}

inline constexpr uint32_t kWholeWarp = 0xffffffffU;

template <int Width>
HEARTH_DEVICE uint32_t shuffle_wave(uint32_t bits, int lane) {
  return __shfl_sync(kWholeWarp, bits, lane, Width);
}
HEARTH_DEVICE uint32_t shuffle_xor(uint32_t bits, int bit) {
  return __shfl_xor_sync(kWholeWarp, bits, bit);
}
HEARTH_DEVICE bool any_lane(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }
HEARTH_DEVICE int wave_uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }
HEARTH_DEVICE int load_uniform(const int32_t* from) { return __ldg(from); }

HEARTH_DEVICE int no_hoist(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

HEARTH_DEVICE float to_float(Half x) { return __half2float(__ushort_as_half(x.bits)); }
HEARTH_DEVICE Half to_half(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
HEARTH_DEVICE BFloat16 to_bfloat16(float x) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

HEARTH_DEVICE uint32_t join_halves(uint32_t first, uint32_t second, int which) {
  return __byte_perm(first, second, which == 0 ? 0x5410 : 0x7632);
}

template <class T>
HEARTH_DEVICE uint32_t to_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

HEARTH_DEVICE uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

HEARTH_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// mma.sync m16n8k16, or m16n8k8 for TF32.
template <class T>
HEARTH_DEVICE void mma_instruction(const Words<4>& a, const Words<2>& b, float* acc) {
#define HEARTH_MMA(shape, type)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kArchitecture == Architecture::Turing) {
    // Its instruction is half as deep, and takes the registers of each half of k as they are.
    HEARTH_UNROLL
    for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  } else if constexpr (std::is_same_v<T, Half>) {
    HEARTH_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    HEARTH_MMA("m16n8k16", "bf16");
  } else {
    HEARTH_MMA("m16n8k8", "tf32");
  }
#undef HEARTH_MMA
}

HEARTH_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Four matrices of 8 rows by 16 bytes, from shared memory. Lane l gives the address of row l % 8
/// of matrix l / 8.
template <bool Transposed>
HEARTH_DEVICE Words<4> load_matrices(const void* row) {
  Words<4> x;
#define HEARTH_LDMATRIX(modifier)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                               \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (Transposed) {
    HEARTH_LDMATRIX(".trans");
  } else {
    HEARTH_LDMATRIX("");
  }
#undef HEARTH_LDMATRIX
  return x;
}

/// Starts to copy 16 bytes to shared memory. Unless `inside`, it writes zeros and reads nothing.
HEARTH_DEVICE void begin_copy(void* to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.u32 outside, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(shared_address(to)),
      "l"(from), "r"(static_cast<uint32_t>(inside))
      : "memory");
}
HEARTH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
HEARTH_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // Or LibTorch's next check would report it again.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

inline int wave_width() { return 32; }

template <int = 0>
__global__ void empty_kernel() {}

/// Of the code that the driver picks for the current card, which may be older than the card.
inline Architecture architecture() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, empty_kernel<>), "kernel query");
  return architecture_of(attributes.ptxVersion);
}

inline bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "stream query");
  return status != cudaStreamCaptureStatusNone;
}

// Without the second bound, ptxas spills a few registers to fit one more block on a multiprocessor.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads(kWave), 1)
    entry(const __grid_constant__ Kernel kernel, int64_t first) {
  extern __shared__ __align__(16) unsigned char shared[];
  kernel(first + blockIdx.x, *reinterpret_cast<typename Kernel::Shared*>(shared));
}

template <class Kernel>
void launch_blocks(Kernel kernel, int64_t first, int count, int threads, int shared_bytes,
                   void* stream) {
  constexpr int kSharedWithoutOptIn = 48 * 1024;
  if (shared_bytes > kSharedWithoutOptIn) {
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes),
          "shared memory request");
  }
  void* arguments[] = {&kernel, &first};
  check(cudaLaunchKernel(entry<Kernel>, dim3(count), dim3(threads), arguments, shared_bytes,
                         static_cast<cudaStream_t>(stream)),
        "kernel launch");
}

}  // namespace hearth::kernels::gpu::device
