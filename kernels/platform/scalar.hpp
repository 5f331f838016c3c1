// Element types, and the few scalar helpers that CPU and GPU kernels share.
#pragma once

#include <cstdint>

// Shared helpers are always inlined: an out-of-line copy made for AVX-512 could otherwise be the
// one that the linker keeps for baseline code.
#if defined(__HIP__)
#define HEARTH_INLINE __attribute__((host, device, always_inline)) inline
#elif defined(__CUDACC__)
#define HEARTH_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define HEARTH_INLINE __attribute__((always_inline)) inline
#endif

// For shared code that calls what exists only inside a kernel.
#if defined(__HIP__) || defined(__CUDACC__)
#define HEARTH_IN_KERNEL __attribute__((device)) __attribute__((always_inline)) inline
#else
#define HEARTH_IN_KERNEL HEARTH_INLINE
#endif

namespace hearth::kernels {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

/// How elements are stored. The accumulator type is float64 for Float64, and else float32.
enum class DType : uint8_t { Float32, Float16, BFloat16, Float64 };

/// Row strides stay below this, since a GPU uses 32-bit offsets within a tile that it copies.
inline constexpr int64_t kMaxStagedStride = 1 << 23;

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
HEARTH_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HEARTH_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HEARTH_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
HEARTH_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// The bfloat16 nearest to a float, ties to even, from and as 32 bits. `U` may be a vector.
template <class U>
HEARTH_INLINE U round_to_bfloat16(U bits) {
  constexpr uint32_t kMagnitudeBits = 0x7fffffff;
  constexpr uint32_t kInfinity = 0x7f800000;
  constexpr uint32_t kQuietNan = 0x7fc0;
  // Adds just under half of the last bit that stays, and one more if that bit is odd.
  const U rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (bits & kMagnitudeBits) > kInfinity ? U{} + kQuietNan : rounded;
}

/// What turns a softmax's exponentials into weights. An empty row gets zeros. `V` may be a vector.
template <class V>
HEARTH_INLINE V reciprocal_or_zero(V sum) {
  return sum == 0 ? V{} : 1 / sum;
}

/// Where a running maximum starts. It is the lowest finite number, so every finite score counts,
/// and scores that are all -inf give zeros, not NaN.
template <class A>
inline constexpr A kLowest =
    static_cast<A>(sizeof(A) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127);

}  // namespace hearth::kernels
