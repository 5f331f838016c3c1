// The HIP back end. backend.cuh lists what it defines. It uses the compiler's builtins where HIP's
// own functions have changed between releases.
#pragma once

#include <hip/hip_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "platform/gpu/layouts.cuh"

#define HEARTH_GPU device
#define HEARTH_DEVICE __device__ __forceinline__
#define HEARTH_UNROLL _Pragma("unroll")

namespace hearth::kernels::gpu::device {

inline constexpr const char* kBackendName = "hip";

// The host pass takes the wider wave, which bounds the block size of every target.
#if defined(__GFX9__) || defined(__GFX8__) || !defined(__HIP_DEVICE_COMPILE__)
inline constexpr int kWave = 64;
#else
inline constexpr int kWave = 32;
#endif

#if defined(__gfx90a__) || defined(__gfx940__) || defined(__gfx941__) || defined(__gfx942__) || \
    defined(__gfx950__)
#define HEARTH_MFMA
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::Mfma;
#elif defined(__GFX11__)
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::WmmaRdna3;
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define HEARTH_RDNA4
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::WmmaRdna4;
#else
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::None;
#endif

HEARTH_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
HEARTH_DEVICE void schedule_apart() { __builtin_amdgcn_sched_barrier(0); }
HEARTH_DEVICE void barrier() { __syncthreads(); }
HEARTH_DEVICE void note_load(const void* /*address*/, int /*bytes*/) {}
HEARTH_DEVICE void note_store(const void* /*address*/, int /*bytes*/) {}

HEARTH_DEVICE uint32_t shuffle(uint32_t bits, int lane, int width) {
  const int source = (thread_index() & (kWave - 1) & -width) + lane;
  return __builtin_amdgcn_ds_bpermute(source * 4, static_cast<int>(bits));
}

template <int Width>
HEARTH_DEVICE uint32_t shuffle_wave(uint32_t bits, int lane) {
  return shuffle(bits, lane, Width);
}
HEARTH_DEVICE uint32_t shuffle_across(uint32_t bits, int bit) {
  return shuffle(bits, (thread_index() & (kWave - 1)) ^ bit, kWave);
}
HEARTH_DEVICE bool any_lane(bool condition) {
  if constexpr (kWave == 64) {
    return __builtin_amdgcn_ballot_w64(condition) != 0;
  } else {
    return __builtin_amdgcn_ballot_w32(condition) != 0;
  }
}

HEARTH_DEVICE float to_float(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
HEARTH_DEVICE Half to_half(float x) {
  return {__builtin_bit_cast(uint16_t, static_cast<_Float16>(x))};
}
HEARTH_DEVICE BFloat16 to_bfloat16(float x) {
  return {static_cast<uint16_t>(round_to_bfloat16(__builtin_bit_cast(uint32_t, x)))};
}

HEARTH_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

template <class T, int N>
using Register = T __attribute__((ext_vector_type(N)));

template <class T, int N>
HEARTH_DEVICE auto as_register(const Pack<T, N>& pack) {
  return __builtin_bit_cast(
      Register<std::conditional_t<std::is_same_v<T, Half>, _Float16, short>, N>, pack);
}

/// MFMA or WMMA, 16 x 16 x 16.
template <class T, int N>
HEARTH_DEVICE void matrix_multiply(const Pack<T, N>& a, const Pack<T, N>& b, float* sum) {
  [[maybe_unused]] constexpr bool kHalf = std::is_same_v<T, Half>;
  [[maybe_unused]] const auto x = as_register(a);
  [[maybe_unused]] const auto y = as_register(b);
  Register<float, 256 / kWave> c;
  __builtin_memcpy(&c, sum, sizeof(c));
#if defined(HEARTH_MFMA)
  if constexpr (kHalf) {
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, c, 0, 0, 0);
  } else {
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, c, 0, 0, 0);
  }
#elif defined(__GFX11__)
  if constexpr (kHalf) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
  } else {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, c);
  }
#elif defined(HEARTH_RDNA4)
  if constexpr (kHalf) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, c);
  } else {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, c);
  }
#endif
  __builtin_memcpy(sum, &c, sizeof(c));
}

template <bool Transposed, class T>
HEARTH_DEVICE Pack<T, 8> load_matrices(const T* row) = delete;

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

inline bool is_capturing(void* stream) {
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  check(hipStreamIsCapturing(static_cast<hipStream_t>(stream), &status), "stream query");
  return status != hipStreamCaptureStatusNone;
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads(kWave))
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
