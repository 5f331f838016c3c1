// The rules behind an AttentionMask: what the host knows of each without reading its tensors, and
// its forms for the two planners. kernels/attention/mask_rules.hpp says what each one keeps.
#pragma once

#include <hearth/ops/attention_mask.hpp>

#include <atomic>

#include "attention/plan_params.hpp"

namespace hearth::detail {

using kernels::planning::bit_span;
using kernels::planning::Cover;
using kernels::planning::MaskPlane;
using kernels::planning::Span;

/// Farther than any length, and safe to add to one.
inline constexpr int64_t kUnbounded = int64_t{1} << 40;

/// Query i sees the keys from `i + low` to `i + high`. Both lie from -queries to keys, in order.
struct Band {
  int64_t low;
  int64_t high;
};

/// Blocks in one plane of a mask.
struct BlockCounts {
  int64_t kept;     ///< At most this many are not empty.
  int64_t partial;  ///< At most this many of those are not full either.
  int64_t likely;   ///< A guess at how many are not empty.
};

inline int64_t blocks_in_plane(int64_t queries, int64_t keys) {
  constexpr int64_t kSide = kernels::attention::kBlock;
  return kernels::ceil_div(queries, kSide) * kernels::ceil_div(keys, kSide);
}

/// A rule whose tensors the host can read. It is asked about whole blocks of keys.
class HostRule {
 public:
  virtual ~HostRule() = default;
  [[nodiscard]] virtual Cover cover(const MaskPlane& plane, Span queries, Span keys) const = 0;
  [[nodiscard]] virtual uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const = 0;
};

class MaskRule {
 public:
  virtual ~MaskRule() = default;

  /// Throws if the rule does not fit these lengths.
  virtual void check(int64_t /*queries*/, int64_t /*keys*/) const {}
  /// The band that this is, if its form shows that it is one.
  [[nodiscard]] virtual std::optional<Band> band(int64_t /*queries*/, int64_t /*keys*/) const {
    return std::nullopt;
  }
  [[nodiscard]] virtual BlockCounts count(int64_t queries, int64_t keys) const = 0;

  /// This waits once for each tensor that is on a GPU. The result must not outlive the rule.
  [[nodiscard]] virtual std::unique_ptr<HostRule> for_host() const = 0;
  /// Appends the rule's steps, which the current stream of `device` may run.
  virtual void append_to(kernels::planning::Program& program, c10::Device device) const = 0;
  /// Notes that a captured CUDA graph may replay with memory of this rule or of its plans.
  virtual void note_capture() const { captured = true; }

  int64_t batch = 1;  ///< 1 where the rule is the same for all.
  int64_t heads = 1;
  bool same_for_all_queries = false;
  int64_t rule_count = 1;
  int64_t array_entries = 0;  ///< In all of its bool tensors.
  /// Equal for equal rules. It is empty if the rule holds a tensor of the caller's.
  std::vector<int64_t> signature;
  mutable std::atomic<bool> captured = false;
};

using Rule = std::shared_ptr<const MaskRule>;

struct MaskAccess {
  static const MaskRule& rule(const AttentionMask& mask);
};

/// Throws unless `keep` has the type and the rank of a mask.
void check_mask_array(const at::Tensor& keep);

// These validate their arguments. attention_mask.hpp says what each one keeps.
Rule window_rule(std::optional<int64_t> left, std::optional<int64_t> right, Alignment alignment);
Rule dilated_rule(int64_t step);
Rule strided_rule(int64_t stride, int64_t width);
Rule neighborhood_rule(int64_t grid_width, int64_t height, int64_t width, GridBorder border);
Rule global_rule(std::vector<int64_t> positions);
Rule documents_rule(const at::Tensor& ids);
Rule padding_rule(const at::Tensor& lengths);
/// Without `copy`, the rule must not outlive the next change to `keep`.
Rule array_rule(const at::Tensor& keep, int64_t size, bool copy);
Rule combined_rule(Rule a, Rule b, bool is_and);

}  // namespace hearth::detail
