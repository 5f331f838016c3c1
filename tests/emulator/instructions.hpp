// The vendors' matrix instructions, D = A[m][k] B[k][n] + D, as their manuals lay them out. These
// maps share no code with kernels/platform, so that each checks the other.
#pragma once

#include "platform/gpu/layouts.cuh"

namespace hearth::emulator {

using kernels::gpu::MatrixUnit;

struct Entry {
  int row;
  int column;
};

/// The entry of matrix 'A', 'B' or 'D' that element `i` of a lane's registers holds.
constexpr Entry entry_of(MatrixUnit unit, char matrix, int lane, int i) {
  if (unit == MatrixUnit::MmaSync) {
    const int quad = lane / 4;
    const int pair = lane % 4 * 2 + i % 2;
    if (matrix == 'B') return {pair + i / 2 * 8, quad};
    return {quad + i / 2 % 2 * 8, pair + i / 4 * 8};
  }
  const int group = lane / 16;
  int along = 4 * group + i;
  if (unit == MatrixUnit::WmmaRdna3) along = matrix == 'D' ? 2 * i + group : i;
  if (unit == MatrixUnit::WmmaRdna4)
    along = matrix == 'D' ? 8 * group + i : i / 4 * 8 + 4 * group + i % 4;
  return matrix == 'A' ? Entry{lane % 16, along} : Entry{along, lane % 16};
}

}  // namespace hearth::emulator
