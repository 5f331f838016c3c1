// The products of a linear layer, forward and backward, on LibTorch's GEMM or on Hearth's.
//
// Hearth's is for float32 on the CPU. It has kernels for few rows, which run at the speed of
// memory, and a packed one for the rest. All widen a half-precision weight as they read it.
#pragma once

#include "ops/dispatch.hpp"
#include "ops/support.hpp"
#include "product/params.hpp"

namespace hearth::detail {

class Gemm {
 public:
  /// What keeps Hearth's from the input `x`, or null.
  static const char* obstacle(const Tensor& x);
  /// Whether it beats LibTorch's on a layer with this input and this weight [outputs, channels].
  static bool is_faster(const Tensor& x, const Tensor& weight);

  /// For the products within a fused op. Where Hearth's can run, `forced` or else speed decides.
  Gemm(const KernelLaunch& launch, Path forced, const Tensor& x, const Tensor& weight);
  /// Hearth's, at any size.
  static Gemm on_cpu();
  static Gemm of_libtorch() { return Gemm(nullptr); }

  /// `weight` as `multiply` takes it beside `x`. LibTorch's GEMM needs a widened copy.
  [[nodiscard]] Tensor operand(const Tensor& weight, const Tensor& x) const {
    return dense(weight, (kernels_ != nullptr ? weight : x).scalar_type());
  }

  /// `out = a b + addend`, for matrices. The rows of `out` are dense. The addend may be undefined,
  /// a row, a matrix or `out` itself.
  void multiply(Tensor out, const Tensor& a, const Tensor& b, const Tensor& addend = {}) const;

 private:
  explicit Gemm(const kernels::product::Kernels* kernels) : kernels_(kernels) {}

  const kernels::product::Kernels* kernels_;  ///< Null for LibTorch's.
};

}  // namespace hearth::detail
