// The gate's activations and their derivatives, for CPU vectors and GPU scalars alike.
#pragma once

#include <type_traits>

#include "ffn/params.hpp"

namespace hearth::kernels::ffn {

template <class V>
struct Activated {
  V value;
  V slope;
};

/// `Math::exp` must take any `V` below 88.
template <class Math, class V>
HEARTH_IN_KERNEL Activated<V> activate(Activation activation, V x) {
  using S = std::conditional_t<std::is_same_v<V, double>, double, float>;
  const V one = V{} + S{1};
  if (activation == Activation::Relu) return {x <= 0 ? V{} : x, x > 0 ? one : V{}};
  if (activation == Activation::Gelu) {
    constexpr auto kRootHalf = static_cast<S>(0.70710678118654752440);
    constexpr auto kInverseRootTwoPi = static_cast<S>(0.39894228040143267794);
    const V gaussian = Math::exp(x * x * S{-0.5});
    V cdf;
    if constexpr (std::is_same_v<V, double>) {
      cdf = __builtin_erfc(-x * kRootHalf) / 2;
    } else {
      // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
      const V t = 1 / (one + (x < 0 ? -x : x) * (0.3275911F * kRootHalf));
      const V tail =
          ((((t * 1.061405429F - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F) * t +
           0.254829592F) *
          t * gaussian * 0.5F;
      cdf = x > 0 ? one - tail : tail;
    }
    return {x * cdf, cdf + x * gaussian * kInverseRootTwoPi};
  }
  // Both others are x * sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u).
  V u = x;
  V du = one;
  if (activation == Activation::GeluTanh) {
    constexpr auto kLinear = static_cast<S>(1.59576912160573071176);
    constexpr auto kCubic = static_cast<S>(1.59576912160573071176 * 0.044715);
    u = x * (kLinear + kCubic * x * x);
    du = kLinear + 3 * kCubic * x * x;
  }
  constexpr S kLargestExponent = 80;  // Its exp is finite in float32.
  const V sigmoid = 1 / (one + Math::exp(min(-u, one * kLargestExponent)));
  return {x * sigmoid, sigmoid + x * sigmoid * (one - sigmoid) * du};
}

}  // namespace hearth::kernels::ffn
