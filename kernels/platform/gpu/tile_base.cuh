// What all forms of the MMA have in common. tile.cuh describes the whole interface.
#pragma once

#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <MatrixUnit Unit>
struct MmaBase {
  using Layout = AccumulatorLayout<Unit, kWave>;
  static constexpr bool kIsFallback = Unit == MatrixUnit::None;
  static constexpr int kRows = Layout::kRows;
  static constexpr int kColumns = Layout::kColumns;

  /// The row and the column of this lane's entry (r, c) of an accumulator.
  HEARTH_DEVICE static int row(int r) { return Layout::row(lane_index(), r); }
  HEARTH_DEVICE static int column(int c) { return Layout::column(lane_index(), c); }

  /// Over the lanes that hold one row.
  HEARTH_DEVICE static float row_sum(float x) { return WaveGroup<>::sum(x, Layout::kRowLaneBits); }
  HEARTH_DEVICE static float row_max(float x) { return WaveGroup<>::max(x, Layout::kRowLaneBits); }

  struct Accumulator {
    float values[kRows * kColumns];

    HEARTH_DEVICE float& operator()(int r, int c) { return values[Layout::element(r, c)]; }
    HEARTH_DEVICE float operator()(int r, int c) const { return values[Layout::element(r, c)]; }
  };
};

/// Neighbouring entries of a row, which one store writes.
template <int N>
struct Run {
  Pack<float, N> values;
  int column;
};

/// Between two lanes whose indices differ in `bit`: the lower one gets both their `first` values,
/// and the upper one both their `second`. The whole wave calls this.
HEARTH_DEVICE Pack<float, 2> exchange_pairs(int bit, float first, float second) {
  const bool upper = (lane_index() & bit) != 0;
  const float taken = WaveGroup<>::from_xor(bit, upper ? first : second);
  return {{upper ? taken : first, upper ? second : taken}};
}

/// `N` registers from memory that is aligned for them.
template <int N>
HEARTH_DEVICE Words<N> load_words(const void* from) {
  return load_pack<N>(static_cast<const uint32_t*>(from));
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
