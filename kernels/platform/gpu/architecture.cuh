// The families of cards that the kernels tell apart, and what each can do.
#pragma once

#include <type_traits>

#include "platform/gpu/layouts.cuh"

namespace hearth::kernels::gpu {

/// Ampere stands for every NVIDIA card from sm_80 on, and Plain for any card without a matrix unit.
enum class Architecture : uint8_t { Plain, Turing, Ampere, Cdna, Rdna3, Rdna4 };

/// As an element type: float32 in memory, which the MMA rounds to TF32.
struct Tf32 {};

/// How elements of type `T` lie in memory.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, Tf32>, float, T>;

struct Abilities {
  MatrixUnit unit = MatrixUnit::None;  ///< For half precision.
  bool bfloat16 = false;               ///< Whether the unit takes this too.
  bool tf32 = false;                   ///< Likewise.
  bool flushes_half = false;           ///< Whether it may read subnormal halves as zero.
  bool async_copies = false;           ///< cp.async: from global straight to shared memory.
  int shared_bytes = 64 * 1024;        ///< The most that every card of the family gives a block.
};

HEARTH_INLINE constexpr Abilities abilities(Architecture architecture) {
  switch (architecture) {
    case Architecture::Turing: return {.unit = MatrixUnit::MmaSync};
    case Architecture::Ampere:
      return {.unit = MatrixUnit::MmaSync,
              .bfloat16 = true,
              .tf32 = true,
              .async_copies = true,
              .shared_bytes = 99 * 1024};
    case Architecture::Cdna:
      return {.unit = MatrixUnit::Mfma, .bfloat16 = true, .flushes_half = true};
    case Architecture::Rdna3: return {.unit = MatrixUnit::WmmaRdna3, .bfloat16 = true};
    case Architecture::Rdna4: return {.unit = MatrixUnit::WmmaRdna4, .bfloat16 = true};
    default: return {};
  }
}

/// The matrix unit (tensor core) that takes `T`, or None.
template <class T>
HEARTH_INLINE constexpr MatrixUnit unit_for(Architecture architecture) {
  const Abilities can = abilities(architecture);
  const bool supported = std::is_same_v<T, Half> || (std::is_same_v<T, BFloat16> && can.bfloat16) ||
                         (std::is_same_v<T, Tf32> && can.tf32);
  return supported ? can.unit : MatrixUnit::None;
}

}  // namespace hearth::kernels::gpu
