// What the GPU kernels share. A thread block keeps some rows of one side resident in shared memory,
// 16 for each wave, and streams the listed rows of the other side past them. Scores stay in the
// tile product's registers, as [resident row][streamed row].
#pragma once

#include "attention/params.hpp"
#include "platform/gpu/staging.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

using attention::kBlock;

/// `Width` bounds the head size. `Resident` and `Step` rows of each side are staged at a time.
template <class T, int Width, int Resident, int Step>
struct AttentionBlock {
  using Tiles = Tile<T>;
  using Sum = typename Tiles::Sum;
  using ResidentRows = Staged<T, Resident, Width>;
  using StreamedRows = Staged<T, Step, Width>;
  static constexpr int kWidthTiles = Width / kTile;
  static constexpr int kStepTiles = Step / kTile;
  static constexpr int kThreads = Resident / kTile * kWave;

  HEARTH_INLINE static constexpr int threads(int wave) { return Resident / kTile * wave; }

  /// This lane's row `r`, counted from the first resident one.
  HEARTH_DEVICE static int own_row(int r) { return wave_index() * kTile + Tiles::row(r); }

  template <class Rows>
  HEARTH_DEVICE static void stage(Rows& to, const attention::Problem& p,
                                  const attention::View& view, int64_t b, int64_t h, int64_t first,
                                  int64_t length) {
    to.template load<kThreads>(view.row<T>(b, h, first), view.row_stride, length - first, p.width);
  }

  /// The dot products of this wave's resident rows with the streamed ones.
  HEARTH_DEVICE static void dot_rows(const attention::Problem& p, const ResidentRows& own,
                                     const StreamedRows& other, Sum (&dots)[kStepTiles]) {
    HEARTH_UNROLL
    for (int t = 0; t < kStepTiles; ++t) dots[t] = {};
    for (int d = 0; d < static_cast<int>(p.width); d += kTile) {
      const auto left = Tiles::load_left(own.at(wave_index() * kTile, d), ResidentRows::kStride);
      HEARTH_UNROLL
      for (int t = 0; t < kStepTiles; ++t) {
        Tiles::multiply(left,
                        Tiles::load_right_transposed(other.at(t * kTile, d), StreamedRows::kStride),
                        dots[t]);
      }
    }
  }

  /// Adds the streamed rows, weighted, to each resident row's total.
  HEARTH_DEVICE static void add_rows(const attention::Problem& p, const Sum (&weights)[kStepTiles],
                                     const StreamedRows& other, Sum (&totals)[kWidthTiles]) {
    HEARTH_UNROLL
    for (int t = 0; t < kStepTiles; ++t) {
      const auto left = Tiles::to_left(weights[t]);
      HEARTH_UNROLL
      for (int d = 0; d < kWidthTiles; ++d) {
        if (d * kTile >= static_cast<int>(p.width)) continue;
        Tiles::multiply(left,
                        Tiles::load_right(other.at(t * kTile, d * kTile), StreamedRows::kStride),
                        totals[d]);
      }
    }
  }

  /// Writes this lane's share of its row `r`.
  HEARTH_DEVICE static void write_row(const attention::Problem& p, T* to,
                                      const Sum (&totals)[kWidthTiles], int r, float scale) {
    HEARTH_UNROLL
    for (int d = 0; d < kWidthTiles; ++d) {
      HEARTH_UNROLL
      for (int c = 0; c < Tiles::kColumns; ++c) {
        const int column = d * kTile + Tiles::column(c);
        if (column < static_cast<int>(p.width)) to[column] = from_float<T>(totals[d](r, c) * scale);
      }
    }
  }
};

/// Which of the `Step` streamed rows from `first` a resident row sees, as bits from the lowest.
/// `side` is 0 where queries are resident, and 1 where keys are. Rows past either end see nothing.
HEARTH_DEVICE uint64_t visible_bits(const attention::Problem& p, int pattern, int side, int64_t row,
                                    int64_t first) {
  if (row >= (side == 0 ? p.queries : p.keys)) return 0;
  const int64_t left = (side == 0 ? p.keys : p.queries) - first;
  const uint64_t inside = left < kBlock ? (uint64_t{1} << left) - 1 : ~uint64_t{0};
  if (pattern == attention::kFull) return inside;
  return inside &
         (p.plan.bits[(2 * int64_t{pattern} + side) * kBlock + row % kBlock] >> (first % kBlock));
}

/// An entry's score from its dot product. An explicit FMA, so that backward rounds as forward did.
HEARTH_DEVICE float score_of(const attention::Problem& p, float scale, float dot, const float* bias,
                             int64_t query, int64_t key) {
  return __builtin_fmaf(
      dot, scale,
      bias != nullptr ? bias[query * p.bias.row_stride + key * p.bias_key_stride] : 0.0F);
}

HEARTH_DEVICE const float* bias_of(const attention::Problem& p, int64_t b, int64_t h) {
  return p.bias.data != nullptr ? p.bias.row<float>(b, h, 0) : nullptr;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
