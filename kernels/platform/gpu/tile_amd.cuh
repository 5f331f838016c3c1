// The MMA on AMD's MFMA and WMMA. A lane's fragment is consecutive k for m or n = lane % 16. The
// instructions number their k otherwise, which changes nothing as long as A and B agree.
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct AmdMma : MmaBase<Unit> {
  using Base = MmaBase<Unit>;
  using Accumulator = typename Base::Accumulator;
  static constexpr int kColumns = Base::kColumns;
  /// On RDNA 3 each half of the wave holds a whole operand, and an accumulator's columns alternate
  /// between the halves.
  static constexpr bool kDuplicated = Unit == MatrixUnit::WmmaRdna3;
  static constexpr int kGroups = kWave / kTile;
  /// The registers of one instruction's operand.
  static constexpr int kWords = kDuplicated ? kTile / 2 : kColumns / 2;
  /// MFMA's operands are read for two instructions at once, to make each read 16 bytes.
  static constexpr int kParts = Unit == MatrixUnit::Mfma ? 2 : 1;
  static constexpr int kDepth = kParts * kTile;
  static constexpr int kPanelTiles = 4;
  static constexpr int kDotRuns = 1;
  static constexpr int kPanelRuns = kColumns / 2;

  using FragmentA = Words<kParts * kWords>;
  using FragmentB = FragmentA;
  using Weights = Words<kWords>;

  HEARTH_DEVICE static FragmentA load_a(const T* data, int stride) {
    return load_words<kParts * kWords>(data + lane_index() % kTile * stride + first_k() * kParts);
  }

  HEARTH_DEVICE static FragmentA load_a_from_global(const T* const* rows, int first, int width) {
    Pack<Words<4>, kParts * kWords / 4> packs{};
    HEARTH_UNROLL
    for (int i = 0; i < kParts * kWords / 4; ++i) {
      const int start = first + first_k() * kParts + i * kPackSize<T>;
      if (start < width) packs[i] = load_words<4>(rows[0] + start);
    }
    return bit_cast<FragmentA>(packs);
  }

  HEARTH_DEVICE static FragmentB load_b(const T* data, int stride) { return load_a(data, stride); }

  HEARTH_DEVICE static void mma(const FragmentA& a, const FragmentB& b, Accumulator& acc) {
    const auto a_parts = bit_cast<Pack<Weights, kParts>>(a);
    const auto b_parts = bit_cast<Pack<Weights, kParts>>(b);
    // B goes first, which transposes the result and so gives each lane a row; see layouts.cuh.
    HEARTH_UNROLL
    for (int part = 0; part < kParts; ++part)
      mma_instruction<T>(b_parts[part], a_parts[part], acc.values);
  }

  HEARTH_DEVICE static Weights to_weights(const Accumulator& acc) {
    Weights weights;
    HEARTH_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const uint32_t own = to_pair<T>(acc(0, 2 * i), acc(0, 2 * i + 1));
      if constexpr (kDuplicated) {
        const uint32_t other = shuffle_xor(own, kTile);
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
                                      Accumulator (&accs)[Rows][Columns], int tile) {
    // Which group of 16 lanes will hold column n of the accumulator, and as which of its columns.
    const int n = lane_index() % kTile;
    const int holding_group = kDuplicated ? n % 2 : n / kColumns;
    const int c = kDuplicated ? n / 2 : n % kColumns;
    const T* from = data + first_k() * stride + panel_column(holding_group, c);
    Weights b_parts[kPanelTiles];
    HEARTH_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const Words<2> upper = load_words<2>(from + 2 * word * stride);
      const Words<2> lower = load_words<2>(from + (2 * word + 1) * stride);
      HEARTH_UNROLL
      for (int j = 0; j < kPanelTiles; ++j)
        b_parts[j][word] = join_halves(upper[j / 2], lower[j / 2], j % 2);
    }
    HEARTH_UNROLL
    for (int j = 0; j < kPanelTiles; ++j) {
      HEARTH_UNROLL
      for (int i = 0; i < Rows; ++i)
        mma_instruction<T>(b_parts[j], weights[i], accs[i][tile + j].values);
    }
  }

  HEARTH_DEVICE static Run<kColumns> dot_run(const Accumulator& acc, int /*r*/, int /*run*/) {
    Run<kColumns> run{bit_cast<Pack<float, kColumns>>(acc), group() * kColumns};
    if constexpr (kDuplicated) {
      constexpr int kHalf = kColumns / 2;
      HEARTH_UNROLL
      for (int c = 0; c < kHalf; ++c) {
        const Pack<float, 2> pair = exchange_pairs(kTile, acc(0, c), acc(0, kHalf + c));
        run.values[2 * c] = pair[0];
        run.values[2 * c + 1] = pair[1];
      }
    }
    return run;
  }

  HEARTH_DEVICE static Run<2 * kPanelTiles> panel_run(const Accumulator* panel, int /*r*/,
                                                      int index) {
    Run<2 * kPanelTiles> run{{}, panel_column(group(), 2 * index)};
    HEARTH_UNROLL
    for (int i = 0; i < 2 * kPanelTiles; ++i)
      run.values[i] = panel[i % kPanelTiles](0, 2 * index + i / kPanelTiles);
    return run;
  }

 private:
  HEARTH_DEVICE static int group() { return lane_index() / kTile; }
  HEARTH_DEVICE static int first_k() { return kDuplicated ? 0 : group() * kColumns; }

  /// The first of the four columns of a panel that a group holds as its column `c`. They are laid
  /// out so that a lane stores 16 bytes at a time, and the groups of a wave fill whole sectors.
  HEARTH_DEVICE static int panel_column(int group, int c) {
    return ((c / 2 * kGroups + group) * 2 + c % 2) * kPanelTiles;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
