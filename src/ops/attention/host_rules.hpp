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

/// Knows the blocks in which each document has tokens, and so judges large rectangles at once.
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
      if (std::exchange(last, &document) == &document) continue;
      const uint64_t tokens = first_tokens(document, keys);
      none = none && tokens == 0;
      all = all && tokens == bit_span(0, keys.size() - 1);
    }
    return kernels::planning::judge(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    return first_tokens(document_of(plane, query), keys);
  }

 private:
  static constexpr int64_t kSide = kernels::attention::kBlock;

  struct Piece {
    int64_t block;
    uint64_t tokens;
  };
  using Document = std::vector<Piece>;  ///< In ascending order.

  /// Those of the first block among `keys` that has any.
  [[nodiscard]] static uint64_t first_tokens(const Document& document, Span keys) {
    const auto piece = std::ranges::lower_bound(document, keys.first / kSide, {}, &Piece::block);
    return piece != document.end() && piece->block <= keys.last / kSide ? piece->tokens : 0;
  }

  [[nodiscard]] const Document& document_of(const MaskPlane& plane, int64_t query) const {
    return documents_[by_token_[(batch_ > 1 ? plane.b : 0) * plane.keys + plane.position(query)]];
  }

  int64_t batch_;
  std::vector<Document> documents_;
  std::vector<size_t> by_token_;
};

/// Reads a bool array once, in tiles of about a block, and then judges any run of tiles at once.
class HostArray final : public HostRule {
 public:
  HostArray(const kernels::planning::Array& array, Tensor tensor)
      : array_(array),
        tensor_(std::move(tensor)),
        side_(std::max<int64_t>(kernels::attention::kBlock / array.size, 1)),
        down_(kernels::ceil_div(array.rows, side_)),
        across_(kernels::ceil_div(array.columns, side_)),
        before_(array.batch * array.heads * down_ * (across_ + 1)) {
    kernels::cpu::parallel_tasks(array.batch * array.heads * down_,
                                 [&](int64_t strip, int) { count_tiles(strip); });
  }

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const auto tiles = [&](Span span, int64_t count) {
      const int64_t tokens = side_ * array_.size;
      return count > 1 ? Span{span.first / tokens, span.last / tokens} : Span{0, 0};
    };
    const Span down = tiles(queries, down_);
    const Span across = tiles(keys, across_);
    const int64_t own =
        (array_.batch > 1 ? plane.b : 0) * array_.heads + (array_.heads > 1 ? plane.h : 0);
    bool none = true;
    bool all = true;
    for (int64_t i = down.first; i <= down.last; ++i) {
      const Tiles* before = &before_[(own * down_ + i) * (across_ + 1)];
      none = none && before[across.last + 1].kept == before[across.first].kept;
      all = all && before[across.last + 1].full - before[across.first].full == across.size();
    }
    return kernels::planning::judge(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    return array_.row(plane, query, keys);
  }

 private:
  struct Tiles {
    int32_t kept = 0;  ///< In part or in full.
    int32_t full = 0;
  };

  void count_tiles(int64_t strip) {
    const int64_t first_row = strip % down_ * side_;
    const int64_t rows = std::min(side_, array_.rows - first_row);
    const uint8_t* keep = array_.keep + (strip / down_ * array_.rows + first_row) * array_.columns;
    Tiles* before = &before_[strip * (across_ + 1)];
    for (int64_t tile = 0; tile < across_; ++tile) {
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
      before[tile + 1] = {before[tile].kept + int32_t{any != 0}, before[tile].full + all};
    }
  }

  kernels::planning::Array array_;
  Tensor tensor_;
  int64_t side_;  ///< Of a tile, in entries.
  int64_t down_;
  int64_t across_;
  std::vector<Tiles> before_;  ///< [planes, down, across + 1]: the tiles to the left.
};

/// `a & b`, or else `a | b`.
struct HostPair {
  std::shared_ptr<HostRule> a;
  std::shared_ptr<HostRule> b;
  bool both;

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    const Cover first = a->cover(plane, queries, keys);
    if (first == (both ? Cover::Empty : Cover::Full)) return first;
    const Cover second = b->cover(plane, queries, keys);
    return both ? std::min(first, second) : std::max(first, second);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    const uint64_t first = a->row(plane, query, keys);
    const uint64_t second = b->row(plane, query, keys);
    return both ? first & second : first | second;
  }
};

}  // namespace hearth::detail
