// RMSNorm's backward on the GPU, which reads x and the gradient once and writes dx once.
// params.hpp has the mathematics.
//
// A block takes the rows of one partial sum of the weight's gradient. Its threads form teams, and a
// team takes one row at a time. A thread keeps the same columns throughout: it holds their values
// in registers while the team sums the row, and adds up their share of the weight's gradient.
#pragma once

#include "norm/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::norm {

template <class T, int N>
struct NormBackward {
  static constexpr int kThreads = 512;
  /// A thread keeps up to 16 values in registers. If a row is wider than what a whole block keeps,
  /// the rest of it is read twice.
  static constexpr int kPacksInRegisters = min(16 / N, 4);
  static constexpr int kNarrowestWave = 32;
  static constexpr int kBanks = 32;

  using Floats = Pack<float, N>;

  struct RowSums {
    float squares;
    float dot;  ///< The sum of g * weight * x.
  };

  struct Shared {
    RowSums of_waves[2][kThreads / kNarrowestWave];  ///< Rows alternate, which saves a barrier.
    float weight_grads[N][kThreads + kBanks / N];
  };

  HEARTH_INLINE static constexpr int threads(int /*wave*/) { return kThreads; }

  /// The narrowest team that holds a row, with no more teams than rows.
  static int team_width_for(int64_t width) {
    int team = kThreads / kRowsPerPart;
    while (team < kThreads && int64_t{team} * kPacksInRegisters * N < width) team *= 2;
    return team;
  }

  Problem p;
  int team_width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int teams = kThreads / team_width;
    const int step = team_width * N;
    const int first_column = thread_index() % team_width * N;
    const int64_t first_row = block * kRowsPerPart;
    const int64_t rows = min<int64_t>(kRowsPerPart, p.rows - first_row);
    float* part = static_cast<float*>(p.weight_parts) + block * p.width;
    Floats weights[kPacksInRegisters] = {};
    Floats weight_grads[kPacksInRegisters] = {};
    HEARTH_UNROLL
    for (int k = 0; k < kPacksInRegisters; ++k) {
      if (first_column + k * step < p.width) weights[k] = weight_at(first_column + k * step);
    }
    for (int trip = 0; trip * teams < rows; ++trip) {
      const int row = trip * teams + thread_index() / team_width;
      const int64_t width = row < rows ? p.width : 0;  // Idle teams still join the barriers.
      const int64_t start = (first_row + row) * p.width;
      Pack<T, N> x[kPacksInRegisters] = {};
      Pack<T, N> g[kPacksInRegisters] = {};
      HEARTH_UNROLL
      for (int k = 0; k < kPacksInRegisters; ++k) {
        if (first_column + k * step >= width) continue;
        x[k] = pack_at(p.x, start + first_column + k * step);
        g[k] = pack_at(p.grad_out, start + first_column + k * step);
      }
      RowSums sums{};
      HEARTH_UNROLL
      for (int k = 0; k < kPacksInRegisters; ++k) add_to(sums, x[k], g[k], weights[k]);
      for (int64_t c = first_column + kPacksInRegisters * step; c < width; c += step)
        add_to(sums, pack_at(p.x, start + c), pack_at(p.grad_out, start + c), weight_at(c));
      sums = sum_over_team(sums, shared.of_waves[trip % 2]);

      const float r = inverse_rms(sums.squares, p);
      const Row factors{r, sums.dot * r * r / static_cast<float>(p.width)};
      HEARTH_UNROLL
      for (int k = 0; k < kPacksInRegisters; ++k) {
        if (first_column + k * step < width)
          finish(start + first_column + k * step, factors, x[k], g[k], weights[k], weight_grads[k]);
      }
      // These columns exist only if the block is one team, so each has one writer.
      for (int64_t c = first_column + kPacksInRegisters * step; c < width; c += step) {
        Floats weight_grad = trip == 0 ? Floats{} : load_pack<N>(part + c);
        finish(start + c, factors, pack_at(p.x, start + c), pack_at(p.grad_out, start + c),
               weight_at(c), weight_grad);
        store_pack(part + c, weight_grad);
      }
    }
    HEARTH_UNROLL
    for (int k = 0; k < kPacksInRegisters; ++k) {
      if (k * step < p.width) store_sum_of_teams(part, k * step, weight_grads[k], shared);
    }
  }

  struct Row {
    float r;
    float x_factor;  ///< r² * mean(g * weight * x)
  };

  HEARTH_DEVICE static Pack<T, N> pack_at(const void* array, int64_t index) {
    return load_pack<N>(static_cast<const T*>(array) + index);
  }

  [[nodiscard]] HEARTH_DEVICE Floats weight_at(int64_t column) const {
    return load_pack<N>(static_cast<const float*>(p.weight) + column);
  }

  HEARTH_DEVICE static void add_to(RowSums& sums, const Pack<T, N>& x, const Pack<T, N>& g,
                                   const Floats& weight) {
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      sums.squares += to_float(x[i]) * to_float(x[i]);
      sums.dot += to_float(g[i]) * weight[i] * to_float(x[i]);
    }
  }

  [[nodiscard]] HEARTH_DEVICE RowSums sum_over_team(RowSums sums, RowSums* of_waves) const {
    sums = {WaveGroup<>::sum(sums.squares, team_width - 1),
            WaveGroup<>::sum(sums.dot, team_width - 1)};
    if (team_width <= kWave) return sums;
    if (lane_index() == 0) of_waves[wave_index()] = sums;
    barrier();
    const int waves = team_width / kWave;
    RowSums total{};
    const int first_wave = wave_index() & -waves;  // Rounds down, since `waves` is a power of two.
    for (int w = 0; w < waves; ++w) {
      const RowSums& of_wave = of_waves[first_wave + w];
      total.squares += of_wave.squares;
      total.dot += of_wave.dot;
    }
    return total;
  }

  HEARTH_DEVICE void finish(int64_t index, const Row& row, const Pack<T, N>& x, const Pack<T, N>& g,
                            const Floats& weight, Floats& weight_grad) const {
    Floats dx = p.addend != nullptr ? to_floats(pack_at(p.addend, index)) : Floats{};
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      dx[i] += (to_float(g[i]) * weight[i] - to_float(x[i]) * row.x_factor) * row.r;
      weight_grad[i] += to_float(g[i]) * to_float(x[i]) * row.r;
    }
    store_floats(static_cast<T*>(p.out) + index, dx);
  }

  /// Sums one pack of each thread over the teams, in their order, into `part` from column `first`.
  HEARTH_DEVICE void store_sum_of_teams(float* part, int first, const Floats& weight_grad,
                                        Shared& shared) const {
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) shared.weight_grads[i][thread_index()] = weight_grad[i];
    barrier();
    for (int c = thread_index(); c < team_width * N && first + c < p.width; c += kThreads) {
      Pack<float, 1> total{};
      for (int thread = c / N; thread < kThreads; thread += team_width)
        total[0] += shared.weight_grads[c % N][thread];
      store_pack(part + first + c, total);
    }
    barrier();
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::norm
