// The rules behind an AttentionMask. Each can judge a whole rectangle, so that planning looks at
// single entries only along the edges of what is kept.
#pragma once

#include <hearth/ops/attention_mask.hpp>

namespace hearth::detail {

/// One plane of a mask at given lengths.
struct MaskPlane {
  int64_t queries;
  int64_t keys;
  int64_t b = 0;
  int64_t h = 0;

  [[nodiscard]] int64_t position(int64_t query) const { return query + keys - queries; }
};

/// `first` to `last`, both included.
struct Span {
  int64_t first;
  int64_t last;
};

/// In this order, so that & takes the smaller and | the larger.
enum class Cover : uint8_t { Empty, Unknown, Full };

class MaskRule {
 public:
  virtual ~MaskRule() = default;

  /// Throws if the rule does not fit these lengths.
  virtual void check(int64_t /*queries*/, int64_t /*keys*/) const {}
  /// Unknown is always a right answer.
  [[nodiscard]] virtual Cover cover(const MaskPlane& plane, Span queries, Span keys) const = 0;
  /// Bit i tells whether `query` sees key `keys.first + i`. There are at most 64, and the bits past
  /// them may be anything.
  [[nodiscard]] virtual uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const = 0;

  int64_t batch = 1;  ///< 1 where the rule is the same for all.
  int64_t heads = 1;
};

using Rule = std::shared_ptr<const MaskRule>;

/// The bits from `first` to `last`, as far as they lie in a word.
inline uint64_t bit_span(int64_t first, int64_t last) {
  if (first > last || first > 63 || last < 0) return 0;
  return (~uint64_t{0} << std::max<int64_t>(first, 0)) &
         (~uint64_t{0} >> (63 - std::min<int64_t>(last, 63)));
}

// These validate their arguments. attention_mask.hpp says what each one keeps.
Rule window_rule(std::optional<int64_t> left, std::optional<int64_t> right, Alignment alignment);
Rule dilated_rule(int64_t step);
Rule strided_rule(int64_t stride, int64_t width);
Rule global_rule(std::vector<int64_t> positions);
Rule documents_rule(const at::Tensor& ids);
Rule padding_rule(const at::Tensor& lengths);
/// Without `copy`, the rule must not outlive the next change to `keep`.
Rule array_rule(const at::Tensor& keep, int64_t size, bool copy);
Rule combined_rule(Rule a, Rule b, bool both);

}  // namespace hearth::detail
