// The gate and up products as one kernel built on MMAs. Each staged tile of the input serves
// both products, and the activation is applied while both sums are in registers.
#pragma once

#include "ffn/gpu_gate.cuh"
#include "platform/gpu/staging.cuh"
#include "platform/gpu/tile.cuh"
#include "platform/gpu/tile_shapes.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::ffn {

/// A block makes `rows()` by `kColumns` values of h, and its waves are two by two.
template <class T>
struct DualGemm {
  using S = Stored<T>;
  using Mma = MmaFor<T>;
  static constexpr int kColumns = 64;
  /// Neighbouring blocks go down this many blocks of rows, so that both operands stay in the cache.
  static constexpr int kBand = 8;

  HEARTH_INLINE static constexpr int rows(Architecture architecture) {
    return 2 * gemm_shape<T>(architecture).row_tiles * kTile;
  }
  HEARTH_INLINE static constexpr int depth(Architecture architecture) {
    return gemm_shape<T>(architecture).depth_bytes / static_cast<int>(sizeof(S));
  }
  HEARTH_INLINE static constexpr int shared_bytes(Architecture architecture) {
    return staging_buffers(architecture) * (rows(architecture) + 2 * kColumns) *
           staged_stride<S>(depth(architecture)) * static_cast<int>(sizeof(S));
  }
  HEARTH_INLINE static constexpr int threads(int wave) { return kTileWaves * wave; }

  static constexpr int kRows = rows(kArchitecture);
  static constexpr int kDepth = depth(kArchitecture);
  static constexpr int kStride = staged_stride<S>(kDepth);
  static constexpr int kBuffers = staging_buffers(kArchitecture);
  static constexpr int kWaveTiles = kColumns / 2 / kTile;
  /// The gate's tiles, and then the same columns of the up product.
  using Sums = AccumulatorGrid<T, kRows / 2 / kTile, 2 * kWaveTiles>;
  template <int Rows>
  using Copy = TileCopy<S, Rows, kDepth, kTileWaves * kWave>;

  struct alignas(16) Stage {
    S x[kRows * kStride];
    S weights[2][kColumns * kStride];
  };
  struct Shared {
    Stage stages[kBuffers];
  };
  static_assert(sizeof(Shared) == shared_bytes(kArchitecture));
  static_assert(sizeof(Shared) <= kAbilities.shared_bytes);

  DualGemmProblem p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& shared) const {
    if constexpr (kRunsHere<T>) run(block, shared);
  }

  HEARTH_DEVICE void run(int64_t block, Shared& shared) const {
    const Gate& g = p.gate;
    const int64_t in_band = kBand * ceil_div<int64_t>(g.hidden, kColumns);
    const int64_t band_start = block / in_band * kBand;
    const int64_t band = min<int64_t>(kBand, ceil_div<int64_t>(g.rows, kRows) - band_start);
    const int64_t first_row = (band_start + block % in_band % band) * kRows;
    const int64_t first_column = block % in_band / band * kColumns;
    const int rows_here = static_cast<int>(min<int64_t>(g.rows - first_row, kRows));
    const int columns_here = static_cast<int>(min<int64_t>(g.hidden - first_column, kColumns));
    const int width = static_cast<int>(p.width);
    const S* x = static_cast<const S*>(p.x) + first_row * width;
    const S* gate = static_cast<const S*>(p.weight) + first_column * width;
    const S* up = gate + g.hidden * width;

    Copy<kRows> x_copy;
    Copy<kColumns> gate_copy;
    Copy<kColumns> up_copy;
    const auto begin = [&](Stage& to, int k) {
      const int from = k < width ? k : 0;
      x_copy.begin(to.x, x + from, width, rows_here, width - k);
      gate_copy.begin(to.weights[0], gate + from, width, columns_here, width - k);
      up_copy.begin(to.weights[1], up + from, width, columns_here, width - k);
      x_copy.commit();
    };

    const int wave_row = wave_index() / 2 * (kRows / 2);
    const int wave_column = wave_index() % 2 * (kColumns / 2);
    Sums sums{};
    begin(shared.stages[0], 0);
    wait_for_tiles(x_copy, gate_copy, up_copy);
    for (int k = 0, buffer = 0; k < width; k += kDepth) {
      const Stage& stage = shared.stages[buffer];
      buffer ^= kBuffers - 1;
      begin(shared.stages[buffer], k + kDepth);
      sums.template add_dots<kDepth>(
          min(width - k, kDepth),
          [&](int tile, int d) {
            return Mma::load_a(stage.x + (wave_row + tile * kTile) * kStride + d, kStride);
          },
          [&](int tile, int d) {
            const int row = wave_column + tile % kWaveTiles * kTile;
            return Mma::load_b(stage.weights[tile / kWaveTiles] + row * kStride + d, kStride);
          });
      wait_for_tiles(x_copy, gate_copy, up_copy);
    }

    HEARTH_UNROLL
    for (int r = 0; r < Sums::kRows; ++r) {
      HEARTH_UNROLL
      for (int n = 0; n < kWaveTiles * Mma::kDotRuns; ++n) {
        const auto gates = sums.dot_run(r, n / Mma::kDotRuns, n % Mma::kDotRuns);
        const auto ups = sums.dot_run(r, kWaveTiles + n / Mma::kDotRuns, n % Mma::kDotRuns);
        finish(first_row + wave_row + Sums::row(r), first_column + wave_column + gates.column,
               gates.values, ups.values);
      }
    }
  }

  /// `N` neighbouring values of h.
  template <int N>
  HEARTH_DEVICE void finish(int64_t row, int64_t column, Pack<float, N> gate,
                            Pack<float, N> up) const {
    const Gate& g = p.gate;
    if (row >= g.rows || column >= g.hidden) return;
    const int count = static_cast<int>(min<int64_t>(g.hidden - column, N));
    const S* bias = static_cast<const S*>(p.bias);
    Pack<float, N> h;
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      if (bias != nullptr && i < count) {
        gate[i] += to_float(bias[column + i]);
        up[i] += to_float(bias[g.hidden + column + i]);
      }
      h[i] = activate<ScalarMath>(g.activation, gate[i]).value * up[i];
    }
    if (S* pre = static_cast<S*>(g.pre)) {
      store(pre + 2 * row * g.hidden + column, gate, count);
      store(pre + (2 * row + 1) * g.hidden + column, up, count);
    }
    store(static_cast<S*>(g.out) + row * g.hidden + column, h, count);
  }

  template <int N>
  HEARTH_DEVICE void store(S* to, const Pack<float, N>& values, int count) const {
    if (p.gate.hidden % N == 0) return store_floats(to, values);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) store_floats(to + i, Pack<float, 1>{{values[i]}});
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::ffn
