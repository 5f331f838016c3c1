// The RMSNorm ops. skeleton/op.hpp says what each member is for.
#include "ops/skeleton/op.hpp"

#include <hearth/ops/norm.hpp>

#include "ops/norm/norm.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kFusedRmsNorm("fused_rms_norm");
const OpName kAddRmsNorm("add_rms_norm");

struct Norm {
  Tensor x = {};
  Tensor residual = {};
  Tensor weight = {};
  double eps = 0;
  bool with_sum = false;

  struct Results {
    Tensor out = {};
    Tensor sum = {};  ///< What was normalised: `x`, plus the residual if there is one.
  };

  static Signature<Norm> signature() {
    return {.name = "norm",
            .inputs = {{"x", &Norm::x}, {"residual", &Norm::residual}, {"weight", &Norm::weight}},
            .attributes = {{"eps", &Norm::eps}, {"with_sum", &Norm::with_sum}},
            .results = {{"out", &Results::out}, {"sum", &Results::sum, Gradient::IfUsed}},
            .saved_call = &Norm::saved_call,
            .route_gradients = &Norm::route_gradients};
  }

  void autocast() {
    weight = to_float(weight);
    if (!residual.defined()) return;
    const at::ScalarType wider = c10::promoteTypes(x.scalar_type(), residual.scalar_type());
    x = x.to(wider);
    residual = residual.to(wider);
  }

  void check() const {
    const ArgumentCheck check((with_sum ? kAddRmsNorm : kFusedRmsNorm).text(), "x", x);
    check_norm(check, "weight", x, weight, eps);
    if (!residual.defined()) return;
    TORCH_CHECK(with_sum, check.op(), ": a residual needs with_sum");
    check.same_type("residual", residual);
    check.shape("residual", residual, x.sym_sizes(), "like x");
  }

  static std::string obstacle() { return {}; }

  [[nodiscard]] Results composite() const {
    const Tensor sum = residual.defined() ? x.add(residual) : x;
    return {norm_composite(sum, weight, eps), with_sum ? sum : Tensor()};
  }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    return {new_buffer(x.sym_sizes(), options),
            with_sum ? new_buffer(x.sym_sizes(), options) : Tensor()};
  }

  static Families families() { return {Family::norm}; }

  void forward(const KernelLaunch& launch, const Results& results) const {
    if (x.numel() == 0) return;
    if (with_sum && !residual.defined()) results.sum.copy_(x);
    NormKernels(launch, weight, eps)
        .forward(as_rows(x), results.out, as_rows(residual), results.sum);
  }

  /// Backward needs only what was normalised, so the sum is saved in place of both of its terms.
  [[nodiscard]] Norm saved_call(const Results& results) const {
    return {.x = with_sum ? results.sum : x, .weight = weight, .eps = eps, .with_sum = with_sum};
  }

  /// Both terms get the gradient of the sum.
  [[nodiscard]] Norm route_gradients(const Results& grad, UsualBackward<Norm> usual) const {
    Norm grads = grad.out.defined() ? usual(*this) : Norm{.x = grad.sum};
    grads.residual = grads.x;
    return grads;
  }

  [[nodiscard]] Norm backward(const KernelLaunch& launch, const Backward<Norm>& given) const {
    TORCH_CHECK(!residual.defined(), "_norm_backward takes the sum as x, and no residual");
    if (x.numel() == 0) return {};
    const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
    const Tensor grad_weight =
        NormKernels(launch, weight, eps)
            .backward(as_rows(x), as_rows(given.grad.out), as_rows(given.grad.sum), grad_x);
    return {.x = grad_x, .weight = grad_weight};
  }

  [[nodiscard]] TrialCall<Norm> trial() const {
    const int64_t width = trial_width(x, x.size(-1));
    return {{width}, [width](TrialData& data) {
              return Norm{.x = data.input({kTrialRows, width}),
                          .residual = data.input({kTrialRows, width}),
                          .weight = data.input({width}),
                          .eps = kTrialEps,
                          .with_sum = true};
            }};
  }
};

Tensor normalize(const Tensor& x, const Tensor& weight, double eps) {
  return run_op(kFusedRmsNorm, Norm{.x = x, .weight = weight, .eps = eps}).out;
}

std::tuple<Tensor, Tensor> add_and_normalize(const Tensor& x, const Tensor& residual,
                                             const Tensor& weight, double eps) {
  TORCH_CHECK(residual.defined(), "add_rms_norm: residual is undefined");
  auto [out, sum] = run_op(kAddRmsNorm, Norm{x, residual, weight, eps, /*with_sum=*/true});
  return {std::move(out), std::move(sum)};
}

const PrivateOps<Norm> kNormOps;
const PublicOp kFusedRmsNormOp("fused_rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor",
                               normalize);
const PublicOp kAddRmsNormOp(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps=1e-06) -> (Tensor, Tensor)",
    add_and_normalize);

}  // namespace
}  // namespace detail

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return detail::kFusedRmsNormOp(x, weight, eps);
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                                const at::Tensor& weight, double eps) {
  return detail::kAddRmsNormOp(x, residual, weight, eps);
}

}  // namespace hearth
