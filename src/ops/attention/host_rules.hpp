// The rules in the form that the host's planner reads.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ops/attention/rules.hpp"
#include "ops/support.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {

/// A plain struct with `cover` and `row`, and the tensor that it points into.
template <class Shape>
struct PlainRule final : HostRule {
  PlainRule(const Shape& shape, Tensor tensor) : shape(shape), tensor(std::move(tensor)) {}

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    return shape.cover(plane, queries, keys);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    return shape.row(plane, query, keys);
  }

  Shape shape;
  Tensor tensor;
};

template <class Shape>
std::unique_ptr<HostRule> host_rule(const Shape& shape, Tensor tensor = {}) {
  return std::make_unique<PlainRule<Shape>>(shape, std::move(tensor));
}

/// Knows the blocks in which each document has tokens, and so finds large empty rectangles at once.
class HostDocuments final : public HostRule {
 public:
  HostDocuments(const Tensor& ids, int64_t batch) : batch_(batch) {
    const int64_t length = ids.size(-1);
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t* id = ids.const_data_ptr<int64_t>() + b * length;
      std::unordered_map<int64_t, size_t> known;
      for (int64_t j = 0; j < length; ++j) {
        const auto [found, added] = known.try_emplace(id[j], documents_.size());
        if (added) documents_.emplace_back();
        by_token_.push_back(found->second);
        Document& document = documents_[found->second];
        if (added || document.back().block != j / kSide) document.push_back({j / kSide, 0});
        document.back().tokens |= uint64_t{1} << j % kSide;
      }
    }
  }

  /// Only a single block is found to be full.
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    bool none = true;
    bool all = keys.size() <= kSide;
    const Document* last = nullptr;
    for (int64_t query = queries.first; query <= queries.last && (none || all); ++query) {
      const Document& document = document_of(plane, query);
      if (&document == last) continue;
      last = &document;
      const uint64_t tokens = first_tokens(document, keys);
      none = none && tokens == 0;
      all = all && tokens == bit_span(0, keys.size() - 1);
    }
    return kernels::planning::cover_from(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    return first_tokens(document_of(plane, query), keys);
  }

 private:
  static constexpr int64_t kSide = kernels::attention::kBlock;

  struct BlockTokens {
    int64_t block;
    uint64_t tokens;
  };
  using Document = std::vector<BlockTokens>;  ///< In ascending order.

  /// A bit for each of the document's tokens in the first block among `keys` that has any.
  [[nodiscard]] static uint64_t first_tokens(const Document& document, Span keys) {
    const auto found =
        std::ranges::lower_bound(document, keys.first / kSide, {}, &BlockTokens::block);
    return found != document.end() && found->block <= keys.last / kSide ? found->tokens : 0;
  }

  [[nodiscard]] const Document& document_of(const MaskPlane& plane, int64_t query) const {
    return documents_[by_token_[(batch_ > 1 ? plane.b : 0) * plane.keys + plane.position(query)]];
  }

  int64_t batch_;
  std::vector<Document> documents_;
  std::vector<size_t> by_token_;
};

/// Reads a bool array once, in tiles of about a block. Prefix counts then give any range's cover.
class HostArray final : public HostRule {
 public:
  HostArray(const kernels::planning::Array& array, Tensor tensor)
      : array_(array),
        tensor_(std::move(tensor)),
        side_(std::max<int64_t>(kernels::attention::kBlock / array.size, 1)),
        tile_rows_(kernels::ceil_div(array.rows, side_)),
        tile_columns_(kernels::ceil_div(array.columns, side_)),
        prefix_counts_(array.batch * array.heads * tile_rows_ * (tile_columns_ + 1)) {
    kernels::cpu::parallel_tasks(array.batch * array.heads * tile_rows_,
                                 [&](int64_t tile_row, int) { count_tiles(tile_row); });
  }

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const auto tiles = [&](Span span, int64_t count) {
      const int64_t tokens = side_ * array_.size;
      return count > 1 ? Span{span.first / tokens, span.last / tokens} : Span{0, 0};
    };
    const Span rows = tiles(queries, tile_rows_);
    const Span columns = tiles(keys, tile_columns_);
    const int64_t array_plane =
        (array_.batch > 1 ? plane.b : 0) * array_.heads + (array_.heads > 1 ? plane.h : 0);
    bool none = true;
    bool all = true;
    for (int64_t i = rows.first; i <= rows.last; ++i) {
      const TileCounts* counts =
          &prefix_counts_[(array_plane * tile_rows_ + i) * (tile_columns_ + 1)];
      none = none && counts[columns.last + 1].kept == counts[columns.first].kept;
      all = all && counts[columns.last + 1].full - counts[columns.first].full == columns.size();
    }
    return kernels::planning::cover_from(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    return array_.row(plane, query, keys);
  }

 private:
  struct TileCounts {
    int32_t kept = 0;  ///< In part or in full.
    int32_t full = 0;
  };

  void count_tiles(int64_t tile_row) {
    const int64_t first_row = tile_row % tile_rows_ * side_;
    const int64_t rows = std::min(side_, array_.rows - first_row);
    const uint8_t* keep =
        array_.keep + (tile_row / tile_rows_ * array_.rows + first_row) * array_.columns;
    TileCounts* counts = &prefix_counts_[tile_row * (tile_columns_ + 1)];
    for (int64_t tile = 0; tile < tile_columns_; ++tile) {
      const int64_t columns = std::min(side_, array_.columns - tile * side_);
      uint8_t any = 0;
      uint8_t all = 1;
      for (int64_t i = 0; i < rows && (any == 0 || all != 0); ++i) {
        const uint8_t* entries = keep + i * array_.columns + tile * side_;
        for (int64_t j = 0; j < columns; ++j) {
          any |= entries[j];
          all &= entries[j];
        }
      }
      counts[tile + 1] = {counts[tile].kept + int32_t{any != 0}, counts[tile].full + all};
    }
  }

  kernels::planning::Array array_;
  Tensor tensor_;
  int64_t side_;  ///< Of a tile, in entries.
  int64_t tile_rows_;
  int64_t tile_columns_;
  /// [planes, tile rows, tile columns + 1]: the counts of the tiles to the left.
  std::vector<TileCounts> prefix_counts_;
};

/// `a & b`, or else `a | b`.
struct HostPair {
  std::shared_ptr<HostRule> a;
  std::shared_ptr<HostRule> b;
  bool is_and;

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    const Cover first = a->cover(plane, queries, keys);
    if (first == (is_and ? Cover::Empty : Cover::Full)) return first;
    const Cover second = b->cover(plane, queries, keys);
    return is_and ? std::min(first, second) : std::max(first, second);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const uint64_t first = a->row(plane, query, keys);
    const uint64_t second = b->row(plane, query, keys);
    return is_and ? first & second : first | second;
  }
};

}  // namespace hearth::detail
