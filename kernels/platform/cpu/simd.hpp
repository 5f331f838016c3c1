// Vectors for CPU kernels, on the vector extensions of GCC and Clang.
//
// A kernel file is compiled once per instruction set, with HEARTH_ISA naming its namespace.
// LibTorch's at::vec has one width per build and is scalar on baseline x86; these kernels need
// several widths in one file, and SSE2 and NEON at full speed.
#pragma once

#include <type_traits>
#include <utility>

#include "platform/scalar.hpp"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace hearth::kernels::cpu::HEARTH_ISA {

#if defined(__AVX512F__)
inline constexpr const char* kIsaName = "avx512";
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(__AVX2__) && defined(HEARTH_AVX512_ON_AVX2)
// For tests on a processor without AVX-512: its tiles and loops, which the compiler splits in two.
inline constexpr const char* kIsaName = "avx512_on_avx2";
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr const char* kIsaName = "avx2";
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr const char* kIsaName = "baseline";
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr const char* kIsaName = "baseline";
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kFloatsPerLine = kCacheLineBytes / sizeof(float);

/// The type in which elements of `T` are summed.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Lanes in the widest vector of `A`. Float64 serves gradient checks, and stays scalar.
template <class A>
inline constexpr int kLanes = std::is_same_v<A, double> ? 1 : kVectorBytes / 4;

template <class T, int N>
struct VectorOf {
  using type [[gnu::vector_size(N * sizeof(T))]] = T;
};

template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

/// `N` lanes of `T`. One lane is plain `T`, and everything below takes that too.
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
inline constexpr int kLanesOf = std::is_arithmetic_v<V> ? 1 : static_cast<int>(sizeof(V) / 4);

template <class To, class From>
HEARTH_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class V, class T>
HEARTH_INLINE V splat(T value) {
  return value - V{};  // Unlike adding zero, this is exact for -0 and so costs nothing.
}

template <class To, class From>
HEARTH_INLINE To convert(From value) {
  if constexpr (std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return __builtin_convertvector(value, To);
  }
}

template <class V>
HEARTH_INLINE V load_raw(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
HEARTH_INLINE void store_raw(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

/// Into the second-level cache, which keeps far more misses in flight than the first.
HEARTH_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Reads `N` 16-bit words, each into a 32-bit lane.
template <int N>
HEARTH_INLINE Vec<uint32_t, N> load_widened(const void* from) {
#ifdef __AVX512F__
  if constexpr (N == 16) {
    return bit_cast<Vec<uint32_t, N>>(_mm512_maskz_cvtepu16_epi32(0xffff, load_raw<__m256i>(from)));
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    return bit_cast<Vec<uint32_t, N>>(_mm256_cvtepu16_epi32(load_raw<__m128i>(from)));
  }
#endif
  return convert<Vec<uint32_t, N>>(load_raw<Vec<uint16_t, N>>(from));
}

// For converting float16 without an instruction for it. All are bits of a float32.
inline constexpr int kMantissaBits = 23;
inline constexpr int kExtraMantissaBits = 13;  ///< That float32 has and float16 lacks.
inline constexpr uint32_t kExponentOne = 1U << kMantissaBits;
inline constexpr uint32_t kBiasDifference = (127 - 15) * kExponentOne;
inline constexpr uint32_t kInfinityBits = 0x7f800000;

template <int N>
HEARTH_INLINE Vec<float, N> load_half(const Half* from) {
  using F = Vec<float, N>;
  using U = Vec<uint32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, load_raw<__m256i>(from));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return _mm256_cvtph_ps(load_raw<__m128i>(from));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_loadu_si64(from));
#elif defined(__aarch64__)
  if constexpr (N == 4) return bit_cast<F>(vcvt_f32_f16(load_raw<float16x4_t>(from)));
#endif
  const U bits = load_widened<N>(from);
  constexpr uint32_t kInfinityOrNan = 31 * kExponentOne;
  const U shifted = (bits & 0x7fffU) << kExtraMantissaBits;
  const U normal = shifted + kBiasDifference;
  // A subnormal is given the leading one of the least normal number, which is then subtracted.
  const U subnormal = bit_cast<U>(bit_cast<F>(normal + kExponentOne) - 0x1p-14F);
  const U finite = shifted < kExponentOne ? subnormal : normal;
  const U magnitude = shifted >= kInfinityOrNan ? shifted | kInfinityBits : finite;
  return bit_cast<F>(magnitude | ((bits & 0x8000U) << 16));
}

