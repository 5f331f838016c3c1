// Products of 16 x 16 tiles by one whole wave, with sums in float32, on the card's matrix unit if
// it takes the element type. `Tile<T>` has two products, whose operands' rows start at multiples of
// 16 bytes. Dot products, sum[m][n] += <left[m], right[n]>, go `kDepth` elements at a time:
//
//   load_left(data, stride), load_right(data, stride)     from shared memory
//   fetch_left(rows, first, width)     from this lane's rows in global memory; zeros past `width`
//   multiply(left, right, sum)
//   sum_run(sum, r, i)                 run i of `kSumRuns`, for storing row r
//
// Weighted sums, total[m][n] += weights[m][k] * rows[k][n], go a panel of `kPanelTiles` tiles at a
// time. Each unit orders a panel's columns in its own way, which only `panel_run` undoes:
//
//   to_weights(sum)                    rounds a sum of dot products; it stays in registers
//   add_panel(weights, data, stride, totals, tile)
//   panel_run(panel, r, i)             run i of `kPanelRuns`
//
// Kernels use these through `TileGrid`.
#pragma once

#include "platform/gpu/tile_amd.cuh"
#include "platform/gpu/tile_nvidia.cuh"
#include "platform/gpu/tile_plain.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit = unit_for<T>(kArchitecture)>
using Tile = std::conditional_t<
    Unit == MatrixUnit::None, PlainTile<T, Unit>,
    std::conditional_t<Unit == MatrixUnit::MmaSync, NvidiaTile<T, Unit>, AmdTile<T, Unit>>>;

/// A wave's sums. A lane holds `kRows` by `kColumns` of their entries.
template <class T, int RowTiles, int ColumnTiles>
struct TileGrid {
  using Tiles = Tile<T>;
  static constexpr int kRows = RowTiles * Tiles::kRows;
  static constexpr int kColumns = ColumnTiles * Tiles::kColumns;

  typename Tiles::Sum tiles[RowTiles][ColumnTiles];

  HEARTH_DEVICE float& operator()(int r, int c) {
    return tiles[r / Tiles::kRows][c / Tiles::kColumns](r % Tiles::kRows, c % Tiles::kColumns);
  }

  HEARTH_DEVICE static int row(int r) {
    return r / Tiles::kRows * kTile + Tiles::row(r % Tiles::kRows);
  }

  /// Of dot products: how far column `c` lies past the lane's first one, the same in every lane.
  HEARTH_DEVICE static constexpr int column_offset(int c) {
    return c / Tiles::kColumns * kTile + Tiles::Layout::column(0, c % Tiles::kColumns);
  }
  HEARTH_DEVICE static int column(int c) { return Tiles::column(0) + column_offset(c); }

  HEARTH_DEVICE void scale_row(int r, float factor) {
    HEARTH_UNROLL
    for (int c = 0; c < kColumns; ++c) (*this)(r, c) *= factor;
  }

  /// Adds dot products of `Depth` elements, of which all from `used` on are zeros. `left(i, d)` and
  /// `right(j, d)` give the operands of a row and a column of tiles, from element `d`. With
  /// `Rolled`, as always in plain FMA, `d` is no constant and few operands are loaded ahead.
  template <int Depth, bool Rolled = false, class Left, class Right>
  HEARTH_DEVICE void add_dots(int used, const Left& left, const Right& right) {
    if constexpr (Rolled || Tiles::kPlain) {
      HEARTH_NO_UNROLL
      for (int d = 0; d < used; d += 2 * Tiles::kDepth) {
        add_dots_at(d, left, right);
        add_dots_at(d + Tiles::kDepth, left, right);
      }
    } else {
      HEARTH_UNROLL
      for (int d = 0; d < Depth; d += Tiles::kDepth) {
        add_dots_at(d, left, right);
        if (d / Tiles::kDepth % 2 != 0) limit_lookahead();
      }
    }
  }

  /// Run `i` of row `r` of dot products, in a column of tiles. The whole wave calls this.
  [[nodiscard]] HEARTH_DEVICE auto dot_run(int r, int tile, int i) const {
    auto run = Tiles::sum_run(tiles[r / Tiles::kRows][tile], r % Tiles::kRows, i);
    run.column += tile * kTile;
    return run;
  }

  /// Adds `rows`, in shared memory, by `weights`. Columns from `used` on may be left out.
  template <int WeightTiles>
  HEARTH_DEVICE void add_weighted(const TileGrid<T, RowTiles, WeightTiles>& weights,
                                  const Stored<T>* rows, int stride, int used) {
    HEARTH_UNROLL
    for (int k = 0; k < WeightTiles; ++k) {
      typename Tiles::Weights rounded[RowTiles];
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles; ++i) rounded[i] = Tiles::to_weights(weights.tiles[i][k]);
      HEARTH_UNROLL
      for (int j = 0; j < ColumnTiles; j += Tiles::kPanelTiles) {
        if (Tiles::kPlain && j * kTile >= used) continue;
        Tiles::add_panel(rounded, rows + (k * stride + j) * kTile, stride, tiles, j);
        limit_lookahead();
      }
    }
  }

  /// Stores row `r` of weighted sums, times `scale`, as far as column `used`, which is a multiple
  /// of 16 bytes. The whole wave calls this, with 0 for a row that is not wanted.
  template <class Out>
  HEARTH_DEVICE void store_weighted(int r, Out* to, int used, float scale) const {
    HEARTH_UNROLL
    for (int j = 0; j < ColumnTiles; j += Tiles::kPanelTiles) {
      HEARTH_UNROLL
      for (int i = 0; i < Tiles::kPanelRuns; ++i) {
        const auto run = Tiles::panel_run(&tiles[r / Tiles::kRows][j], r % Tiles::kRows, i);
        const int column = j * kTile + run.column;
        if (column < used) store_floats(to + column, run.values, scale);
      }
    }
  }

 private:
  /// WMMA's operands are large, and the compiler would load so many ahead that registers spill.
  HEARTH_DEVICE void limit_lookahead() {
    if constexpr (kWave == 32 && Tiles::kPanelTiles > 1) {
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles * ColumnTiles; ++i)
        settle(tiles[i / ColumnTiles][i % ColumnTiles].values[0]);
      schedule_apart();
    }
  }

  template <class Left, class Right>
  HEARTH_DEVICE void add_dots_at(int d, const Left& left, const Right& right) {
    typename Tiles::Left lefts[RowTiles];
    HEARTH_UNROLL
    for (int i = 0; i < RowTiles; ++i) lefts[i] = left(i, d);
    HEARTH_UNROLL
    for (int j = 0; j < ColumnTiles; ++j) {
      const typename Tiles::Right operand = right(j, d);
      HEARTH_UNROLL
      for (int i = 0; i < RowTiles; ++i) Tiles::multiply(lefts[i], operand, tiles[i][j]);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
