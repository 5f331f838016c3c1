// What the rotary embedding's kernels are given.
//
// Pair i of a head is the channels (2i, 2i + 1), or with `halves` (i, i + pairs). For a token at
// position t, with angle = t * frequencies[i], the pair (a, b) becomes
//   (a cos(angle) - b sin(angle),  b cos(angle) + a sin(angle))
// Backward turns the gradient by the opposite angle.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::rotary {

/// `x` and `out` are dense [tokens, heads, width] of `dtype`, and `width` is even.
struct Problem {
  DType dtype = DType::Float32;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t turned_heads = 0;  ///< The later heads are copied.
  int64_t pairs = 0;         ///< The channels from 2 * pairs on are copied.
  bool halves = false;
  bool backward = false;
  const void* frequencies = nullptr;   ///< [pairs], of the accumulator type
  const int64_t* positions = nullptr;  ///< [period], or null for 0, 1, 2 and so on
  int64_t period = 0;                  ///< The positions repeat after so many tokens.
  int64_t offset = 0;
  const void* x = nullptr;
  void* out = nullptr;

  /// What the frequencies are multiplied by.
  template <class A>
  [[nodiscard]] HEARTH_INLINE A signed_position(int64_t token) const {
    const int64_t index = token % period;
    const auto position =
        static_cast<A>((positions != nullptr ? positions[index] : index) + offset);
    return backward ? -position : position;
  }
};

template <class A>
struct Rotation {
  A cos;
  A sin;
};

/// Within 2e-7 at any position. Unlike the math libraries' functions, this has no branch for large
/// angles, so it vectorises on a CPU and needs no stack on a GPU.
HEARTH_INLINE Rotation<float> rotation_by(float angle) {
  constexpr double kQuarterTurn = 1.57079632679489661923;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double shifted = angle * (1 / kQuarterTurn) + kRounder;
  uint64_t quarters = 0;
  __builtin_memcpy(&quarters, &shifted, sizeof(quarters));
  const auto r = static_cast<float>(angle - (shifted - kRounder) * kQuarterTurn);
  // Taylor series, for |r| up to an eighth of a turn.
  const float r2 = r * r;
  const float sin =
      r + r * r2 * (-1.0F / 6 + r2 * (1.0F / 120 + r2 * (-1.0F / 5040 + r2 * (1.0F / 362880))));
  const float cos = 1 + r2 * (-0.5F + r2 * (1.0F / 24 + r2 * (-1.0F / 720 + r2 * (1.0F / 40320))));
  const auto quadrant = static_cast<uint32_t>(quarters);
  const bool odd = (quadrant & 1U) != 0;
  const float sign = (quadrant & 2U) != 0 ? -1.0F : 1.0F;
  return {sign * (odd ? -sin : cos), sign * (odd ? cos : sin)};
}

/// One build of the kernels. They need every size above zero.
struct Kernels {
  void (*rotate)(const Problem&, void* stream);
};

}  // namespace hearth::kernels::rotary
