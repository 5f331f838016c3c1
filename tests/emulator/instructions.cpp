#include "emulator/instructions.hpp"

#include <c10/util/Half.h>

#include <array>
#include <bit>

#include "emulator/machine.hpp"

namespace hearth::emulator {
namespace {

using kernels::gpu::Architecture;
using kernels::gpu::kTile;

using Matrix = std::array<std::array<float, kTile>, kTile>;

/// How many lanes take part, and how many elements of each matrix a lane holds.
struct Counts {
  int lanes;
  int a;
  int b;
  int d;
};

constexpr Counts counts_of(MatrixUnit unit, Format format) {
  switch (unit) {
    case MatrixUnit::Mfma: return {64, 4, 4, 4};
    case MatrixUnit::WmmaRdna3: return {32, 16, 16, 8};
    case MatrixUnit::WmmaRdna4: return {32, 8, 8, 8};
    default: return format == Format::Tf32 ? Counts{32, 4, 2, 4} : Counts{32, 8, 4, 4};
  }
}

float element(const uint32_t* words, int i, Format format, bool flushes) {
  if (format == Format::Tf32) return std::bit_cast<float>(words[i] & kTf32Bits);
  const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
  if (format == Format::BFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  constexpr uint16_t kHalfExponent = 0x7c00;
  if (flushes && (bits & kHalfExponent) == 0) return 0;
  return c10::Half(bits, c10::Half::from_bits());
}

template <MatrixUnit Unit, Format Type, char Name>
Matrix gather(void* const* lanes) {
  constexpr Counts kCounts = counts_of(Unit, Type);
  Matrix matrix{};
  for (int lane = 0; lane < kCounts.lanes; ++lane) {
    const auto& registers = *static_cast<const MatrixRegisters*>(lanes[lane]);
    for (int i = 0; i < (Name == 'A' ? kCounts.a : kCounts.b); ++i) {
      const auto [row, column] =
          Type == Format::Tf32 ? tf32_entry_of(Name, lane, i) : entry_of(Unit, Name, lane, i);
      const float value =
          element(Name == 'A' ? registers.a : registers.b, i, Type, Unit == MatrixUnit::Mfma);
      float& entry = matrix[row][column];
      if (Unit == MatrixUnit::WmmaRdna3 && lane >= kTile &&
          std::bit_cast<uint32_t>(entry) != std::bit_cast<uint32_t>(value)) {
        fail("the two halves of a wave must hold the same WMMA operands");
      }
      entry = value;
    }
  }
  return matrix;
}

template <MatrixUnit Unit, Format Type>
void run(void* const* lanes) {
  constexpr Counts kCounts = counts_of(Unit, Type);
  const Matrix a = gather<Unit, Type, 'A'>(lanes);
  const Matrix b = gather<Unit, Type, 'B'>(lanes);
  Matrix product{};
  for (int m = 0; m < kTile; ++m) {
    for (int k = 0; k < kTile; ++k) {
      for (int n = 0; n < kTile; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kCounts.lanes; ++lane) {
    for (int i = 0; i < kCounts.d; ++i) {
      const auto [m, n] = entry_of(Unit, 'D', lane, i);
      static_cast<const MatrixRegisters*>(lanes[lane])->acc[i] += product[m][n];
    }
  }
}

template <MatrixUnit Unit>
void run(Format format, void* const* lanes) {
  if (format == Format::Half) return run<Unit, Format::Half>(lanes);
  run<Unit, Format::BFloat16>(lanes);
}

}  // namespace

void run_matrix_instruction(Architecture architecture, Format format, void* const* lanes) {
  if (format == Format::Tf32) return run<MatrixUnit::MmaSync, Format::Tf32>(lanes);
  switch (architecture) {
    case Architecture::Cdna: return run<MatrixUnit::Mfma>(format, lanes);
    case Architecture::Rdna3: return run<MatrixUnit::WmmaRdna3>(format, lanes);
    case Architecture::Rdna4: return run<MatrixUnit::WmmaRdna4>(format, lanes);
    default: return run<MatrixUnit::MmaSync>(format, lanes);
  }
}

}  // namespace hearth::emulator
