// A linear layer's product, for weights that are stored in half precision and for few rows.
#include "ops/skeleton/op.hpp"

#include <ATen/ops/linear.h>
#include <hearth/ops/linear.hpp>

#include "ops/product.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kMixedLinear("mixed_linear");

/// `x weightᵀ` with the weight widened for each product, so that only the stored one is saved.
struct WidenedLinear : torch::autograd::Function<WidenedLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight) {
    context->save_for_backward({needs_grad(weight) ? x : Tensor(), weight});
    context->saved_data["x_needs_grad"] = needs_grad(x);
    return at::linear(x, weight.to(x.scalar_type()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const auto [x, weight] = saved_tensors<2>(context);
    const Tensor& grad = grads[0];
    const auto rows = [](const Tensor& t) { return t.unsqueeze(0).flatten(0, -2); };
    const bool for_x = context->saved_data["x_needs_grad"].toBool();
    return {for_x ? grad.matmul(weight.to(grad.scalar_type())) : Tensor(),
            x.defined() ? rows(grad).t().mm(rows(x)) : Tensor()};
  }
};

Tensor run_mixed_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& given_bias) {
  const ArgumentCheck check("mixed_linear", "x", x);
  const Tensor bias = or_undefined(given_bias);
  TORCH_CHECK(x.dim() >= 1, "mixed_linear: x has no dimensions; expected [..., channels]");
  check.placed("weight", weight);
  check.rank("weight", weight, 2, "[outputs, channels]");
  check.shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)},
              "one column per channel of x");
  if (bias.defined()) {
    check.placed("bias", bias);
    check.shape("bias", bias, {weight.sym_size(0)}, "one value per row of weight");
  }
  if (is_autocast_on(x.device())) return at::linear(x, weight, bias);
  check.same_or_half_type("weight", weight);
  if (bias.defined()) check.same_or_half_type("bias", bias);

  const bool records =
      at::GradMode::is_enabled() && (needs_grad(x) || needs_grad(weight) || needs_grad(bias));
  const char* obstacle = records ? "its kernel has no backward" : few_rows_obstacle(x, weight);
  const Tensor wide_bias = bias.defined() ? bias.to(x.scalar_type()) : bias;
  if (takes_tiled_product(kMixedLinear, obstacle, obstacle == nullptr && has_few_rows(x, weight))) {
    std::vector<c10::SymInt> shape = x.sym_sizes().vec();
    shape.back() = weight.size(0);
    const Tensor out = new_buffer(shape, x.options());
    TiledProduct::on_cpu().linear(out, x, weight, wide_bias);
    return out;
  }
  if (weight.scalar_type() == x.scalar_type() || !records ||
      at::tracer::impl::is_dispatch_enabled())
    return at::linear(x, weight.to(x.scalar_type()), wide_bias);
  const Tensor out = WidenedLinear::apply(x, weight);
  return bias.defined() ? out.add(wide_bias) : out;
}

const PublicOp kMixedLinearOp("mixed_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
                              run_mixed_linear);

}  // namespace
}  // namespace detail

at::Tensor mixed_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return detail::kMixedLinearOp(x, weight, detail::if_defined(bias));
}

}  // namespace hearth
