#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/ops/norm.hpp>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <limits>
#include <optional>
#include <vector>

namespace hearth::nn {

/// The options of `RMSNorm`. The names and defaults are those of PyTorch's RMSNorm.
struct RMSNormOptions {
  /// Takes the sizes that every input ends in, such as `{embed_dim}`.
  explicit RMSNormOptions(at::IntArrayRef normalized_shape)
      : normalized_shape_(normalized_shape.vec()) {}

  /// The last sizes of the input, over which the mean square is taken.
  TORCH_ARG(std::vector<int64_t>, normalized_shape);
  /// It is added to the mean square. By default it is the machine epsilon of float32, or for
  /// float64 input that of float64.
  TORCH_ARG(std::optional<double>, eps) = std::nullopt;
  /// Whether there is a `weight`.
  TORCH_ARG(bool, elementwise_affine) = true;
};

/// A layer that computes `x / sqrt(mean(x²) + eps) * weight`, on `fused_rms_norm`.
class HEARTH_API RMSNormImpl : public torch::nn::Cloneable<RMSNormImpl> {
 public:
  /// Makes a layer with the default options.
  explicit RMSNormImpl(at::IntArrayRef normalized_shape)
      : RMSNormImpl(RMSNormOptions(normalized_shape)) {}

  /// Makes a weight of ones. Throws if an option is out of range.
  explicit RMSNormImpl(RMSNormOptions layer_options) : options(std::move(layer_options)) {
    RMSNormImpl::reset();
  }

  /// `x` and the result are [..., normalized_shape].
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor rows = rows_of("x", x);
    return shaped_like(x, fused_rms_norm(rows, row_weight(rows), eps_for(x)));
  }

  /// Returns the norm of `x + residual`, and that sum, from one call of `add_rms_norm`.
  std::tuple<at::Tensor, at::Tensor> add_and_norm(const at::Tensor& x, const at::Tensor& residual) {
    const at::Tensor rows = rows_of("x", x);
    const auto [normed, sum] =
        add_rms_norm(rows, rows_of("residual", residual), row_weight(rows), eps_for(x));
    return {shaped_like(x, normed), shaped_like(x, sum)};
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    const at::IntArrayRef shape = options.normalized_shape();
    TORCH_CHECK(!shape.empty() && std::ranges::min(shape) > 0, "RMSNorm: normalized_shape is ",
                shape, "; expected one or more sizes of at least 1");
    const double eps = options.eps().value_or(0);
    TORCH_CHECK(eps >= 0, "RMSNorm: eps is ", eps, "; expected 0 or more");
    if (options.elementwise_affine()) weight = register_parameter("weight", torch::ones(shape));
  }

  /// Sets the weight, if there is one, back to ones.
  void reset_parameters() {
    if (weight.defined()) weight.detach().fill_(1);
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::RMSNorm(" << at::IntArrayRef(options.normalized_shape()) << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  RMSNormOptions options;
  at::Tensor weight;  ///< It has `normalized_shape`, and is undefined without `elementwise_affine`.

 private:
  /// With the normalized dimensions joined into the last one.
  [[nodiscard]] at::Tensor rows_of(const char* name, const at::Tensor& x) const {
    const at::IntArrayRef shape = options.normalized_shape();
    TORCH_CHECK(x.defined(), "RMSNorm: ", name, " is undefined");
    const int64_t first = x.dim() - std::ssize(shape);
    TORCH_CHECK(first >= 0 && x.sizes().slice(first) == shape, "RMSNorm: ", name, " has shape ",
                x.sizes(), "; expected it to end in ", shape, ", the normalized_shape");
    return x.flatten(first);
  }

  [[nodiscard]] at::Tensor row_weight(const at::Tensor& rows) const {
    return weight.defined() ? weight.flatten() : rows.new_ones({rows.size(-1)});
  }

  static at::Tensor shaped_like(const at::Tensor& x, const at::Tensor& rows) {
    return rows.dim() == x.dim() ? rows : rows.reshape(x.sizes());
  }

  [[nodiscard]] double eps_for(const at::Tensor& x) const {
    const bool wide = x.scalar_type() == at::kDouble;
    return options.eps().value_or(wide ? std::numeric_limits<double>::epsilon()
                                       : std::numeric_limits<float>::epsilon());
  }
};

/// Holds a shared `RMSNormImpl`, and takes the arguments of its constructors.
TORCH_MODULE(RMSNorm);

}  // namespace hearth::nn
