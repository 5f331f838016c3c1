#include "norm/params.hpp"
#include "ops/norm/norm.hpp"

namespace hearth::detail {
namespace {

kernels::norm::Problem norm_problem(const Tensor& x, const Tensor& weight, double eps,
                                    const Tensor& addend, const Tensor& out) {
  return {.dtype = kernel_type(x.scalar_type()),
          .rows = x.size(0),
          .width = x.size(1),
          .eps = eps,
          .x = read_pointer(x),
          .weight = read_pointer(weight),
          .addend = read_pointer(addend),
          .out = write_pointer(out)};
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
  const Tensor inverse_rms = wide.square().mean(-1, /*keepdim=*/true).add(eps).rsqrt();
  return wide.mul(inverse_rms).mul(weight).to(x.scalar_type());
}

void NormKernels::forward(const Tensor& x, const Tensor& out, const Tensor& addend,
                          const Tensor& sum) const {
  kernels::norm::Problem problem = norm_problem(x, weight_, eps_, addend, out);
  problem.sum = write_pointer(sum);
  launch_.kernels().norm->forward(problem, launch_.stream());
}

Tensor NormKernels::backward(const Tensor& x, const Tensor& grad_out, const Tensor& addend,
                             const Tensor& grad_x) const {
  const auto part_count = kernels::ceil_div<int64_t>(x.size(0), kernels::norm::kRowsPerPart);
  const Tensor parts = weight_.new_empty({part_count, x.size(1)});
  kernels::norm::Problem problem = norm_problem(x, weight_, eps_, addend, grad_x);
  problem.grad_out = read_pointer(grad_out);
  problem.weight_parts = write_pointer(parts);
  launch_.kernels().norm->backward(problem, launch_.stream());
  return parts.sum(0);
}

}  // namespace hearth::detail
