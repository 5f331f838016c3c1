// The MMA's fallback in plain FMA, for float32 and for cards without a matrix unit.
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct FmaFallback : MmaBase<Unit> {
  using Base = MmaBase<Unit>;
  using S = Stored<T>;
  using Accumulator = typename Base::Accumulator;
  static constexpr int kColumns = Base::kColumns;
  static constexpr int kRun = 4;
  static constexpr int kDepth = 4;
  static constexpr int kPanelTiles = 1;
  static constexpr int kDotRuns = kColumns / kRun;
  static constexpr int kPanelRuns = kDotRuns;

  using FragmentA = Pack<float, kDepth>;
  using FragmentB = Pack<FragmentA, kColumns>;
  using Weights = Pack<float, kTile>;

  HEARTH_DEVICE static FragmentA load_a(const S* data, int stride) {
    return load_floats<kDepth>(data + Base::row(0) * stride);
  }

  HEARTH_DEVICE static FragmentA load_a_from_global(const S* const* rows, int first, int width) {
    return first < width ? load_floats<kDepth>(rows[0] + first) : FragmentA{};
  }

  HEARTH_DEVICE static FragmentB load_b(const S* data, int stride) {
    FragmentB b;
    HEARTH_UNROLL
    for (int c = 0; c < kColumns; ++c)
      b[c] = load_floats<kDepth>(data + Base::column(0) * stride +
                                 Base::Layout::column(0, c) * stride);
    return b;
  }

  HEARTH_DEVICE static void mma(const FragmentA& a, const FragmentB& b, Accumulator& acc) {
    HEARTH_UNROLL
    for (int i = 0; i < kDepth * kColumns; ++i) {
      const int k = i / kColumns;
      const int c = i % kColumns;
      acc(0, c) += a[k] * b[c][k];
    }
  }

  /// A lane needs the whole of its row. It stays in float32.
  HEARTH_DEVICE static Weights to_weights(const Accumulator& acc) {
    Weights weights;
    HEARTH_UNROLL
    for (int k = 0; k < kTile; ++k) {
      const int holder = k / kColumns * kTile;
      weights[Base::Layout::column(holder, k % kColumns)] =
          WaveGroup<>::from(holder + Base::row(0), acc(0, k % kColumns));
    }
    return weights;
  }

  template <int Rows, int Columns>
  HEARTH_DEVICE static void add_panel(const Weights (&weights)[Rows], const S* data, int stride,
                                      Accumulator (&accs)[Rows][Columns], int tile) {
    const S* own = data + Base::column(0);
    HEARTH_UNROLL
    for (int k = 0; k < kTile; ++k) {
      if (k % kDepth == 0) {
        // Or all loads are hoisted to the top, and registers spill.
        HEARTH_UNROLL
        for (int i = 0; i < Rows * kColumns; ++i)
          force_compute(accs[i / kColumns][tile](0, i % kColumns));
        scheduling_barrier();
      }
      HEARTH_UNROLL
      for (int c = 0; c < kColumns; c += kRun) {
        const auto line = load_floats<kRun>(own + (k * stride + Base::Layout::column(0, c)));
        HEARTH_UNROLL
        for (int i = 0; i < Rows * kRun; ++i)
          accs[i / kRun][tile](0, c + i % kRun) += weights[i / kRun][k] * line[i % kRun];
      }
    }
  }

  HEARTH_DEVICE static Run<kRun> dot_run(const Accumulator& acc, int /*r*/, int index) {
    const int c = index * kRun;
    return {{{acc(0, c), acc(0, c + 1), acc(0, c + 2), acc(0, c + 3)}}, Base::column(c)};
  }

  HEARTH_DEVICE static Run<kRun> panel_run(const Accumulator* panel, int r, int index) {
    return dot_run(*panel, r, index);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
