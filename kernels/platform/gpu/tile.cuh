// Matrix multiply-accumulate (MMA): C += A B on 16 x 16 tiles, by one whole wave. The accumulator C
// is float32. A fragment is the part of A or B that one lane holds. `MmaFor<T>` uses the card's
// matrix unit if that takes `T`, and else falls back to plain FMA. Rows start at multiples of 16
// bytes. A run is a few neighbouring entries of a row of C, gathered in one lane for one store.
//
// Dot products, C[m][n] += <A[m], B[n]> as in Q Kᵀ, go `kDepth` elements at a time:
//
//   load_a(data, stride), load_b(data, stride)    fragments, from shared memory
//   load_a_from_global(rows, first, width)        from this lane's rows; zeros past `width`
//   mma(a, b, acc)
//   dot_run(acc, r, i)                            run i of the `kDotRuns` in row r
//
// Weighted sums, C[m][n] += weights[m][k] * rows[k][n] as in P V, go a panel at a time: that is
// `kPanelTiles` tiles side by side. Each unit orders a panel's columns in its own way, which only
// `panel_run` undoes:
//
//   to_weights(acc)                               an accumulator as a fragment of A, in registers
//   add_panel(weights, data, stride, accs, tile)
//   panel_run(panel, r, i)                        run i of the `kPanelRuns` in row r
//
// Kernels use these through `AccumulatorGrid`.
#pragma once

#include "platform/gpu/tile_amd.cuh"
#include "platform/gpu/tile_nvidia.cuh"
#include "platform/gpu/tile_plain.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit = unit_for<T>(kArchitecture)>
using MmaFor = std::conditional_t<
    Unit == MatrixUnit::None, FmaFallback<T, Unit>,
    std::conditional_t<Unit == MatrixUnit::MmaSync, NvidiaMma<T, Unit>, AmdMma<T, Unit>>>;

/// A wave's accumulators, `RowTiles` by `ColumnTiles` tiles. A lane holds `kRows` by `kColumns` of
/// their entries: its entry (r, c) lies at `row(r)` and `column(c)` of the grid.
template <class T, int RowTiles, int ColumnTiles>
struct AccumulatorGrid {
  using Mma = MmaFor<T>;
  static constexpr int kRows = RowTiles * Mma::kRows;
  static constexpr int kColumns = ColumnTiles * Mma::kColumns;

  typename Mma::Accumulator tiles[RowTiles][ColumnTiles];

  HEARTH_DEVICE float& operator()(int r, int c) {
    return tiles[r / Mma::kRows][c / Mma::kColumns](r % Mma::kRows, c % Mma::kColumns);
  }

  HEARTH_DEVICE static int row(int r) { return r / Mma::kRows * kTile + Mma::row(r % Mma::kRows); }

  /// Of dot products: how far column `c` lies past the lane's first one, the same in every lane.
  HEARTH_DEVICE static constexpr int column_offset(int c) {
    return c / Mma::kColumns * kTile + Mma::Layout::column(0, c % Mma::kColumns);
  }
  HEARTH_DEVICE static int column(int c) { return Mma::column(0) + column_offset(c); }

  HEARTH_DEVICE void scale_row(int r, float factor) {
    HEARTH_UNROLL
    for (int c = 0; c < kColumns; ++c) (*this)(r, c) *= factor;
  }

  /// Adds dot products of `Depth` elements, of which all from `used` on are zeros. `a_at(i, d)` and
  /// `b_at(j, d)` give the fragments for row i and column j of tiles, from element `d`. With
  /// `Rolled`, and always in the fallback, the loop is not unrolled, which saves registers.
  template <int Depth, bool Rolled = false, class LoadA, class LoadB>
  HEARTH_DEVICE void add_dots(int used, const LoadA& a_at, const LoadB& b_at) {
    if constexpr (Rolled || Mma::kIsFallback) {
      HEARTH_NO_UNROLL
      for (int d = 0; d < used; d += 2 * Mma::kDepth) {
        add_dots_at(d, a_at, b_at);
        add_dots_at(d + Mma::kDepth, a_at, b_at);
      }
    } else {
      HEARTH_UNROLL
      for (int d = 0; d < Depth; d += Mma::kDepth) {
        add_dots_at(d, a_at, b_at);
        if (d / Mma::kDepth % 2 != 0) limit_lookahead();
      }
    }
  }

  /// Run `i` of row `r` of dot products, in a column of tiles. The whole wave calls this.
  [[nodiscard]] HEARTH_DEVICE auto dot_run(int r, int tile, int i) const {
    auto run = Mma::dot_run(tiles[r / Mma::kRows][tile], r % Mma::kRows, i);
    run.column += tile * kTile;
    return run;
  }

  /// Adds the product of `weights` and `rows` in shared memory. Columns from `used` may be skipped.
  template <int WeightTiles>
  HEARTH_DEVICE void add_weighted(const AccumulatorGrid<T, RowTiles, WeightTiles>& weights,
                                  const Stored<T>* rows, int stride, int used) {
    HEARTH_UNROLL
    for (int k = 0; k < WeightTiles; ++k) {
      typename Mma::Weights rounded[RowTiles];
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles; ++i) rounded[i] = Mma::to_weights(weights.tiles[i][k]);
      HEARTH_UNROLL
      for (int j = 0; j < ColumnTiles; j += Mma::kPanelTiles) {
        if (Mma::kIsFallback && j * kTile >= used) continue;
        Mma::add_panel(rounded, rows + (k * stride + j) * kTile, stride, tiles, j);
        limit_lookahead();
      }
    }
  }

  /// Stores row `r` of weighted sums, times `scale`, as far as column `used`, which is a multiple
  /// of 16 bytes. The whole wave calls this, with 0 for a row that is not wanted.
  template <class Out>
  HEARTH_DEVICE void store_weighted(int r, Out* to, int used, float scale) const {
    HEARTH_UNROLL
    for (int j = 0; j < ColumnTiles; j += Mma::kPanelTiles) {
      HEARTH_UNROLL
      for (int i = 0; i < Mma::kPanelRuns; ++i) {
        const auto run = Mma::panel_run(&tiles[r / Mma::kRows][j], r % Mma::kRows, i);
        const int column = j * kTile + run.column;
        if (column < used) store_floats(to + column, run.values, scale);
      }
    }
  }

 private:
  /// WMMA's operands are large, and the compiler would load so many ahead that registers spill.
  HEARTH_DEVICE void limit_lookahead() {
    constexpr bool kIsWmma = kWave == 32 && Mma::kPanelTiles > 1;
    if constexpr (kIsWmma) {
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles * ColumnTiles; ++i)
        force_compute(tiles[i / ColumnTiles][i % ColumnTiles].values[0]);
      scheduling_barrier();
    }
  }

  template <class LoadA, class LoadB>
  HEARTH_DEVICE void add_dots_at(int d, const LoadA& a_at, const LoadB& b_at) {
    typename Mma::FragmentA a[RowTiles];
    HEARTH_UNROLL
    for (int i = 0; i < RowTiles; ++i) a[i] = a_at(i, d);
    HEARTH_UNROLL
    for (int j = 0; j < ColumnTiles; ++j) {
      const typename Mma::FragmentB b = b_at(j, d);
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles; ++i) Mma::mma(a[i], b, tiles[i][j]);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
