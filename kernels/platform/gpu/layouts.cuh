// Which entries of a 16 x 16 tile each lane of a wave holds, for each family of matrix units.
//
// An MMA's accumulator C[m][n] is held as kRows rows in each lane, `row(lane, r)`, with the same
// columns `column(lane, c)` in each. The lane's register `element(r, c)` holds that entry. The
// lanes that share a row differ in the bits of `kRowLaneBits`, and `column(lane, c)` is always
// `column(lane, 0) + column(0, c)`.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::gpu {

enum class MatrixUnit : uint8_t { None, MmaSync, Mfma, WmmaRdna3, WmmaRdna4 };

inline constexpr int kTile = 16;

/// One row in each lane. AMD's instructions put a column in each lane; tile_amd.cuh swaps their
/// operands, which transposes that.
template <MatrixUnit Unit, int Wave>
struct AccumulatorLayout {
  static constexpr int kRows = 1;
  static constexpr int kColumns = kTile * kTile / Wave;
  static constexpr int kRowLaneBits = Wave - 16;

  HEARTH_INLINE static constexpr int row(int lane, int /*r*/) { return lane % 16; }
  HEARTH_INLINE static constexpr int column(int lane, int c) {
    // The groups of 16 lanes take turns at holding this many neighbouring columns.
    constexpr int kRun = Unit == MatrixUnit::WmmaRdna3 ? 1 : Unit == MatrixUnit::WmmaRdna4 ? 8 : 4;
    return (c / kRun * (Wave / 16) + lane / 16) * kRun + c % kRun;
  }
  HEARTH_INLINE static constexpr int element(int /*r*/, int c) { return c; }
};

/// Two m16n8 results side by side.
template <>
struct AccumulatorLayout<MatrixUnit::MmaSync, 32> {
  static constexpr int kRows = 2;
  static constexpr int kColumns = 4;
  static constexpr int kRowLaneBits = 3;

  HEARTH_INLINE static constexpr int row(int lane, int r) { return lane / 4 + 8 * r; }
  HEARTH_INLINE static constexpr int column(int lane, int c) {
    return c / 2 * 8 + lane % 4 * 2 + c % 2;
  }
  HEARTH_INLINE static constexpr int element(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }
};

/// `N` values that move as one load or store, of up to 16 bytes at a time.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T values[N];

  HEARTH_INLINE T& operator[](int i) { return values[i]; }
  HEARTH_INLINE const T& operator[](int i) const { return values[i]; }
};

/// `N` 32-bit registers, such as a lane's fragment of an MMA operand.
template <int N>
using Words = Pack<uint32_t, N>;

}  // namespace hearth::kernels::gpu
