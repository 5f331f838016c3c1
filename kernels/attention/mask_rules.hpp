// The rules that masks are made of, for the planners on the host and on a GPU.
//
// Each rule answers two questions about one plane of the mask, which is one sample and head:
//   cover(plane, queries, keys)   whether it keeps none or all of a rectangle. Unknown is always a
//                                 right answer.
//   row(plane, query, keys)       bit i tells whether `query` sees key `keys.first + i`. There are
//                                 at most 64 keys, and the bits past them may be anything.
// So a planner looks at single entries only along the edges of what is kept.
#pragma once

#include "attention/params.hpp"

namespace hearth::kernels::planning {

using attention::kBlock;

/// One plane of a mask at given lengths.
struct MaskPlane {
  int64_t queries;
  int64_t keys;
  int64_t b = 0;
  int64_t h = 0;

  /// Where a query sits among the keys, if the last query is at the last key.
  [[nodiscard]] HEARTH_INLINE int64_t position(int64_t query) const {
    return query + keys - queries;
  }
};

/// `first` to `last`, both included.
struct Span {
  int64_t first;
  int64_t last;

  [[nodiscard]] HEARTH_INLINE int64_t size() const { return last - first + 1; }
};

/// The queries or keys in blocks `first_block` to `end_block - 1`, of `length` in all.
HEARTH_INLINE Span span_of(int64_t first_block, int64_t end_block, int64_t length) {
  return {first_block * kBlock, min(end_block * kBlock, length) - 1};
}

/// The values are such that & and | of two covers give the cover of & and | of their rules.
enum class Cover : uint8_t { Empty = 0, Unknown = 1, Full = 3 };

HEARTH_INLINE Cover cover_from(bool none, bool all) {
  if (none) return Cover::Empty;
  return all ? Cover::Full : Cover::Unknown;
}

/// The bits from `first` to `last`, as far as they lie in a word.
HEARTH_INLINE uint64_t bit_span(int64_t first, int64_t last) {
  if (first > last || first > 63 || last < 0) return 0;
  return (~uint64_t{0} << max<int64_t>(first, 0)) & (~uint64_t{0} >> (63 - min<int64_t>(last, 63)));
}

/// A query sees from `left` keys before its position to `right` keys after it.
struct Window {
  int64_t left;
  int64_t right;
  bool top_left;

  [[nodiscard]] HEARTH_INLINE Span seen(const MaskPlane& plane, int64_t query) const {
    const int64_t p = top_left ? query : plane.position(query);
    return {p - left, p + right};
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    const Span by_first = seen(plane, queries.first);
    const Span by_last = seen(plane, queries.last);
    const bool none = keys.last < by_first.first || keys.first > by_last.last;
    const bool all = keys.first >= by_last.first && keys.last <= by_first.last;
    return cover_from(none, all);
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const Span span = seen(plane, query);
    return bit_span(span.first - keys.first, span.last - keys.first);
  }
};

/// Runs of `width` keys, `period` apart. One ends at each query's position, or else at key -1.
struct Periodic {
  int64_t period;
  int64_t width;
  bool follows_query;
  uint64_t multiples;  ///< A bit at each multiple of the period.

  /// How far past `key` the next run ends.
  [[nodiscard]] HEARTH_INLINE int64_t distance_to_run_end(const MaskPlane& plane, int64_t query,
                                                          int64_t key) const {
    const int64_t remainder = ((follows_query ? plane.position(query) : -1) - key) % period;
    return remainder < 0 ? remainder + period : remainder;
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    // How far the runs move between the first query and the last.
    const int64_t drift = follows_query ? queries.size() - 1 : 0;
    const int64_t end = distance_to_run_end(plane, queries.first, keys.first);
    const bool between_runs = end + drift < period && end - width >= keys.size() - 1;
    const bool within_a_run =
        width >= period || (drift == 0 && end < width && end >= keys.size() - 1);
    return cover_from(between_runs, within_a_run);
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    int64_t end = distance_to_run_end(plane, query, keys.first);
    if (width == 1) return end < 64 ? multiples << end : 0;
    uint64_t bits = 0;
    for (; end - width < 63; end += period) bits |= bit_span(end - width + 1, end);
    return bits;
  }
};

/// The tokens are the cells of a grid, row by row. A query sees a rectangle around its own cell.
struct Neighborhood {
  int64_t grid_width;
  int64_t height;
  int64_t width;
  bool shifts;  ///< Whether a rectangle at an edge moves inwards. If not, it is cut off.

  /// What a query at `center` sees along an axis of `cells` cells.
  [[nodiscard]] HEARTH_INLINE Span seen(int64_t center, int64_t size, int64_t cells) const {
    int64_t first = center - size / 2;
    if (shifts) first = max<int64_t>(min(first, cells - size), 0);
    return {max<int64_t>(first, 0), min(first + size, cells) - 1};
  }
  [[nodiscard]] HEARTH_INLINE Span rows_seen(const MaskPlane& plane, int64_t query) const {
    return seen(plane.position(query) / grid_width, height, plane.keys / grid_width);
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    const bool above = keys.last < rows_seen(plane, queries.first).first * grid_width;
    const bool below = keys.first >= (rows_seen(plane, queries.last).last + 1) * grid_width;
    return cover_from(above || below, /*all=*/false);
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const Span rows = rows_seen(plane, query);
    const Span columns = seen(plane.position(query) % grid_width, width, grid_width);
    const int64_t last_row = min(rows.last, keys.last / grid_width);
    uint64_t bits = 0;
    for (int64_t y = max(rows.first, keys.first / grid_width); y <= last_row; ++y) {
      const int64_t start = y * grid_width - keys.first;
      bits |= bit_span(start + columns.first, start + columns.last);
    }
    return bits;
  }
};

/// The tokens at `positions` see all keys, and all queries see them.
struct Global {
  const int64_t* positions;  ///< Ascending, each once.
  int64_t count;

