// Which queries and keys the CPU kernels take together: those of the packed plan if there is one,
// and otherwise consecutive ones.
#pragma once

#include "attention/params.hpp"
#include "platform/cpu/product.hpp"
#include "platform/cpu/rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

using attention::kBlock;
using attention::kStrip;

/// Up to `kBlock` queries or keys: those `listed`, or if that is null those from `first` on.
struct Rows {
  int64_t first = 0;
  const int32_t* listed = nullptr;
  int count = 0;

  [[nodiscard]] HEARTH_INLINE int64_t at(int i) const {
    return listed != nullptr ? listed[i] : first + i;
  }

  /// Copies these rows of a head, times `scale`, to consecutive rows.
  template <class T, class A>
  [[gnu::noinline]] void read(const T* head, int64_t head_stride, A* to, int64_t to_stride,
                              int64_t width, A scale) const {
    const Rows rows = *this;  // A local copy, which no store can alias.
    for (int i = 0; i < rows.count; ++i)
      copy_row(head + rows.at(i) * head_stride, to + i * to_stride, width, scale);
  }

  /// The reverse of `read`.
  template <class T, class A>
  [[gnu::noinline]] void write(const A* from, int64_t from_stride, T* head, int64_t head_stride,
                               int64_t width, A scale) const {
    const Rows rows = *this;
    for (int i = 0; i < rows.count; ++i)
      copy_row(from + i * from_stride, head + rows.at(i) * head_stride, width, scale);
  }
};

/// The queries of block `block` of a head. There are none past the last block.
HEARTH_INLINE Rows queries_in(const attention::Problem& p, int64_t b, int64_t h, int64_t block) {
  const int64_t first = block * kBlock;
  if (first >= p.queries) return {};
  const int32_t* order = p.packed.query_order;
  return {first, order != nullptr ? order + p.plan.plane(b, h) * p.queries + first : nullptr,
          static_cast<int>(min<int64_t>(p.queries - first, kBlock))};
}

/// A block of queries of one head.
struct QueryBlock : Rows {
  HEARTH_INLINE QueryBlock(const attention::Problem& p, int64_t batch, int64_t head, int64_t block)
      : Rows(queries_in(p, batch, head, block)), b(batch), h(head), index(block), mask(p.dropout) {
    const int64_t* offsets = (p.packed.exists() ? p.packed.by_query : p.plan.by_query).offsets;
    first_entry = offsets[p.plan.query_list(b, h, block)];
    end_entry = offsets[p.plan.query_list(b, h, block) + 1];
    if (p.dropout.seed == nullptr) return;
    for (int i = 0; i < kBlock; ++i)
      row_keys[i] = mask.row_key(p.query_index(b, h, at(min(i, count - 1))));
  }

  int64_t b;
  int64_t h;
  int64_t index;
  int64_t first_entry;
  int64_t end_entry;
  DropoutMask mask;
  uint32_t row_keys[kBlock];  ///< Dropout's hash of each query.
};

/// An entry in the list of a block of queries.
struct KeyEntry {
  HEARTH_INLINE KeyEntry(const attention::Problem& p, int64_t entry) {
    const attention::BlockLists& lists = p.packed.exists() ? p.packed.by_query : p.plan.by_query;
    const int64_t block = lists.blocks[entry];
    const int64_t pattern = lists.patterns[entry];
    if (p.packed.exists()) {
      keys.listed = p.packed.key_lists + block * kBlock;
      for (int j = 0; j < kBlock; ++j) keys.count += keys.listed[j] != attention::kNoKey ? 1 : 0;
      if (pattern != attention::kFull) bits = p.packed.bits + pattern * kBlock;
    } else {
      keys.first = block * kBlock;
      keys.count = static_cast<int>(min<int64_t>(p.keys - keys.first, kBlock));
      if (pattern != attention::kFull)
        bits = p.plan.bits + (attention::kPatternSides * pattern + attention::kByKey) * kBlock;
    }
  }

  Rows keys;
  const uint64_t* bits = nullptr;  ///< For each key, a bit for each query. Null if all are set.
};

/// The rows that the next block of queries will be the first to touch. A sparse mask leaves little
/// arithmetic for each row, so they are fetched from memory during the products of this block.
template <class T>
class NextBlock {
 public:
  NextBlock(const attention::Problem& p, const QueryBlock& q)
      : ahead{rows_, rows_, p.width * static_cast<int64_t>(sizeof(T))},
        p_(p),
        q_(q),
        next_(queries_in(p, q.b, q.h, q.index + 1)) {}
  NextBlock(const NextBlock&) = delete;

  void add_queries(const attention::View& view) { add(view, q_.h, 0); }

  /// Most masks follow the diagonal, so this takes the keys at the positions of those queries.
  void add_keys(const attention::View& view) {
    if (p_.keys >= p_.queries) add(view, q_.h / p_.group(), p_.keys - p_.queries);
  }

  RowsAhead ahead;

 private:
  static constexpr int kMostViews = 6;

  void add(const attention::View& view, int64_t head, int64_t shift) {
    const T* rows = view.row<T>(q_.b, head, shift);
    for (int i = 0; i < next_.count; ++i) *ahead.end++ = rows + next_.at(i) * view.row_stride;
  }

  const attention::Problem& p_;
  const QueryBlock& q_;
  Rows next_;
  const void* rows_[kMostViews * kBlock];
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
