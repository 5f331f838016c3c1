// The tile product in plain FMA, for float32 and for cards without a matrix unit.
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct PlainTile : TileBase<Unit> {
  using Base = TileBase<Unit>;
  using S = Stored<T>;
  using Sum = typename Base::Sum;
  static constexpr int kColumns = Base::kColumns;
  static constexpr int kRun = 4;
  static constexpr int kDepth = 4;
  static constexpr int kPanelTiles = 1;
  static constexpr int kSumRuns = kColumns / kRun;
  static constexpr int kPanelRuns = kSumRuns;

  using Left = Pack<float, kDepth>;
  using Right = Pack<Left, kColumns>;
  using Weights = Pack<float, kTile>;

  HEARTH_DEVICE static Left load_left(const S* data, int stride) {
    return load_floats<kDepth>(data + Base::row(0) * stride);
  }

  HEARTH_DEVICE static Left fetch_left(const S* const* rows, int first, int width) {
    return first < width ? load_floats<kDepth>(rows[0] + first) : Left{};
  }

  HEARTH_DEVICE static Right load_right(const S* data, int stride) {
    Right right;
    HEARTH_UNROLL
    for (int c = 0; c < kColumns; ++c)
      right[c] = load_floats<kDepth>(data + Base::column(0) * stride +
                                     Base::Layout::column(0, c) * stride);
    return right;
  }

  HEARTH_DEVICE static void multiply(const Left& left, const Right& right, Sum& sum) {
    HEARTH_UNROLL
    for (int i = 0; i < kDepth * kColumns; ++i)
      sum(0, i % kColumns) += left[i / kColumns] * right[i % kColumns][i / kColumns];
  }

  /// A lane needs the whole of its row. It stays in float32.
  HEARTH_DEVICE static Weights to_weights(const Sum& sum) {
    Weights weights;
    HEARTH_UNROLL
    for (int k = 0; k < kTile; ++k) {
      const int holder = k / kColumns * kTile;
      weights[Base::Layout::column(holder, k % kColumns)] =
          WaveGroup<>::from(holder + Base::row(0), sum(0, k % kColumns));
    }
    return weights;
  }

  template <int Rows, int Columns>
  HEARTH_DEVICE static void add_panel(const Weights (&weights)[Rows], const S* data, int stride,
                                      Sum (&totals)[Rows][Columns], int tile) {
    const S* own = data + Base::column(0);
    HEARTH_UNROLL
    for (int k = 0; k < kTile; ++k) {
      if (k % kDepth == 0) {
        // Or all loads are hoisted to the top, and registers spill.
        HEARTH_UNROLL
        for (int i = 0; i < Rows * kColumns; ++i)
          settle(totals[i / kColumns][tile](0, i % kColumns));
        schedule_apart();
      }
      HEARTH_UNROLL
      for (int c = 0; c < kColumns; c += kRun) {
        const auto line = load_floats<kRun>(own + (k * stride + Base::Layout::column(0, c)));
        HEARTH_UNROLL
        for (int i = 0; i < Rows * kRun; ++i)
          totals[i / kRun][tile](0, c + i % kRun) += weights[i / kRun][k] * line[i % kRun];
      }
    }
  }

  HEARTH_DEVICE static Run<kRun> sum_run(const Sum& sum, int /*r*/, int index) {
    const int c = index * kRun;
    return {{{sum(0, c), sum(0, c + 1), sum(0, c + 2), sum(0, c + 3)}}, Base::column(c)};
  }

  HEARTH_DEVICE static Run<kRun> panel_run(const Sum* panel, int r, int index) {
    return sum_run(*panel, r, index);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
