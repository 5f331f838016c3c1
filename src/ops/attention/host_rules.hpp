// The rules in the form that the host's planner reads.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "ops/attention/rules.hpp"
#include "ops/support.hpp"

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

/// Knows where each document starts and ends, and so judges large rectangles at once.
class HostDocuments final : public HostRule {
 public:
  HostDocuments(Tensor ids, int64_t batch)
      : ids_(std::move(ids)), compare_{ids_.const_data_ptr<int64_t>(), batch} {
    const int64_t length = ids_.size(-1);
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t* id = compare_.ids + b * length;
      std::unordered_map<int64_t, Document> known;
      for (int64_t j = 0; j < length; ++j) {
        Document& document = known.try_emplace(id[j], Document{{j, j}, true}).first->second;
        document.unbroken = document.unbroken && j <= document.extent.last + 1;
        document.extent.last = j;
      }
      for (int64_t j = 0; j < length; ++j) by_token_.push_back(known.at(id[j]));
    }
  }

  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    bool none = true;
    bool all = true;
    for (int64_t query = queries.first; query <= queries.last && (none || all); ++query) {
      const auto& [extent, unbroken] = document_of(plane, query);
      none = none && (keys.last < extent.first || keys.first > extent.last);
      all = all && unbroken && keys.first >= extent.first && keys.last <= extent.last;
    }
    return kernels::planning::judge(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    const auto& [extent, unbroken] = document_of(plane, query);
    return unbroken ? bit_span(extent.first - keys.first, extent.last - keys.first)
                    : compare_.row(plane, query, keys);
  }

 private:
  struct Document {
    Span extent;  ///< From the first token with its id to the last.
    bool unbroken;
  };

  [[nodiscard]] const Document& document_of(const MaskPlane& plane, int64_t query) const {
    return by_token_[(compare_.batch > 1 ? plane.b : 0) * plane.keys + plane.position(query)];
  }

  Tensor ids_;
  kernels::planning::Documents compare_;
  std::vector<Document> by_token_;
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
