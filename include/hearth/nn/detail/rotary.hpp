#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

namespace hearth::detail {

/// Rotary embedding (Su et al., 2021): turns each pair of neighbouring channels of `x`
/// [B, L, H, D] by an angle that grows with the position, which starts at `first`.
inline at::Tensor rotate(const at::Tensor& x, int64_t first, double base) {
  const at::ScalarType real = x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const auto options = x.options().dtype(real);
  const int64_t width = x.size(3);
  const at::Tensor rates = at::pow(base, at::arange(0, width, 2, options).div_(-width));
  const at::Tensor angles = at::arange(first, first + x.size(1), options).outer(rates).unsqueeze(1);
  const at::Tensor pairs = at::view_as_complex(x.to(real).unflatten(3, {width / 2, 2}));
  return at::view_as_real(pairs.mul(at::polar(angles.new_ones({}), angles)))
      .flatten(3)
      .to(x.scalar_type());
}

}  // namespace hearth::detail
