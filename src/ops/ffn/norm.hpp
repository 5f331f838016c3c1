// The norm's parts that the FFN uses too. Matrices are dense [rows, width], and the weight is dense
// in the accumulator type.
#pragma once

#include "ops/dispatch.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

void check_norm(const ArgumentCheck& check, const char* name, const Tensor& x, const Tensor& weight,
                double eps);

Tensor norm_composite(const Tensor& x, const Tensor& weight, double eps);

/// Writes the norm of `x`, or of `x + addend` and that to `sum`.
void launch_norm(const KernelLaunch& launch, const Tensor& x, const Tensor& weight, double eps,
                 const Tensor& out, const Tensor& addend = {}, const Tensor& sum = {});

/// Writes the gradient of `x`, plus `addend` if that is defined, and returns the weight's.
Tensor launch_norm_backward(const KernelLaunch& launch, const Tensor& x, const Tensor& weight,
                            double eps, const Tensor& grad_out, const Tensor& addend,
                            const Tensor& grad_x);

/// [..., D] as a dense [rows, D]. What is undefined stays so.
Tensor as_rows(const Tensor& tensor);

/// A small width that takes the same build of a row kernel as `width`, and fills a wave twice.
/// Where backward may spread a row of `width` over several waves, it spreads this one too.
inline int64_t trial_width(const Tensor& like, int64_t width) {
  constexpr int64_t kFewPacks = 67;
  constexpr int64_t kManyPacks = 259;
  const int64_t pack = width * like.element_size() % 16 == 0 ? 16 / like.element_size() : 1;
  return pack * (width / pack <= kFewPacks ? kFewPacks : kManyPacks);
}

}  // namespace hearth::detail
