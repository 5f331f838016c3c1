// A linear layer's product, on the faster GEMM and with weights that may be in half precision.
#include "ops/skeleton/op.hpp"

#include <ATen/ops/linear.h>
#include <hearth/ops/linear.hpp>

#include "ops/gemm.hpp"
#include "ops/product.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kMixedLinear("mixed_linear");

/// `flatten`, since a trace would keep the sizes that are given to `reshape`.
Tensor rows_of(const Tensor& t) { return t.dim() == 1 ? t.unsqueeze(0) : t.flatten(0, -2); }

/// Through LibTorch's calls, which widen the weight and can be differentiated.
Tensor plain_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (!bias.defined() || bias.dim() == 1) return at::linear(x, weight, bias);
  return at::linear(x, weight).add(bias);
}

/// `a b + addend`, where `a` and the result may have any number of dimensions.
Tensor product_of(bool own, const Tensor& a, const Tensor& b, const Tensor& addend = {}) {
  if (!own) return plain_linear(a, b.t().to(a.scalar_type()), addend);
  c10::DimVector shape(a.sizes());
  shape.back() = b.size(1);
  Tensor out = new_buffer(c10::fromIntArrayRefKnownNonNegative(shape), a.options());
  Gemm::on_cpu().multiply(rows_of(out), rows_of(a), b,
                          addend.defined() && addend.dim() > 2 ? rows_of(addend) : addend);
  return out;
}

/// It saves the weight as it is stored, and `x` only for the weight's gradient.
struct LinearNode : torch::autograd::Function<LinearNode> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, bool own) {
    const Tensor addend = or_undefined(bias);
    context->save_for_backward(
        {needs_grad(weight) ? x : Tensor(), needs_grad(x) ? weight : Tensor()});
    context->saved_data["bias_needs_grad"] = needs_grad(addend);
    context->saved_data["own"] = own;
    const at::AutoDispatchBelowADInplaceOrView no_views;  // The result may be changed in place.
    return product_of(own, x, weight.t(), addend);
  }

  /// Autograd sums the bias's gradient to its shape, and gives each gradient its input's type.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const auto [x, weight] = saved_tensors<2>(context);
    const Tensor& grad = grads[0];
    const bool own = context->saved_data["own"].toBool() && !at::GradMode::is_enabled() &&
                     direct_read_obstacle(grad) == nullptr;
    return {weight.defined() ? product_of(own, grad, weight) : Tensor(),
            x.defined() ? product_of(own, rows_of(grad).t(), rows_of(x)) : Tensor(),
            context->saved_data["bias_needs_grad"].toBool() ? grad : Tensor(), Tensor()};
  }
};

void check_bias(const ArgumentCheck& check, const Tensor& x, const Tensor& weight,
                const Tensor& bias) {
  check.placed("bias", bias);
  if (bias.dim() <= 1)
    return check.shape("bias", bias, {weight.sym_size(0)}, "one value per row of weight");
  std::vector<c10::SymInt> shape = x.sym_sizes().vec();
  shape.back() = weight.sym_size(0);
  check.shape("bias", bias, shape, "the result's shape, or one value per row of weight");
}

const char* own_product_obstacle(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (const char* obstacle = Gemm::obstacle(x)) return obstacle;
  if (is_autocast_on(x.device())) return "its kernel is for float32, and autocast is on";
  for (const Tensor& input : {x, weight, bias}) {
    if (const char* obstacle = input.defined() ? direct_read_obstacle(input) : nullptr)
      return obstacle;
  }
  return nullptr;
}

Tensor run_mixed_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& given_bias) {
  const ArgumentCheck check("mixed_linear", "x", x);
  const Tensor bias = or_undefined(given_bias);
  TORCH_CHECK(x.dim() >= 1, "mixed_linear: x has no dimensions; expected [..., channels]");
  check.placed("weight", weight);
  check.rank("weight", weight, 2, "[outputs, channels]");
  check.shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)},
              "one column per channel of x");
  if (bias.defined()) check_bias(check, x, weight, bias);
  const bool autocast = is_autocast_on(x.device());
  if (!autocast) {
    check.same_or_half_type("weight", weight);
    if (bias.defined()) check.same_or_half_type("bias", bias);
  }

  const char* obstacle = own_product_obstacle(x, weight, bias);
  const bool own = takes_tiled_product(kMixedLinear, obstacle,
                                       obstacle == nullptr && Gemm::is_faster(x, weight));
  if (autocast) return plain_linear(x, weight, bias);
  const Tensor wide_bias = bias.defined() ? bias.to(x.scalar_type()) : bias;
  const bool records =
      at::GradMode::is_enabled() && (needs_grad(x) || needs_grad(weight) || needs_grad(bias));
  const bool widens =
      weight.scalar_type() != x.scalar_type() && !at::tracer::impl::is_dispatch_enabled();
  if (records && (own || widens)) return LinearNode::apply(x, weight, if_defined(wide_bias), own);
  return own ? product_of(own, x, weight.t(), wide_bias)
             : plain_linear(x, weight.to(x.scalar_type()), wide_bias);
}

const PublicOp kMixedLinearOp("mixed_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
                              run_mixed_linear);

}  // namespace
}  // namespace detail

at::Tensor mixed_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return detail::kMixedLinearOp(x, weight, detail::if_defined(bias));
}

}  // namespace hearth
