// The gate and up products as one kernel on the tile product. A block makes 64 x 64 values of h,
// and each of its four waves a quarter of that, for both products at once. So each staged tile of
// the input serves two products, and the activation is applied while both sums are in registers.
#pragma once

#include "ffn/gpu_rows.cuh"
#include "platform/gpu/staging.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::ffn {

template <class T>
struct DualGemm {
  using Tiles = Tile<T>;
  static constexpr int kSide = 64;
  static constexpr int kDepth = 128 / sizeof(T);
  static constexpr int kWaves = 4;
  using Stage = Staged<T, kSide, kDepth>;

  struct Shared {
    Stage x;
    Stage weights[2];
  };

  HEARTH_INLINE static constexpr int threads(int wave) { return kWaves * wave; }

  DualProduct p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& shared) const {
    const Gate& g = p.gate;
    const int64_t across = ceil_div<int64_t>(g.hidden, kSide);
    const int64_t first_row = block / across * kSide;
    const int64_t first_column = block % across * kSide;
    const int wave_row = wave_index() / 2 * 2 * kTile;
    const int wave_column = wave_index() % 2 * 2 * kTile;
    typename Tiles::Sum sums[2][2][2] = {};  // [tile row][tile column][gate, up]
    for (int64_t k = 0; k < p.width; k += kDepth) {
      barrier();
      stage(shared.x, p.x, first_row, g.rows - first_row, k);
      stage(shared.weights[0], p.weight, first_column, g.hidden - first_column, k);
      stage(shared.weights[1], p.weight, g.hidden + first_column, g.hidden - first_column, k);
      barrier();
      for (int d = 0; d < min<int64_t>(p.width - k, kDepth); d += kTile) {
        const typename Tiles::Operand left[2] = {
            Tiles::load_left(shared.x.at(wave_row, d), Stage::kStride),
            Tiles::load_left(shared.x.at(wave_row + kTile, d), Stage::kStride)};
        HEARTH_UNROLL
        for (int n = 0; n < 4; ++n) {
          const auto right = Tiles::load_right_transposed(
              shared.weights[n % 2].at(wave_column + n / 2 * kTile, d), Stage::kStride);
          Tiles::multiply(left[0], right, sums[0][n / 2][n % 2]);
          Tiles::multiply(left[1], right, sums[1][n / 2][n % 2]);
        }
      }
    }
    HEARTH_UNROLL
    for (int tile = 0; tile < 4; ++tile) {
      HEARTH_UNROLL
      for (int n = 0; n < Tiles::kRows * Tiles::kColumns; ++n) {
        const int r = n / Tiles::kColumns;
        const int c = n % Tiles::kColumns;
        finish(first_row + wave_row + tile / 2 * kTile + Tiles::row(r),
               first_column + wave_column + tile % 2 * kTile + Tiles::column(c),
               sums[tile / 2][tile % 2][0](r, c), sums[tile / 2][tile % 2][1](r, c));
      }
    }
  }

  HEARTH_DEVICE void stage(Stage& to, const void* matrix, int64_t first, int64_t rows,
                           int64_t k) const {
    to.template load<kWaves * kWave>(static_cast<const T*>(matrix) + first * p.width + k, p.width,
                                     rows, p.width - k);
  }

  HEARTH_DEVICE void finish(int64_t row, int64_t column, float gate, float up) const {
    const Gate& g = p.gate;
    if (row >= g.rows || column >= g.hidden) return;
    if (const T* bias = static_cast<const T*>(p.bias)) {
      gate += to_float(bias[column]);
      up += to_float(bias[g.hidden + column]);
    }
    if (T* pre = static_cast<T*>(g.pre)) {
      pre[2 * row * g.hidden + column] = from_float<T>(gate);
      pre[(2 * row + 1) * g.hidden + column] = from_float<T>(up);
    }
    static_cast<T*>(g.out)[row * g.hidden + column] =
        from_float<T>(activate<ScalarMath>(g.activation, gate).value * up);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::ffn
