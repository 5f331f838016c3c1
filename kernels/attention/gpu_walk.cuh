// Iterates over the blocks that a mask's plan lists for a thread block. A step is the rows that are
// staged in shared memory at a time, which may be fewer than a block of the mask.
#pragma once

#include "attention/params.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

using namespace kernels::attention;

/// The pattern of a block that only other waves need.
inline constexpr int kUnlisted = -2;

/// One step of the walk: which rows to stream, and how they are masked.
struct Visit {
  int first = 0;
  /// Left in this block of the mask, from `first` on. 0 when the walk is over.
  int rows = 0;
  int pattern = kUnlisted;
  int entry = 0;  ///< In the plan's lists.
};

/// The entries of a list that are left.
struct EntryRange {
  int begin = 0;
  int end = 0;

  HEARTH_DEVICE static EntryRange of(const BlockLists& lists, int64_t list) {
    return {static_cast<int>(lists.offsets[list]), static_cast<int>(lists.offsets[list + 1])};
  }

  /// Part `index` of `parts` that are as equal as can be.
  [[nodiscard]] HEARTH_DEVICE EntryRange part(int index, int parts) const {
    const int size = ceil_div(end - begin, parts);
    return {min(begin + index * size, end), min(begin + (index + 1) * size, end)};
  }
};

/// A thread block with 128 rows has two lists. All its waves visit the union of them, and
/// `ranges[0]` is the calling wave's own. With `OneStep`, each listed block is a single step.
template <int Lists, int Step, bool OneStep>
class Walk {
 public:
  /// Each listed block stands for `span` of the `length` streamed rows.
  HEARTH_DEVICE Walk(const BlockLists& lists, const Pack<EntryRange, Lists>& ranges, int span,
                     int length)
      : lists_(lists),
        span_(span),
        length_(length),
        other_start_(ranges[Lists - 1].begin),
        ranges_(ranges) {
    HEARTH_UNROLL
    for (int i = 0; i < Lists; ++i) look_ahead(i);
  }

  HEARTH_DEVICE Visit next() {
    if (OneStep || visit_.rows <= Step) {
      enter_block();
    } else {
      visit_.first += Step;
      visit_.rows -= Step;
    }
    return visit_;
  }

  /// What the other list has for the block of `visit`, which is the latest or the one before. It is
  /// looked up again, so that steps which do not ask pay nothing.
  [[nodiscard]] HEARTH_DEVICE int other_pattern(const Visit& visit) const {
    // The step that ends the walk moves a list past its end.
    const int passed = min(ranges_[Lists - 1].begin, ranges_[Lists - 1].end);
    int pattern = kUnlisted;
    HEARTH_UNROLL
    for (int back = 1; back <= 2; ++back) {
      const int entry = passed - back;
      if (entry >= other_start_ && load_uniform(lists_.blocks + entry) == visit.first / kBlock)
        pattern = load_uniform(lists_.patterns + entry);
    }
    return pattern;
  }

 private:
  static constexpr int kNoBlock = 0x7fffffff;

  /// Reads a block's number a step before it is needed, so that no copy waits for that.
  HEARTH_DEVICE void look_ahead(int i) {
    ahead_[i] = ranges_[i].begin < ranges_[i].end ? load_uniform(lists_.blocks + ranges_[i].begin)
                                                  : kNoBlock;
  }

  HEARTH_DEVICE void enter_block() {
    const int block = min(ahead_[0], ahead_[Lists - 1]);
    const bool over = block == kNoBlock;
    visit_.first = over ? 0 : block * kBlock;
    visit_.rows = over ? 0 : min(span_, length_ - visit_.first);
    visit_.entry = ranges_[0].begin;
    visit_.pattern =
        !over && ahead_[0] == block ? load_uniform(lists_.patterns + visit_.entry) : kUnlisted;
    HEARTH_UNROLL
    for (int i = 0; i < Lists; ++i) {
      ranges_[i].begin += ahead_[i] == block ? 1 : 0;
      look_ahead(i);
    }
  }

  const BlockLists& lists_;
  int span_;
  int length_;
  int other_start_;
  Pack<EntryRange, Lists> ranges_;
  int ahead_[Lists];
  Visit visit_;
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
