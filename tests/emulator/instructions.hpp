// The vendors' matrix instructions, D = A[m][k] B[k][n] + D, as their manuals lay them out. These
// maps share no code with kernels/platform, so that each checks the other.
#pragma once

#include "platform/gpu/architecture.cuh"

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
  // The lane gives m of A, and n of B and D. This is the other coordinate.
  int k_or_m = 4 * group + i;
  if (unit == MatrixUnit::WmmaRdna3) k_or_m = matrix == 'D' ? 2 * i + group : i;
  if (unit == MatrixUnit::WmmaRdna4)
    k_or_m = matrix == 'D' ? 8 * group + i : i / 4 * 8 + 4 * group + i % 4;
  return matrix == 'A' ? Entry{lane % 16, k_or_m} : Entry{k_or_m, lane % 16};
}

/// The same for operand 'A' or 'B' of NVIDIA's m16n8k8 on TF32, whose 'D' is as above.
constexpr Entry tf32_entry_of(char matrix, int lane, int i) {
  if (matrix == 'B') return {lane % 4 + 4 * i, lane / 4};
  return {lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4};
}

/// The bits of a float32 that a TF32 instruction reads.
inline constexpr uint32_t kTf32Bits = 0xffffe000;

enum class Format : uint8_t { Half, BFloat16, Tf32 };

constexpr Format format_of(kernels::Half /*type*/) { return Format::Half; }
constexpr Format format_of(kernels::BFloat16 /*type*/) { return Format::BFloat16; }
constexpr Format format_of(kernels::gpu::Tf32 /*type*/) { return Format::Tf32; }

/// One lane's share of an instruction.
struct MatrixRegisters {
  const uint32_t* a;
  const uint32_t* b;
  float* acc;
};

/// `lanes` points to the `MatrixRegisters` of each lane of a wave. CDNA reads subnormal halves as
/// zero, as gfx90a does.
void run_matrix_instruction(kernels::gpu::Architecture architecture, Format format,
                            void* const* lanes);

}  // namespace hearth::emulator
