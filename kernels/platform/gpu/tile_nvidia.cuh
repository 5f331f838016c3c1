// The MMA on NVIDIA's tensor cores: two mma.sync of 16 x 8 side by side. An operand is 32 bytes
// deep for every element type. The PTX manual has the fragments' layouts, under "mma.m16n8k16".
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct NvidiaMma : MmaBase<Unit> {
  using S = Stored<T>;
  using Accumulator = typename MmaBase<Unit>::Accumulator;
  static constexpr bool kTf32 = std::is_same_v<T, Tf32>;
  static constexpr int kHalfDepth = kPackSize<S>;
  static constexpr int kDepth = 2 * kHalfDepth;
  static constexpr int kPanelTiles = 1;
  static constexpr int kDotRuns = 1;
  static constexpr int kPanelRuns = 1;

  using FragmentA = Words<4>;
  using FragmentB = Words<4>;
  using Weights = Pack<FragmentA, kTile / kDepth>;

  HEARTH_DEVICE static FragmentA load_a(const S* data, int stride) {
    const int lane = lane_index();
    return rounded(load_matrices<false>(data + lane % 16 * stride + lane / 16 * kHalfDepth));
  }

  HEARTH_DEVICE static FragmentA load_a_from_global(const S* const* rows, int first, int width) {
    FragmentA a{};
    HEARTH_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int start = first + i / 2 * kHalfDepth;
      if (start < width)
        a[i] = load_words<1>(rows[i % 2] + start + lane_index() % 4 * (kHalfDepth / 4))[0];
    }
    return rounded(a);
  }

  HEARTH_DEVICE static FragmentB load_b(const S* data, int stride) {
    const int lane = lane_index();
    return rounded(load_matrices<false>(data + (lane / 16 * 8 + lane % 8) * stride +
                                        lane / 8 % 2 * kHalfDepth));
  }

  HEARTH_DEVICE static void mma(const FragmentA& a, const FragmentB& b, Accumulator& acc) {
    mma_instruction<T>(a, Words<2>{{b[0], b[1]}}, acc.values);
    mma_instruction<T>(a, Words<2>{{b[2], b[3]}}, acc.values + 4);
  }

  HEARTH_DEVICE static Weights to_weights(const Accumulator& acc) {
    Weights weights;
    HEARTH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kTf32) {
        // The instruction wants k = t and t + 4 in lane t. It gets 2t and 2t + 1, on both sides.
        weights[0][i] = to_tf32(acc(i % 2, i / 2));
        weights[1][i] = to_tf32(acc(i % 2, 2 + i / 2));
      } else {
        weights[0][i] = to_pair<T>(acc.values[2 * i], acc.values[2 * i + 1]);
      }
    }
    return weights;
  }

  template <int Rows, int Columns>
  HEARTH_DEVICE static void add_panel(const Weights (&weights)[Rows], const S* data, int stride,
                                      Accumulator (&accs)[Rows][Columns], int tile) {
    const int lane = lane_index();
    HEARTH_UNROLL
    for (int part = 0; part < kTile / kDepth; ++part) {
      FragmentB b;
      if constexpr (kTf32) {
        // ldmatrix cannot transpose 32-bit elements. The even columns make the first half of the
        // tile and the odd ones the second, so that one read serves both.
        const S* pair = data + (part * kDepth + lane % 4 * 2) * stride + lane / 4 * 2;
        const Words<2> upper = load_words<2>(pair);
        const Words<2> lower = load_words<2>(pair + stride);
        b = rounded({{upper[0], lower[0], upper[1], lower[1]}});
      } else {
        b = load_matrices<true>(data + lane % 16 * stride + lane / 16 * kHalfDepth);
      }
      HEARTH_UNROLL
      for (int i = 0; i < Rows; ++i) mma(weights[i][part], b, accs[i][tile]);
    }
  }

  /// A lane holds two pairs of columns, and exchanges one of them with its neighbour.
  HEARTH_DEVICE static Run<4> dot_run(const Accumulator& acc, int r, int /*run*/) {
    const int lane = lane_index();
    Run<4> run{{}, lane % 2 * 8 + lane / 2 % 2 * 4};
    HEARTH_UNROLL
    for (int c = 0; c < 2; ++c) {
      const Pack<float, 2> pair = exchange_pairs(1, acc(r, c), acc(r, 2 + c));
      run.values[c] = pair[0];
      run.values[2 + c] = pair[1];
    }
    return run;
  }

  HEARTH_DEVICE static Run<4> panel_run(const Accumulator* panel, int r, int run) {
    const Accumulator& acc = *panel;
    if constexpr (kTf32) {
      return {{{acc(r, 0), acc(r, 2), acc(r, 1), acc(r, 3)}}, lane_index() % 4 * 4};
    } else {
      return dot_run(acc, r, run);
    }
  }

 private:
  /// The tensor cores would cut off the last bits of a TF32 operand, which biases every sum.
  HEARTH_DEVICE static Words<4> rounded(Words<4> words) {
    if constexpr (kTf32) {
      HEARTH_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = to_tf32(bit_cast<float>(words[i]));
    }
    return words;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