template <int N>
HEARTH_INLINE Vec<uint16_t, N> to_half_bits(Vec<float, N> value) {
  using F = Vec<float, N>;
  using U = Vec<uint32_t, N>;
  using H = Vec<uint16_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return bit_cast<H>(_mm512_maskz_cvtps_ph(0xffff, value, 0));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return bit_cast<H>(_mm256_cvtps_ph(value, 0));
#elif defined(__aarch64__)
  if constexpr (N == 4) return bit_cast<H>(vcvt_f16_f32(bit_cast<float32x4_t>(value)));
#endif
  constexpr uint32_t kOneHalf = 126 * kExponentOne;
  constexpr uint32_t kLeastNormal = kBiasDifference + kExponentOne;
  constexpr uint32_t kOverflow = kBiasDifference + 31 * kExponentOne;
  constexpr uint32_t kHalfNan = 0x7e00;
  constexpr uint32_t kHalfInfinity = 0x7c00;
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7fffffffU;
  // Adding one half moves a subnormal's bits to the bottom, rounded by the addition itself.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5F) - kOneHalf;
  const U is_odd = (magnitude >> kExtraMantissaBits) & 1U;  // Ties go to even.
  const U normal = (magnitude - kBiasDifference + 0xfffU + is_odd) >> kExtraMantissaBits;
  const U finite = magnitude < kLeastNormal ? subnormal : normal;
  const U special = magnitude > kInfinityBits ? splat<U>(kHalfNan) : splat<U>(kHalfInfinity);
  return convert<H>((magnitude >= kOverflow ? special : finite) | ((bits >> 16) & 0x8000U));
}

