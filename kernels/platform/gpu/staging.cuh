// Rows of a matrix in shared memory, where the tile product reads them.
#pragma once

#include "platform/gpu/tile.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, int Rows, int Columns>
struct alignas(16) Staged {
  /// Sixteen spare bytes put the starts of neighbouring rows in different banks.
  static constexpr int kStride = Columns + kPackSize<T>;

  T data[Rows * kStride];

  [[nodiscard]] HEARTH_DEVICE const T* at(int row, int column) const {
    return data + row * kStride + column;
  }

  /// Copies `rows` by `columns` elements, and fills the rest with zeros. All `Threads` threads of
  /// the block take part, with a barrier before and after. Loads are 16 bytes wide where `from`
  /// allows.
  template <int Threads>
  HEARTH_DEVICE void load(const T* from, int64_t stride, int64_t rows, int64_t columns) {
    constexpr int N = kPackSize<T>;
    const bool aligned = reinterpret_cast<uintptr_t>(from) % 16 == 0 && stride % N == 0;
    for (int i = thread_index(); i < Rows * Columns / N; i += Threads) {
      const int row = i / (Columns / N);
      const int column = i % (Columns / N) * N;
      Pack<T, N> pack{};
      if (row < rows && aligned && column + N <= columns) {
        pack = load_pack<N>(from + row * stride + column);
      } else if (row < rows && column < columns) {
        HEARTH_UNROLL
        for (int e = 0; e < N; ++e) {
          if (column + e < columns) pack[e] = from[row * stride + column + e];
        }
      }
      store_pack(data + row * kStride + column, pack);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
