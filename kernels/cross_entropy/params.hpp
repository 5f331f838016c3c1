// What the cross-entropy kernels are given: the logits of a chunk of tokens, which they turn into
// losses and then overwrite with their gradient.
//
// For a row z of V logits with target t and label smoothing e, and lse = log(sum of exp(z)):
//   loss  = lse - (1 - e) z[t] - e mean(z)
//   dz[j] = scale * (exp(z[j] - lse) - (1 - e) [j = t] - e / V)
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::cross_entropy {

/// `logits` holds `dtype`, and the other untyped arrays its accumulator type.
struct Problem {
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t classes = 0;
  /// Each row starts at a multiple of 16 bytes. What lies past its classes may be overwritten.
  int64_t row_stride = 0;
  void* logits = nullptr;
  /// [rows]. A row whose target is `ignore_index` gets zeros, and one out of range gets NaN.
  const int64_t* targets = nullptr;
  int64_t ignore_index = 0;
  double smoothing = 0;
  void* losses = nullptr;  ///< [rows]
  bool writes_gradient = false;
  const void* scales = nullptr;  ///< [rows], or null for ones
};

/// What a row's sums give. The terms are kept relative to the row maximum, so that large logits
/// lose no precision.
template <class A>
struct RowTerms {
  A row_max;
  A log_sum;  ///< lse - row_max

  [[nodiscard]] HEARTH_INLINE A loss(const Problem& p, A target_logit, A sum_of_logits) const {
    const auto smoothing = static_cast<A>(p.smoothing);
    const A plain = log_sum + (1 - smoothing) * (row_max - target_logit);
    // Without smoothing a logit may be -inf, which a factor of zero would not cancel.
    if (smoothing == 0) return plain;
    return plain + smoothing * (row_max - sum_of_logits / static_cast<A>(p.classes));
  }
};

/// One build of the kernels. They need every size above zero.
struct Kernels {
  void (*rows)(const Problem&, void* stream);
};

}  // namespace hearth::kernels::cross_entropy
