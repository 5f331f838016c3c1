// The CUDA back end. backend.cuh lists what it defines.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "platform/gpu/layouts.cuh"

#define HEARTH_GPU device
#define HEARTH_DEVICE __device__ __forceinline__
#define HEARTH_UNROLL _Pragma("unroll")

namespace hearth::kernels::gpu::device {

inline constexpr const char* kBackendName = "cuda";
inline constexpr int kWave = 32;
#if __CUDA_ARCH__ >= 800
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::MmaSync;
#else
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::None;
#endif

HEARTH_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HEARTH_DEVICE void schedule_apart() {}
HEARTH_DEVICE void barrier() { __syncthreads(); }
HEARTH_DEVICE void note_load(const void* /*address*/, int /*bytes*/) {}
HEARTH_DEVICE void note_store(const void* /*address*/, int /*bytes*/) {}

/// Only the group's own lanes are named, since the groups of a warp may diverge.
HEARTH_DEVICE uint32_t shuffle(uint32_t bits, int lane, int width) {
  const uint32_t members = (0xffffffffU >> (32 - width)) << (threadIdx.x & 31 & -width);
  return __shfl_sync(members, bits, lane, width);
}

inline constexpr uint32_t kWholeWarp = 0xffffffffU;

template <int Width>
HEARTH_DEVICE uint32_t shuffle_wave(uint32_t bits, int lane) {
  return __shfl_sync(kWholeWarp, bits, lane, Width);
}
HEARTH_DEVICE uint32_t shuffle_across(uint32_t bits, int bit) {
  return __shfl_xor_sync(kWholeWarp, bits, bit);
}
HEARTH_DEVICE bool any_lane(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

HEARTH_DEVICE float to_float(Half x) { return __half2float(__ushort_as_half(x.bits)); }
HEARTH_DEVICE Half to_half(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
HEARTH_DEVICE BFloat16 to_bfloat16(float x) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

HEARTH_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// mma.sync m16n8k16.
template <class T>
HEARTH_DEVICE void matrix_multiply(const Pack<T, 8>& a, const Pack<T, 4>& b, float* sum) {
  Pack<uint32_t, 4> x;
  Pack<uint32_t, 2> y;
  memcpy(&x, &a, sizeof(x));
  memcpy(&y, &b, sizeof(y));
#define HEARTH_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]))
  if constexpr (std::is_same_v<T, Half>) {
    HEARTH_MMA("f16");
  } else {
    HEARTH_MMA("bf16");
  }
#undef HEARTH_MMA
}

/// Four 8 x 8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed, class T>
HEARTH_DEVICE Pack<T, 8> load_matrices(const T* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  Pack<uint32_t, 4> x;
#define HEARTH_LDMATRIX(modifier)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                               \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (Transposed) {
    HEARTH_LDMATRIX(".trans");
  } else {
    HEARTH_LDMATRIX("");
  }
#undef HEARTH_LDMATRIX
  Pack<T, 8> result;
  memcpy(&result, &x, sizeof(x));
  return result;
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // Or LibTorch's next check would report it again.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

inline int wave_width() { return 32; }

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
  if (shared_bytes > 48 * 1024) {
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