  [[nodiscard]] HEARTH_INLINE int64_t count_below(int64_t position) const {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (positions[middle] < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
  [[nodiscard]] HEARTH_INLINE int64_t count_in(Span span) const {
    return count_below(span.last + 1) - count_below(span.first);
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    const int64_t rows = count_in({plane.position(queries.first), plane.position(queries.last)});
    const int64_t columns = count_in(keys);
    return cover_from(rows + columns == 0, rows == queries.size() || columns == keys.size());
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    if (count_in({plane.position(query), plane.position(query)}) > 0) return ~uint64_t{0};
    uint64_t bits = 0;
    for (int64_t i = count_below(keys.first); i < count && positions[i] <= keys.last; ++i)
      bits |= uint64_t{1} << (positions[i] - keys.first);
    return bits;
  }
};

/// A query sees the keys that have the same id as its own position.
struct Documents {
  const int64_t* ids;  ///< [batch, keys]
  int64_t batch;

  [[nodiscard]] HEARTH_INLINE static Cover cover(const MaskPlane&, Span, Span) {
    return Cover::Unknown;
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const int64_t* id = ids + (batch > 1 ? plane.b : 0) * plane.keys;
    const int64_t own = id[plane.position(query)];
    const int count = static_cast<int>(keys.size());
    uint64_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= uint64_t{id[keys.first + i] == own} << i;
    return bits;
  }
};

/// Each sample's queries see its first `lengths[b]` keys.
struct Padding {
  const int64_t* lengths;
  int64_t batch;

  [[nodiscard]] HEARTH_INLINE int64_t length(const MaskPlane& plane) const {
    return max<int64_t>(lengths[batch > 1 ? plane.b : 0], 0);
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span, Span keys) const {
    return cover_from(keys.first >= length(plane), keys.last < length(plane));
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t, Span keys) const {
    return bit_span(0, length(plane) - 1 - keys.first);
  }
};

/// A bool array, each of whose entries stands for a square of `size` by `size`.
struct Array {
  const uint8_t* keep;  ///< [batch, heads, rows, columns], where any may be 1.
  int64_t batch;
  int64_t heads;
  int64_t rows;
  int64_t columns;
  int64_t size;

  [[nodiscard]] HEARTH_INLINE const uint8_t* array_row(const MaskPlane& plane,
                                                       int64_t index) const {
    const int64_t own = (batch > 1 ? plane.b : 0) * heads + (heads > 1 ? plane.h : 0);
    return keep + (own * rows + (rows > 1 ? index : 0)) * columns;
  }
  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    // With small squares, looking would cost as much as reading the rows.
    constexpr int kLeastSize = 8;
    if (size < kLeastSize || columns == 1) return Cover::Unknown;
    const Span row_span{queries.first / size, queries.last / size};
    const Span column_span{keys.first / size, keys.last / size};
    bool none = true;
    bool all = true;
    for (int64_t i = row_span.first; i <= row_span.last; ++i) {
      const uint8_t* entries = array_row(plane, i);
      for (int64_t j = column_span.first; j <= column_span.last && (none || all); ++j) {
        none = none && entries[j] == 0;
        all = all && entries[j] != 0;
      }
    }
    return cover_from(none, all);
  }
  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const uint8_t* entries = array_row(plane, query / size);
    if (columns == 1) return entries[0] != 0 ? ~uint64_t{0} : 0;
    uint64_t bits = 0;
    if (size > 1 || keys.size() % 8 != 0) {
      for (int64_t j = keys.first / size, last = keys.last / size; j <= last; ++j) {
        if (entries[j] != 0)
          bits |= bit_span(j * size - keys.first, (j + 1) * size - 1 - keys.first);
      }
      return bits;
    }
    for (int first = 0; first < keys.size(); first += 8) {
      uint64_t eight = 0;
      __builtin_memcpy(&eight, entries + keys.first + first, 8);
      // The product has the lowest bit of each of the eight bytes in its top byte.
      constexpr uint64_t kGatherBits = 0x0102040810204080;
      bits |= (eight * kGatherBits >> 56) << first;
    }
    return bits;
  }
};

/// Word `i` of the pattern of a block, as `attention::Plan::bits` has it by query.
template <class Rule>
HEARTH_INLINE uint64_t pattern_word(const Rule& rule, const MaskPlane& plane, Span queries,
                                    Span keys, int i) {
  return rule.row(plane, min(queries.first + i, queries.last), keys) & bit_span(0, keys.size() - 1);
}

}  // namespace hearth::kernels::planning
