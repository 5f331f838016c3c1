// The running state of a softmax whose scores arrive in parts, for every kernel on every device.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels {

/// A score's weight is `exp(score - top)`, and its probability is that times `normalizer()`.
/// `V` is `A`, or a vector of it with a softmax in each lane. Each kernel passes its own `exp`.
template <class A, class V = A>
struct OnlineSoftmax {
  V top = V{} + kLowest<A>;
  V sum{};

  /// Lifts `top` to at least `score`. Returns the factor for all else that was summed so far.
  template <class Exp>
  HEARTH_IN_KERNEL V raise(V score, const Exp& exp) {
    const V next = top < score ? score : top;
    const V shrink = exp(top - next);
    top = next;
    sum *= shrink;
    return shrink;
  }

  /// Counts a score to which `top` has been raised, and returns its weight.
  template <class Exp>
  HEARTH_IN_KERNEL V add(V score, const Exp& exp) {
    const V weight = exp(score - top);
    sum += weight;
    return weight;
  }

  /// Counts a part to whose `top` this one has been raised. Returns the factor for its weights.
  template <class Exp>
  HEARTH_IN_KERNEL V merge(const OnlineSoftmax& part, const Exp& exp) {
    const V factor = exp(part.top - top);
    sum += part.sum * factor;
    return factor;
  }

  [[nodiscard]] HEARTH_INLINE V normalizer() const { return reciprocal_or_zero(sum); }
};

}  // namespace hearth::kernels
