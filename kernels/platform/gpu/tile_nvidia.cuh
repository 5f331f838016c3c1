// The tile product on NVIDIA's tensor cores. An operand is 32 bytes deep for every element type.
#pragma once

#include "platform/gpu/tile_base.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, MatrixUnit Unit>
struct NvidiaTile : TileBase<Unit> {
  using S = Stored<T>;
  using Sum = typename TileBase<Unit>::Sum;
  static constexpr bool kTf32 = std::is_same_v<T, Tf32>;
  static constexpr int kHalfDepth = kPackSize<S>;
  static constexpr int kDepth = 2 * kHalfDepth;
  static constexpr int kPanelTiles = 1;
  static constexpr int kSumRuns = 1;
  static constexpr int kPanelRuns = 1;

  using Left = Words<4>;
  using Right = Words<4>;
  using Weights = Pack<Left, kTile / kDepth>;

  HEARTH_DEVICE static Left load_left(const S* data, int stride) {
    const int lane = lane_index();
    return rounded(load_matrices<false>(data + lane % 16 * stride + lane / 16 * kHalfDepth));
  }

  HEARTH_DEVICE static Left fetch_left(const S* const* rows, int first, int width) {
    Left left{};
    HEARTH_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int start = first + i / 2 * kHalfDepth;
      if (start < width)
        left[i] = load_words<1>(rows[i % 2] + start + lane_index() % 4 * (kHalfDepth / 4))[0];
    }
    return rounded(left);
  }

  HEARTH_DEVICE static Right load_right(const S* data, int stride) {
    const int lane = lane_index();
    return rounded(load_matrices<false>(data + (lane / 16 * 8 + lane % 8) * stride +
                                        lane / 8 % 2 * kHalfDepth));
  }

  HEARTH_DEVICE static void multiply(const Left& left, const Right& right, Sum& sum) {
    matrix_multiply<T>(left, Words<2>{{right[0], right[1]}}, sum.values);
    matrix_multiply<T>(left, Words<2>{{right[2], right[3]}}, sum.values + 4);
  }

  HEARTH_DEVICE static Weights to_weights(const Sum& sum) {
    Weights weights;
    HEARTH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kTf32) {
        // The instruction wants k = t and t + 4 in lane t. It gets 2t and 2t + 1, on both sides.
        weights[0][i] = to_tf32(sum(i % 2, i / 2));
        weights[1][i] = to_tf32(sum(i % 2, 2 + i / 2));
      } else {
        weights[0][i] = to_pair<T>(sum.values[2 * i], sum.values[2 * i + 1]);
      }
    }
    return weights;
  }

  template <int Rows, int Columns>
  HEARTH_DEVICE static void add_panel(const Weights (&weights)[Rows], const S* data, int stride,
                                      Sum (&totals)[Rows][Columns], int tile) {
    const int lane = lane_index();
    HEARTH_UNROLL
    for (int part = 0; part < kTile / kDepth; ++part) {
      Right right;
      if constexpr (kTf32) {
        // ldmatrix cannot transpose 32-bit elements. The even columns make the first half of the
        // sum and the odd ones the second, so that one read serves both.
        const S* pair = data + (part * kDepth + lane % 4 * 2) * stride + lane / 4 * 2;
        const Words<2> upper = load_words<2>(pair);
        const Words<2> lower = load_words<2>(pair + stride);
        right = rounded({{upper[0], lower[0], upper[1], lower[1]}});
      } else {
        right = load_matrices<true>(data + lane % 16 * stride + lane / 16 * kHalfDepth);
      }
      HEARTH_UNROLL
      for (int i = 0; i < Rows; ++i) multiply(weights[i][part], right, totals[i][tile]);
    }
  }

  /// A lane holds two pairs of columns, and trades one of them with its neighbour.
  HEARTH_DEVICE static Run<4> sum_run(const Sum& sum, int r, int /*run*/) {
    const int lane = lane_index();
    Run<4> run{{}, lane % 2 * 8 + lane / 2 % 2 * 4};
    HEARTH_UNROLL
    for (int c = 0; c < 2; ++c) {
      const Pack<float, 2> pair = trade(1, sum(r, c), sum(r, 2 + c));
      run.values[c] = pair[0];
      run.values[2 + c] = pair[1];
    }
    return run;
  }

  HEARTH_DEVICE static Run<4> panel_run(const Sum* panel, int r, int run) {
    const Sum& sum = *panel;
    if constexpr (kTf32) {
      return {{{sum(r, 0), sum(r, 2), sum(r, 1), sum(r, 3)}}, lane_index() % 4 * 4};
    } else {
      return sum_run(sum, r, run);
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
