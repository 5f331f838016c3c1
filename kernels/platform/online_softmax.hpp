// The online softmax (Milakov and Gimelshein, arXiv:1805.02867), for every kernel on every device.
//
// A row's scores arrive in parts. Over those seen so far, the state is
//   row_max = the largest score,   sum = the sum of exp(score - row_max)
// When the maximum rises, every sum of such weights is multiplied by exp(old max - new max).
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels {

/// A score's weight is `exp(score - row_max)`, and its probability is that times `normalizer()`.
/// `V` is `A`, or a vector of it with a softmax in each lane. Each kernel passes its own `exp`.
template <class A, class V = A>
struct OnlineSoftmax {
  V row_max = V{} + kLowest<A>;
  V sum{};

  /// Raises `row_max` to at least `score`. Returns the factor for the caller's own accumulators.
  template <class Exp>
  HEARTH_IN_KERNEL V raise_max(V score, const Exp& exp) {
    const V next = row_max < score ? score : row_max;
    const V rescale = exp(row_max - next);
    row_max = next;
    sum *= rescale;
    return rescale;
  }

  /// Adds a score to the sum, and returns its weight. Call `raise_max` for it first.
  template <class Exp>
  HEARTH_IN_KERNEL V add(V score, const Exp& exp) {
    const V weight = exp(score - row_max);
    sum += weight;
    return weight;
  }

  /// Adds the state of another part of the row, and returns the factor for that part's
  /// accumulators. Call `raise_max` with its maximum first.
  template <class Exp>
  HEARTH_IN_KERNEL V merge(const OnlineSoftmax& part, const Exp& exp) {
    const V factor = exp(part.row_max - row_max);
    sum += part.sum * factor;
    return factor;
  }

  [[nodiscard]] HEARTH_INLINE V normalizer() const { return reciprocal_or_zero(sum); }
};

}  // namespace hearth::kernels
