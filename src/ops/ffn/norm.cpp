// The RMSNorm ops, from the public ones down to the launch.
#include "ops/ffn/norm.hpp"

#include <hearth/ops/norm.hpp>
#include <torch/library.h>

#include "ops/autograd.hpp"
#include "ops/first_use.hpp"

namespace hearth {
namespace detail {
namespace {

kernels::ffn::Norm describe(const Tensor& x, const Tensor& weight, double eps, const Tensor& addend,
                            const Tensor& out) {
  return {kernel_type(x.scalar_type()),
          x.size(0),
          x.size(1),
          eps,
          read_pointer(x),
          read_pointer(weight),
          read_pointer(addend),
          write_pointer(out)};
}

void check_all(const Tensor& x, const OptionalTensor& residual, const Tensor& weight, double eps) {
  const ArgumentCheck check(given(residual) ? "add_rms_norm" : "fused_rms_norm", "x", x);
  check_norm(check, "weight", x, weight, eps);
  if (!given(residual)) return;
  check.same_type("residual", *residual);
  check.shape("residual", *residual, x.sym_sizes(), "like x");
}

/// The sum is empty without a residual.
std::tuple<Tensor, Tensor> forward(const Tensor& x, const OptionalTensor& residual,
                                   const Tensor& weight, double eps, int64_t path) {
  check_all(x, residual, weight, eps);
  const Tensor out = new_buffer(x.sym_sizes(), x.options());
  const Tensor sum = given(residual) ? new_buffer(x.sym_sizes(), x.options()) : x.new_empty({0});
  if (holds_data(x) && x.numel() > 0) {
    launch_norm({static_cast<Path>(path), x.device()}, as_rows(x),
                dense(weight, accumulator_type(x.scalar_type())), eps, out,
                as_rows(residual.value_or(Tensor())), sum);
  }
  return {out, sum};
}

/// `x` is what was normalised.
std::tuple<Tensor, Tensor> backward(const Tensor& grad_out, const OptionalTensor& grad_sum,
                                    const Tensor& x, const Tensor& weight, double eps,
                                    int64_t path) {
  check_all(x, grad_out, weight, eps);
  check_all(x, grad_sum, weight, eps);
  const at::ScalarType sums = accumulator_type(x.scalar_type());
  const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
  if (!holds_data(x) || x.numel() == 0)
    return {grad_x, x.new_zeros_symint(weight.sym_sizes(), sums)};
  return {grad_x, launch_norm_backward({static_cast<Path>(path), x.device()}, as_rows(x),
                                       dense(weight, sums), eps, as_rows(grad_out),
                                       as_rows(grad_sum.value_or(Tensor())), grad_x)};
}

class NormFunction : public torch::autograd::Function<NormFunction> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x,
                               const OptionalTensor& residual, const Tensor& weight, double eps,
                               int64_t path) {
    static const auto op = find_op<decltype(detail::forward)>("hearth::_norm_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [out, sum] = op.call(x, residual, weight, eps, path);
    if (!given(residual)) context->mark_non_differentiable({sum});
    context->set_materialize_grads(false);
    context->save_for_backward({given(residual) ? sum : x, weight});
    context->saved_data["added"] = given(residual);
    context->saved_data["eps"] = eps;
    context->saved_data["path"] = path;
    return {out, sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_op<decltype(detail::backward)>("hearth::_norm_backward");
    const variable_list saved = context->get_saved_variables();
    const double eps = context->saved_data["eps"].toDouble();
    const bool added = context->saved_data["added"].toBool();
    variable_list result{grads[1], Tensor()};
    if (grads[0].defined() && at::GradMode::is_enabled()) {
      result = differentiable_gradients(saved, grads, [&](const variable_list& in) {
        return variable_list{norm_composite(in[0], in[1], eps), in[0]};
      });
    } else if (grads[0].defined()) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      std::tie(result[0], result[1]) =
          op.call(grads[0], added ? if_defined(grads[1]) : std::nullopt, saved[0], saved[1], eps,
                  context->saved_data["path"].toInt());
    }
    return {result[0], added ? result[0] : Tensor(), result[1], Tensor(), Tensor()};
  }
};

std::tuple<Tensor, Tensor> with_autograd(const Tensor& x, const OptionalTensor& residual,
                                         const Tensor& weight, double eps, int64_t path) {
  const variable_list results = NormFunction::apply(x, residual, weight, eps, path);
  return {results[0], results[1]};
}

std::tuple<Tensor, Tensor> run_on(Path path, const Tensor& x, const OptionalTensor& residual,
                                  const Tensor& weight, double eps) {
  static const auto op = find_op<decltype(forward)>("hearth::_norm_forward");
  if (path != Path::Composite) return op.call(x, residual, weight, eps, static_cast<int64_t>(path));
  const Tensor sum = given(residual) ? x.add(*residual) : x;
  return {norm_composite(sum, weight, eps), sum};
}

Trial trial_like(const Tensor& x) {
  if (!holds_data(x)) return {};
  const int64_t width = trial_width(x, x.size(-1));
  return {static_cast<int>(width), [width, dtype = x.scalar_type()](Path path, c10::Device device) {
            TrialData data(path, device, dtype);
            const std::array in{data.input({35, width}), data.input({35, width}),
                                data.input({width})};
            const auto [out, sum] = run_on(path, in[0], in[1], in[2], 0.5);
            return data.results({out, sum});
          }};
}

std::tuple<Tensor, Tensor> normalize(const Tensor& x, const OptionalTensor& residual,
                                     const Tensor& weight, double eps) {
  const NoAutocast no_autocast;
  check_all(x, residual, weight, eps);
  return run_on(choose_path(given(residual) ? "add_rms_norm" : "fused_rms_norm", x, trial_like(x)),
                x, residual, weight, eps);
}

template <bool Autocast>
Tensor plain_op(const Tensor& x, const Tensor& weight, double eps) {
  return std::get<0>(normalize(x, std::nullopt, Autocast ? to_float(weight) : weight, eps));
}

template <bool Autocast>
std::tuple<Tensor, Tensor> adding_op(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                     double eps) {
  TORCH_CHECK(residual.defined(), "add_rms_norm: residual is undefined");
  if (!Autocast) return normalize(x, residual, weight, eps);
  const at::ScalarType wider = c10::promoteTypes(x.scalar_type(), residual.scalar_type());
  return normalize(x.to(wider), residual.to(wider), to_float(weight), eps);
}

}  // namespace

void check_norm(const ArgumentCheck& check, const char* name, const Tensor& x, const Tensor& weight,
                double eps) {
  TORCH_CHECK(x.dim() >= 1, check.op(), ": x has no dimensions; expected [..., channels]");
  check.same_or_accumulator_type(name, weight);
  check.shape(name, weight, {x.sym_size(-1)}, "one value per channel of x");
  TORCH_CHECK(eps >= 0, check.op(), ": eps is ", eps, "; expected 0 or more");
}

Tensor norm_composite(const Tensor& x, const Tensor& weight, double eps) {
  const Tensor wide = x.to(accumulator_type(x.scalar_type()));
  return wide.mul(wide.square().mean(-1, true).add(eps).rsqrt()).mul(weight).to(x.scalar_type());
}

Tensor as_rows(const Tensor& tensor) {
  return tensor.defined() ? dense(tensor, tensor.scalar_type()).view({-1, tensor.size(-1)})
                          : tensor;
}

void launch_norm(const KernelLaunch& launch, const Tensor& x, const Tensor& weight, double eps,
                 const Tensor& out, const Tensor& addend, const Tensor& sum) {
  kernels::ffn::Norm norm = describe(x, weight, eps, addend, out);
  norm.sum = write_pointer(sum);
  launch.kernels().ffn->norm_forward(norm, launch.stream());
}

Tensor launch_norm_backward(const KernelLaunch& launch, const Tensor& x, const Tensor& weight,
                            double eps, const Tensor& grad_out, const Tensor& addend,
                            const Tensor& grad_x) {
  const Tensor parts =
      weight.new_empty({kernels::ceil_div<int64_t>(x.size(0), kernels::ffn::kNormRows), x.size(1)});
  kernels::ffn::Norm norm = describe(x, weight, eps, addend, grad_x);
  norm.grad_out = read_pointer(grad_out);
  norm.weight_parts = write_pointer(parts);
  launch.kernels().ffn->norm_backward(norm, launch.stream());
  return parts.sum(0);
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def("fused_rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor", &plain_op<false>);
  m.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps=1e-06) -> (Tensor, Tensor)",
      &adding_op<false>);
  m.def(
      "_norm_forward(Tensor x, Tensor? residual, Tensor weight, float eps, int path) -> (Tensor, "
      "Tensor)");
  m.def(
      "_norm_backward(Tensor grad_out, Tensor? grad_sum, Tensor x, Tensor weight, float eps, int "
      "path) -> (Tensor, Tensor)");
  m.impl("_norm_forward", torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(with_autograd)));
  for (const c10::DispatchKey key : kAutocastKeys) {
    m.impl("fused_rms_norm", torch::dispatch(key, &plain_op<true>));
    m.impl("add_rms_norm", torch::dispatch(key, &adding_op<true>));
  }
  for (const c10::DispatchKey key : kKernelKeys) {
    m.impl("_norm_forward", torch::dispatch(key, TORCH_FN(forward)));
    m.impl("_norm_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace detail

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  static const auto op =
      detail::find_op<decltype(detail::plain_op<false>)>("hearth::fused_rms_norm");
  return op.call(x, weight, eps);
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                                const at::Tensor& weight, double eps) {
  static const auto op =
      detail::find_op<decltype(detail::adding_op<false>)>("hearth::add_rms_norm");
  return op.call(x, residual, weight, eps);
}

}  // namespace hearth
