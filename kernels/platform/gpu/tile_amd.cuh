// The tile product on AMD's MFMA and WMMA. A lane holds a run of k for m or n = lane % 16. The
// instructions number their k otherwise, which changes nothing as long as both operands agree.
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct AmdTile : TileBase<Unit> {
  using Base = TileBase<Unit>;
  using Sum = typename Base::Sum;
  static constexpr int kColumns = Base::kColumns;
  /// On RDNA 3 each half of the wave holds a whole operand, and a sum's columns alternate between
  /// them.
  static constexpr bool kMirrored = Unit == MatrixUnit::WmmaRdna3;
  static constexpr int kGroups = kWave / kTile;
  /// The registers of one instruction's operand.
  static constexpr int kWords = kMirrored ? kTile / 2 : kColumns / 2;
  /// MFMA's operands are read for two instructions at once, to make each read 16 bytes.
  static constexpr int kParts = Unit == MatrixUnit::Mfma ? 2 : 1;
  static constexpr int kDepth = kParts * kTile;
  static constexpr int kPanelTiles = 4;
  static constexpr int kSumRuns = 1;
  static constexpr int kPanelRuns = kColumns / 2;

  using Left = Words<kParts * kWords>;
  using Right = Left;
  using Weights = Words<kWords>;

  HEARTH_DEVICE static Left load_left(const T* data, int stride) {
    return load_words<kParts * kWords>(data + lane_index() % kTile * stride + first_k() * kParts);
  }

  HEARTH_DEVICE static Left fetch_left(const T* const* rows, int first, int width) {
    Pack<Words<4>, kParts * kWords / 4> packs{};
    HEARTH_UNROLL
    for (int i = 0; i < kParts * kWords / 4; ++i) {
      const int start = first + first_k() * kParts + i * kPackSize<T>;
      if (start < width) packs[i] = load_words<4>(rows[0] + start);
    }
    return bit_cast<Left>(packs);
  }

  HEARTH_DEVICE static Right load_right(const T* data, int stride) {
    return load_left(data, stride);
  }

  HEARTH_DEVICE static void multiply(const Left& left, const Right& right, Sum& sum) {
    const auto lefts = bit_cast<Pack<Weights, kParts>>(left);
    const auto rights = bit_cast<Pack<Weights, kParts>>(right);
    HEARTH_UNROLL
    for (int part = 0; part < kParts; ++part)
      matrix_multiply<T>(rights[part], lefts[part], sum.values);
  }

  HEARTH_DEVICE static Weights to_weights(const Sum& sum) {
    Weights weights;
    HEARTH_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const uint32_t own = to_pair<T>(sum(0, 2 * i), sum(0, 2 * i + 1));
      if constexpr (kMirrored) {
        const uint32_t other = shuffle_across(own, kTile);
        const uint32_t even = group() == 0 ? own : other;
        const uint32_t odd = group() == 0 ? other : own;
        weights[2 * i] = join_halves(even, odd, 0);
        weights[2 * i + 1] = join_halves(even, odd, 1);
      } else {
        weights[i] = own;
      }
    }
    return weights;
  }

  /// These cards cannot transpose as they read. So a lane reads four neighbouring columns of each
  /// of its rows, and gives one to each of the panel's four tiles.
  template <int Rows, int Columns>
  HEARTH_DEVICE static void add_panel(const Weights (&weights)[Rows], const T* data, int stride,
                                      Sum (&totals)[Rows][Columns], int tile) {
    // Which lanes will hold column n of a sum, and as which of their columns.
    const int n = lane_index() % kTile;
    const int holders = kMirrored ? n % 2 : n / kColumns;
    const int c = kMirrored ? n / 2 : n % kColumns;
    const T* from = data + first_k() * stride + panel_column(holders, c);
    Weights rights[kPanelTiles];
    HEARTH_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const Words<2> upper = load_words<2>(from + 2 * word * stride);
      const Words<2> lower = load_words<2>(from + (2 * word + 1) * stride);
      HEARTH_UNROLL
      for (int j = 0; j < kPanelTiles; ++j)
        rights[j][word] = join_halves(upper[j / 2], lower[j / 2], j % 2);
    }
    HEARTH_UNROLL
    for (int j = 0; j < kPanelTiles; ++j) {
      HEARTH_UNROLL
      for (int i = 0; i < Rows; ++i)
        matrix_multiply<T>(rights[j], weights[i], totals[i][tile + j].values);
    }
  }

  HEARTH_DEVICE static Run<kColumns> sum_run(const Sum& sum, int /*r*/, int /*run*/) {
    Run<kColumns> run{bit_cast<Pack<float, kColumns>>(sum), group() * kColumns};
    if constexpr (kMirrored) {
      constexpr int kHalf = kColumns / 2;
      HEARTH_UNROLL
      for (int c = 0; c < kHalf; ++c) {
        const Pack<float, 2> pair = trade(kTile, sum(0, c), sum(0, kHalf + c));
        run.values[2 * c] = pair[0];
        run.values[2 * c + 1] = pair[1];
      }
    }
    return run;
  }

  HEARTH_DEVICE static Run<2 * kPanelTiles> panel_run(const Sum* panel, int /*r*/, int index) {
    Run<2 * kPanelTiles> run{{}, panel_column(group(), 2 * index)};
    HEARTH_UNROLL
    for (int i = 0; i < 2 * kPanelTiles; ++i)
      run.values[i] = panel[i % kPanelTiles](0, 2 * index + i / kPanelTiles);
    return run;
  }

 private:
  HEARTH_DEVICE static int group() { return lane_index() / kTile; }
  HEARTH_DEVICE static int first_k() { return kMirrored ? 0 : group() * kColumns; }

  /// The first of the four columns of a panel that a group holds as its column `c`. They are dealt
  /// out so that a lane stores 16 bytes at a time, and the groups of a wave fill whole sectors.
  HEARTH_DEVICE static int panel_column(int group, int c) {
    return ((c / 2 * kGroups + group) * 2 + c % 2) * kPanelTiles;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
