// The parts of RMSNorm that the FFN uses too.
#pragma once

#include "ops/backends.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// Throws unless `weight`, which errors call `name`, and `eps` suit `x`.
void check_norm(const ArgumentCheck& check, const char* name, const Tensor& x, const Tensor& weight,
                double eps);

Tensor norm_composite(const Tensor& x, const Tensor& weight, double eps);

/// Launches the kernels. Every matrix is dense, [rows, width] and not empty.
class NormKernels {
 public:
  NormKernels(const KernelLaunch& launch, const Tensor& weight, double eps)
      : launch_(launch),
        weight_(dense(weight, accumulator_type(weight.scalar_type()))),
        eps_(eps) {}

  /// Writes the norm of `x` to `out`. With an `addend`, it is the norm of `x + addend`, and that
  /// sum goes to `sum`.
  void forward(const Tensor& x, const Tensor& out, const Tensor& addend = {},
               const Tensor& sum = {}) const;

  /// Writes the gradient of `x`, plus `addend` if that is defined, and returns the weight's.
  [[nodiscard]] Tensor backward(const Tensor& x, const Tensor& grad_out, const Tensor& addend,
                                const Tensor& grad_x) const;

 private:
  const KernelLaunch& launch_;
  Tensor weight_;
  double eps_;
};

/// A small width that takes the same compiled row kernels as `width`, and fills a wave twice. Where
/// backward may spread a row of `width` over several waves, it spreads this one too.
inline int64_t trial_width(const Tensor& like, int64_t width) {
  constexpr int64_t kFewLoads = 67;
  constexpr int64_t kManyLoads = 259;
  const int64_t per_load = values_per_load(like, width);
  return per_load * (width / per_load <= kFewLoads ? kFewLoads : kManyLoads);
}

/// Enough rows for two partial sums of the weight's gradient.
inline constexpr int64_t kTrialRows = 35;
/// Large enough that a kernel which ignores it is caught.
inline constexpr double kTrialEps = 0.5;

}  // namespace hearth::detail
