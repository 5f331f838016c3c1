// The tile product: sum[m][n] += left[m][k] * right[k][n], all 16 x 16, by one whole wave, with the
// sum in float32. It uses the matrix unit for half and bfloat16, and plain FMA otherwise.
//
// Operands are read from shared memory. Their rows must start at multiples of 16 bytes.
#pragma once

#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

inline constexpr int kTile = 16;

template <class T, MatrixUnit Unit = (sizeof(T) == 2 ? kMatrixUnit : MatrixUnit::None)>
struct Tile {
  using Layout = SumLayout<Unit, kWave>;
  static constexpr bool kPlain = Unit == MatrixUnit::None;
  static constexpr int kRows = Layout::kRows;
  static constexpr int kColumns = Layout::kColumns;

  /// The row and the column of this lane's entry (r, c) of a sum.
  HEARTH_DEVICE static int row(int r) { return Layout::row(lane_index(), r); }
  HEARTH_DEVICE static int column(int c) { return Layout::column(lane_index(), c); }

  /// Over the lanes that hold one row.
  HEARTH_DEVICE static float row_sum(float x) { return LaneGroup{}.sum(x, Layout::kRowLanes); }
  HEARTH_DEVICE static float row_max(float x) { return LaneGroup{}.max(x, Layout::kRowLanes); }

  struct Sum {
    float values[kRows * kColumns];

    HEARTH_DEVICE float& operator()(int r, int c) { return values[Layout::element(r, c)]; }
    HEARTH_DEVICE float operator()(int r, int c) const { return values[Layout::element(r, c)]; }
  };

 private:
  static constexpr bool kNvidia = Unit == MatrixUnit::MmaSync;
  /// Outside NVIDIA's layout a lane holds a run of k, for m or n = lane % 16. RDNA4 numbers its k
  /// otherwise, which changes nothing as long as both operands agree.
  static constexpr int kRun = kPlain || Unit == MatrixUnit::WmmaRdna3 ? kTile : 256 / kWave;

  /// Without a matrix unit the right operand stays in shared memory.
  template <bool Transposed>
  struct InMemory {
    const T* data;
    int stride;
  };

  HEARTH_DEVICE static int first_k() { return lane_index() / kTile * kRun % kTile; }

 public:
  using Operand = Pack<T, kRun>;

  /// From `data[m * stride + k]`.
  HEARTH_DEVICE static Operand load_left(const T* data, int stride) {
    const int lane = lane_index();
    if constexpr (kNvidia) {
      return load_matrices<false>(data + lane % 16 * stride + lane / 16 * 8);
    } else {
      return load_pack<kRun>(data + lane % kTile * stride + first_k());
    }
  }

  /// From `data[n * stride + k]`.
  HEARTH_DEVICE static auto load_right_transposed(const T* data, int stride) {
    const int lane = lane_index();
    if constexpr (kPlain) {
      return InMemory<true>{data, stride};
    } else if constexpr (kNvidia) {
      return load_matrices<false>(data + (lane / 16 * 8 + lane % 8) * stride + (lane & 8));
    } else {
      return load_left(data, stride);
    }
  }

  /// From `data[k * stride + n]`.
  HEARTH_DEVICE static auto load_right(const T* data, int stride) {
    const int lane = lane_index();
    if constexpr (kPlain) {
      return InMemory<false>{data, stride};
    } else if constexpr (kNvidia) {
      return load_matrices<true>(data + lane % 16 * stride + lane / 16 * 8);
    } else {
      Operand operand;
      HEARTH_UNROLL
      for (int k = 0; k < kRun; ++k) operand[k] = data[(first_k() + k) * stride + lane % kTile];
      return operand;
    }
  }

  /// A sum, rounded to `T`, as the left operand of the next product. It stays in registers.
  HEARTH_DEVICE static Operand to_left(const Sum& sum) {
    Operand operand;
    HEARTH_UNROLL
    for (int k = 0; k < kRun; ++k) {
      if constexpr (kRun < kTile) {
        operand[k] = from_float<T>(sum.values[k]);
      } else {
        constexpr bool kInterleaved = Unit == MatrixUnit::WmmaRdna3;
        const int holder = lane_index() % kTile + kTile * (kInterleaved ? k % 2 : k / kColumns);
        operand[k] = from_float<T>(
            LaneGroup{}.from(holder, sum.values[kInterleaved ? k / 2 : k % kColumns]));
      }
    }
    return operand;
  }

  HEARTH_DEVICE static void multiply(const Operand& left, const Operand& right, Sum& sum) {
    if constexpr (kNvidia) {
      const auto halves = bit_cast<Pack<Pack<T, 4>, 2>>(right);
      matrix_multiply(left, halves[0], sum.values);
      matrix_multiply(left, halves[1], sum.values + 4);
    } else {
      matrix_multiply(right, left, sum.values);
    }
  }

  template <bool Transposed>
  HEARTH_DEVICE static void multiply(const Operand& left, const InMemory<Transposed>& right,
                                     Sum& sum) {
    constexpr int kStep = 4;
    HEARTH_UNROLL
    for (int k = 0; k < kTile; k += kStep) {
      schedule_apart();  // Or all loads are hoisted to the top, and registers spill.
      HEARTH_UNROLL
      for (int c = 0; c < kColumns; c += kStep) {
        // A 4 x 4 block of the right operand, a load for each of its rows in memory.
        HEARTH_UNROLL
        for (int i = 0; i < kStep; ++i) {
          const auto line =
              load_floats<kStep>(right.data + (Transposed ? column(c + i) * right.stride + k
                                                          : (k + i) * right.stride + column(c)));
          HEARTH_UNROLL
          for (int j = 0; j < kStep; ++j) {
            sum.values[c + (Transposed ? i : j)] +=
                to_float(left[k + (Transposed ? j : i)]) * line[j];
          }
        }
      }
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
