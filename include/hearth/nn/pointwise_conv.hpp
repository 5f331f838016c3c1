#pragma once

#include <hearth/detail/export.hpp>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <cmath>

namespace hearth::nn {

/// The options of `PointwiseConv`.
struct PointwiseConvOptions {
  /// Takes the two widths that have no default.
  PointwiseConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// The channels of each pixel of the input.
  TORCH_ARG(int64_t, in_channels);
  /// The channels of each pixel of the result.
  TORCH_ARG(int64_t, out_channels);
  /// Whether a learned value is added to each channel of the result.
  TORCH_ARG(bool, bias) = true;
};

/// A 1 x 1 convolution as a matrix product, on contiguous or channels-last input as it lies. It has
/// the results, parameters and initialisation of `torch::nn::Conv2d` with a kernel size of 1.
class HEARTH_API PointwiseConvImpl : public torch::nn::Cloneable<PointwiseConvImpl> {
 public:
  /// Makes a layer with the default options.
  PointwiseConvImpl(int64_t in_channels, int64_t out_channels)
      : PointwiseConvImpl(PointwiseConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit PointwiseConvImpl(const PointwiseConvOptions& layer_options) : options(layer_options) {
    PointwiseConvImpl::reset();
  }

  /// `x` is [N, in_channels, H, W], or without N. The result keeps its memory format.
  at::Tensor forward(const at::Tensor& x) {
    TORCH_CHECK((x.dim() == 3 || x.dim() == 4) && x.size(-3) == options.in_channels(),
                "PointwiseConv: x has shape ", x.sizes(), "; expected [N, ", options.in_channels(),
                ", H, W]");
    if (x.dim() == 3) return forward(x.unsqueeze(0)).squeeze(0);
    const at::Tensor matrix = weight.flatten(1);
    if (x.is_contiguous(at::MemoryFormat::ChannelsLast))
      return at::linear(x.movedim(1, 3), matrix, bias).movedim(3, 1);
    const at::Tensor each = matrix.expand({x.size(0), -1, -1});
    const at::Tensor out = bias.defined() ? at::baddbmm(bias.unsqueeze(1), each, x.flatten(2))
                                          : each.bmm(x.flatten(2));
    return out.unflatten(2, {x.size(2), x.size(3)});
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    const int64_t in = options.in_channels();
    const int64_t out = options.out_channels();
    TORCH_CHECK(in > 0 && out > 0, "PointwiseConv: the channels are ", in, " and ", out,
                "; expected at least 1 each");
    const double bound = 1 / std::sqrt(static_cast<double>(in));
    weight = register_parameter("weight", torch::empty({out, in, 1, 1}).uniform_(-bound, bound));
    if (options.bias())
      bias = register_parameter("bias", torch::empty({out}).uniform_(-bound, bound));
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::PointwiseConv(" << options.in_channels() << ", "
           << options.out_channels() << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  PointwiseConvOptions options;
  at::Tensor weight;  ///< It is [out_channels, in_channels, 1, 1], as in `Conv2d`.
  at::Tensor bias;    ///< It is [out_channels], and undefined without the option `bias`.
};

/// Holds a shared `PointwiseConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(PointwiseConv);

}  // namespace hearth::nn
