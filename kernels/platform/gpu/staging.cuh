// Staging: the copy of a tile from global to shared memory, where the MMAs read it. The copy of the
// next tile overlaps the work on the present one.
#pragma once

#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

/// The stride of staged rows. Sixteen spare bytes put neighbouring rows in different banks.
template <class S>
HEARTH_INLINE constexpr int staged_stride(int columns) {
  return columns + kPackSize<S>;
}

/// How many buffers a loop needs to copy its next tiles while it reads the present ones. Without
/// asynchronous copies the next ones wait in registers.
HEARTH_INLINE constexpr int staging_buffers(Architecture architecture) {
  return abilities(architecture).async_copies ? 2 : 1;
}

/// A copy of `Rows` by `Columns` elements, by all `Threads` threads of a block, in three steps:
/// `begin`, `commit` and `wait`. The tile can be read after a barrier that follows the wait.
///
/// With asynchronous copies the destination is written at any time from `begin` on, and one commit
/// or wait serves all copies before it. Otherwise the data stays in registers until its own `wait`.
template <class S, int Rows, int Columns, int Threads, int Stride = staged_stride<S>(Columns)>
class TileCopy {
 public:
  /// Takes `rows` by `columns` elements, and fills the rest with zeros. `from`, `stride` and
  /// `columns` are multiples of 16 bytes. `from` must be readable even if `rows` is 0.
  HEARTH_DEVICE void begin(S* to, const S* from, int stride, int rows, int columns) {
    to_ = to + row() * Stride + column();
    rows_left_ = column() < columns ? rows - row() : 0;
    const S* own = from + static_cast<uint32_t>(row() * stride + column());
    HEARTH_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      if (!takes_part()) continue;
      const S* source = own + uint64_t{static_cast<uint32_t>(stride)} * (i * kRowsAtOnce);
      if constexpr (kAbilities.async_copies) {
        begin_copy(to_ + i * kRowsAtOnce * Stride, source, inside(i));
      } else {
        // A load under a condition would be waited for where its branch ends.
        held_[i] = load_pack<4>(reinterpret_cast<const uint32_t*>(inside(i) ? source : from));
        kept_[i] = inside(i);
      }
    }
  }

  HEARTH_DEVICE static void commit() {
    if constexpr (kAbilities.async_copies) {
      commit_copies();
    } else {
      scheduling_barrier();  // Or the loads sink to where they are needed.
    }
  }

  HEARTH_DEVICE void wait() const {
    if constexpr (kAbilities.async_copies) {
      wait_for_copies();
    } else if (takes_part()) {
      scheduling_barrier();
      HEARTH_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        Words<4> words;
        HEARTH_UNROLL
        for (int w = 0; w < 4; ++w) words[w] = kept_[i] ? held_[i][w] : 0;
        store_pack(reinterpret_cast<uint32_t*>(to_ + i * kRowsAtOnce * Stride), words);
      }
    }
  }

  /// Makes zeros of some rows, between `commit` and `wait`. The whole wave calls this, and each
  /// thread asks `unwanted(row)` about the rows that it copies.
  template <class F>
  HEARTH_DEVICE void clear_rows(const F& unwanted) {
    const int first = no_hoist(thread_index()) / kPacksInRow % Rows;
    uint32_t passes_to_clear = 0;  // A bit for each.
    HEARTH_UNROLL
    for (int i = 0; i < kPasses; ++i)
      passes_to_clear |= uint32_t{unwanted(first + i * kRowsAtOnce)} << i;
    if (!any_lane(passes_to_clear != 0)) return;
    if constexpr (kAbilities.async_copies) wait_for_copies();
    HEARTH_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      if (!takes_part() || (passes_to_clear >> i & 1) == 0) continue;
      if constexpr (kAbilities.async_copies) {
        store_pack(reinterpret_cast<uint32_t*>(to_ + i * kRowsAtOnce * Stride), Words<4>{});
      } else {
        kept_[i] = false;
      }
    }
  }

 private:
  // In one pass each thread copies one pack, so the block copies `kRowsAtOnce` rows.
  static constexpr int kPacksInRow = Columns / kPackSize<S>;
  static constexpr int kRowsAtOnce = Threads / kPacksInRow;
  static constexpr int kPasses = ceil_div(Rows, kRowsAtOnce);
  static_assert(Threads % kPacksInRow == 0 && (Rows < kRowsAtOnce || Rows % kRowsAtOnce == 0));

  HEARTH_DEVICE static int row() { return thread_index() / kPacksInRow; }
  HEARTH_DEVICE static int column() { return thread_index() % kPacksInRow * kPackSize<S>; }
  HEARTH_DEVICE static bool takes_part() { return Rows >= kRowsAtOnce || row() < Rows; }
  [[nodiscard]] HEARTH_DEVICE bool inside(int pass) const {
    return pass * kRowsAtOnce < rows_left_;
  }

  S* to_;
  int rows_left_;
  Words<4> held_[kPasses];
  bool kept_[kPasses];  ///< Or else zeros are written in their place.
};

/// Ends a step of a loop that has `staging_buffers`, and begins the next: after it, what the
/// `copies` brought can be read, and copies to the next buffer may begin.
template <class... Copies>
HEARTH_DEVICE void wait_for_tiles(const Copies&... copies) {
  if constexpr (kAbilities.async_copies) {
    wait_for_copies();
  } else {
    barrier();
    (copies.wait(), ...);
  }
  barrier();
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