/// Reads `N` elements, at any alignment, as their accumulator type.
template <int N, class T>
HEARTH_INLINE Vec<Accumulator<T>, N> load(const T* from) {
  if constexpr (std::is_same_v<T, Half>) {
    return load_half<N>(from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<Vec<float, N>>(load_widened<N>(from) << 16);
  } else {
    return load_raw<Vec<T, N>>(from);
  }
}

/// Writes every lane of `value`, at any alignment, rounding to nearest even.
template <class T, class V>
HEARTH_INLINE void store(T* to, V value) {
  constexpr int N = kLanesOf<V>;
  if constexpr (std::is_same_v<T, Half>) {
    store_raw(to, to_half_bits<N>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_raw(to, convert<Vec<uint16_t, N>>(round_to_bfloat16(bit_cast<Vec<uint32_t, N>>(value))));
  } else {
    static_assert(sizeof(V) == N * sizeof(T));
    store_raw(to, value);
  }
}

/// Lanes in 16 bytes. Shuffles within such a block are far cheaper than those across two.
inline constexpr int kBlockLanes = 4;

/// In each block, the sums of neighbouring lanes of `a`, and then those of `b`.
template <class V, int... I>
HEARTH_INLINE V add_pairs(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
  constexpr int N = sizeof...(I);
  constexpr int kBlock = min(N, kBlockLanes);
  constexpr auto even = [](int lane) {
    const int within = 2 * (lane % kBlock);
    return lane / kBlock * kBlock + within % kBlock + (within < kBlock ? 0 : N);
  };
  return __builtin_shufflevector(a, b, even(I)...) +
         __builtin_shufflevector(a, b, (even(I) + 1)...);
}

/// As many lanes of `a` followed by `b` as there are indices, from lane `First`.
template <int First, class V, int... I>
HEARTH_INLINE auto lanes_from(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
  if constexpr (sizeof...(I) == 1) {
    return a[First];
  } else {
    return __builtin_shufflevector(a, b, (First + I)...);
  }
}

/// The lanes of `a` and then those of `b`.
template <class V>
HEARTH_INLINE auto concatenate(V a, V b) {
  return lanes_from<0>(a, b, std::make_integer_sequence<int, 2 * kLanesOf<V>>{});
}

/// Combines the halves of `v` until it has `K` lanes.
template <int K, class V, class F>
HEARTH_INLINE auto fold_to(V v, const F& combine) {
  if constexpr (kLanesOf<V> <= K) {
    return v;
  } else {
    constexpr int kHalf = kLanesOf<V> / 2;
    constexpr auto lanes = std::make_integer_sequence<int, kHalf>{};
    return fold_to<K>(combine(lanes_from<0>(v, v, lanes), lanes_from<kHalf>(v, v, lanes)), combine);
  }
}

/// The same, by adding them.
template <int K, class V>
HEARTH_INLINE auto fold_to(V v) {
  return fold_to<K>(v, [](auto a, auto b) { return a + b; });
}

/// `a` in the lanes whose number is below `count`, and `b` in the rest. Lanes count from `first`.
template <class V>
HEARTH_INLINE V select_first(int count, V a, V b, int first = 0) {
  if constexpr (kLanesOf<V> == 1) {
    return first < count ? a : b;
  } else {
    static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_raw<Vec<int32_t, kLanesOf<V>>>(kIndex) + first < count ? a : b;
  }
}

/// Lane k of the result is the sum of all lanes of `v[k]`. `K` is a power of two, at most the
/// width.
template <int K, class V>
HEARTH_INLINE auto sum_each(const V* v) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanesOf<V>>{};
  if constexpr (K == 1) {
    return fold_to<1>(v[0]);
  } else if constexpr (K == 2) {
    const auto block = fold_to<kBlockLanes>(add_pairs(v[0], v[1], lanes));
    constexpr int kLeft = kLanesOf<std::remove_const_t<decltype(block)>>;
    if constexpr (kLeft == 2) {
      return block;
    } else {
      const auto sums = add_pairs(block, block, std::make_integer_sequence<int, kLeft>{});
      return lanes_from<0>(sums, sums, std::make_integer_sequence<int, 2>{});
    }
  } else if constexpr (K == kBlockLanes) {
    return fold_to<K>(add_pairs(add_pairs(v[0], v[1], lanes), add_pairs(v[2], v[3], lanes), lanes));
  } else {
    return lanes_from<0>(sum_each<K / 2>(v), sum_each<K / 2>(v + K / 2),
                         std::make_integer_sequence<int, K>{});
  }
}

template <class V>
HEARTH_INLINE auto sum_lanes(V v) {
  return sum_each<1>(&v);
}

/// e^x for x below 88, within 3 ulp. Results under e^-87 become zero, and NaN stays NaN.
/// It is 2^n e^r, with n = round(x / ln 2), r = x - n ln 2, and a polynomial for e^r.
template <class V>
HEARTH_INLINE V exp(V x) {
  if constexpr (std::is_same_v<V, double>) {
    return __builtin_exp(x);
  } else {
    using U = Vec<uint32_t, kLanesOf<V>>;
    constexpr float kRounder = 0x1.8p23F + 127;  // Leaves the biased exponent in the low bits.
    constexpr float kLog2E = 0x1.715476p0F;
    constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough that its product with n is exact.
    constexpr float kLn2Low = 0x1.7f7d1cp-20F;
    const V shifted = x * kLog2E + kRounder;
    const V n = shifted - kRounder;
    const V r = (x - n * kLn2High) - n * kLn2Low;
    const V p = (((r * 0.00829031784F + 0.04189796F) * r + 0.166676357F) * r + 0.499991506F) * r +
                0.999999702F;
    const V scale = bit_cast<V>(bit_cast<U>(shifted) << kMantissaBits);
    return x < -87.0F ? V{} : (p * r + 1.0F) * scale;
  }
}

/// Calls `body(T{})` with the storage type of `dtype`.
template <class F>
HEARTH_INLINE auto with_type(DType dtype, const F& body) {
  switch (dtype) {
    case DType::Float16: return body(Half{});
    case DType::BFloat16: return body(BFloat16{});
    case DType::Float64: return body(double{});
    default: return body(float{});
  }
}

/// Calls `body(index, width)` over `count` elements: whole vectors, then one lane at a time.
template <class A, class F>
HEARTH_INLINE void for_each_vector(int64_t count, const F& body) {
  int64_t i = 0;
  for (; i + kLanes<A> <= count; i += kLanes<A>) body(i, std::integral_constant<int, kLanes<A>>{});
  for (; i < count; ++i) body(i, std::integral_constant<int, 1>{});
}

/// The sum of `term(index, width)` over `count` elements, taken as in `for_each_vector`.
template <class A, class F>
HEARTH_INLINE A sum_over(int64_t count, const F& term) {
  Vec<A> lanes{};
  A rest = 0;
  for_each_vector<A>(count, [&](int64_t i, auto width) {
    if constexpr (decltype(width)::value == 1) {
      rest += term(i, width);
    } else {
      lanes += term(i, width);
    }
  });
  return sum_lanes(lanes) + rest;
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
