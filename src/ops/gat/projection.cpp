#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/mm.h>
#include <hearth/ops/detail/gat_projection.hpp>

#include "ops/autograd.hpp"
#include "ops/dispatch.hpp"
#include "ops/gat/gat.hpp"
#include "ops/gat/sparse_product.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::cpu::kProductColumns;

Tensor buffered_mm(const Tensor& a, const Tensor& b) {
  if (at::GradMode::is_enabled()) return a.mm(b);
  Tensor out = new_buffer({a.size(0), b.size(1)}, a.options());
  return at::mm_out(out, a, b);
}

/// Both products of each tile of rows while it is in cache, for narrow float32 layers on the CPU.
class TiledProducts {
 public:
  static bool suits(const Tensor& x, const Tensor& wide) {
    constexpr int64_t kWeightsInCache = 256 * 256;
    return x.is_cpu() && x.scalar_type() == at::kFloat && !at::GradMode::is_enabled() &&
           !at::tracer::impl::is_dispatch_enabled() && x.size(0) >= 16 * kTileRows &&
           wide.numel() <= kWeightsInCache && wide.size(0) % kProductColumns == 0 &&
           wide.size(1) % kProductColumns == 0;
  }

  explicit TiledProducts(const Tensor& x) : x_(dense(x, at::kFloat)) {}

  [[nodiscard]] variable_list forward(const Tensor& wide, const Tensor& narrow) const {
    const int64_t spare = -narrow.size(0) & (kProductColumns - 1);
    const std::array weights{wide.t().contiguous(),
                             at::constant_pad_nd(narrow.t(), {0, spare}).contiguous()};
    const auto result = [&](const Tensor& w) {
      return new_buffer({x_.size(0), w.size(1)}, x_.options());
    };
    const std::array outs{result(weights[0]), result(weights[1])};
    for_each_tile([&](int64_t /*chunk*/, int64_t row, int64_t rows) {
      for (int i = 0; i < 2; ++i) rows_times(x_, weights.at(i), outs.at(i), row, rows, false);
    });
    return {outs[0], spare == 0 ? outs[1] : outs[1].narrow(1, 0, narrow.size(0)).clone()};
  }

  [[nodiscard]] variable_list backward(const variable_list& grad_outputs, const Tensor& wide,
                                       const Tensor& narrow, bool for_x) const {
    const std::array grads{dense(grad_outputs[0], at::kFloat), dense(grad_outputs[1], at::kFloat)};
    const std::array weights{wide.contiguous(), narrow.contiguous()};
    const int64_t width = x_.size(1);
    const Tensor grad_x = for_x ? new_buffer(x_.sym_sizes(), x_.options()) : Tensor();
    const std::array sums{x_.new_zeros({chunks(), wide.size(0), width}),
                          x_.new_zeros({chunks(), narrow.size(0), width})};
    for_each_tile([&](int64_t chunk, int64_t row, int64_t rows) {
      for (int i = 0; i < 2; ++i) {
        if (for_x) rows_times(grads.at(i), weights.at(i), grad_x, row, rows, i > 0);
        const int64_t outputs = grads.at(i).size(1);
        multiply_({outputs, width, rows, at_row(grads.at(i), row), 1, outputs, at_row(x_, row),
                   width, at_row(sums.at(i), chunk), width, true});
      }
    });
    return {grad_x, sums[0].sum(0), sums[1].sum(0)};
  }

 private:
  static constexpr int64_t kTileRows = 96;

  static float* at_row(const Tensor& t, int64_t row) {
    return const_cast<float*>(t.const_data_ptr<float>()) + row * t.stride(0);
  }

  /// The weights' gradients are summed chunk by chunk, so the threads don't affect the result.
  [[nodiscard]] int64_t chunks() const {
    return std::min<int64_t>(x_.size(0) / (2 * kTileRows), 128);
  }

  template <class F>
  void for_each_tile(const F& body) const {
    const int64_t tiles = kernels::ceil_div(x_.size(0), kTileRows);
    kernels::cpu::parallel_tasks(chunks(), [&](int64_t chunk, int) {
      for (int64_t tile = chunk * tiles / chunks(); tile < (chunk + 1) * tiles / chunks(); ++tile) {
        body(chunk, tile * kTileRows, std::min(kTileRows, x_.size(0) - tile * kTileRows));
      }
    });
  }

  void rows_times(const Tensor& a, const Tensor& b, const Tensor& c, int64_t row, int64_t rows,
                  bool accumulate) const {
    multiply_({rows, b.size(1), b.size(0), at_row(a, row), a.size(1), 1, at_row(b, 0), b.size(1),
               at_row(c, row), b.size(1), accumulate});
  }

  Tensor x_;
  decltype(kernels::KernelSet::multiply) multiply_ =
      KernelLaunch(Path::CpuKernel, at::kCPU).kernels().multiply;
};

/// Two products with one `x`. Left to autograd, each would make its own gradient of `x`, to be
/// added up in a third pass.
class TwoProducts : public torch::autograd::Function<TwoProducts> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& wide,
                               const Tensor& narrow) {
    context->save_for_backward({x, wide, narrow});
    if (TiledProducts::suits(x, wide)) return TiledProducts(x).forward(wide, narrow);
    return {buffered_mm(x, wide.t()), buffered_mm(x, narrow.t())};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    if (TiledProducts::suits(saved[0], saved[1])) {
      return TiledProducts(saved[0]).backward(grads, saved[1], saved[2],
                                              context->needs_input_grad(0));
    }
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = buffered_mm(grads[0], saved[1]).addmm_(grads[1], saved[2]);
    }
    if (context->needs_input_grad(1)) result[1] = grads[0].t().mm(saved[0]);
    if (context->needs_input_grad(2)) result[2] = grads[1].t().mm(saved[0]);
    return result;
  }
};

/// `rows + bias`, or a copy of `rows`, in a buffer that is cheap to touch first.
class BufferedSum : public torch::autograd::Function<BufferedSum> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& rows, const OptionalTensor& bias) {
    context->saved_data["bias"] = given(bias) && bias->requires_grad();
    Tensor out = new_buffer(rows.sym_sizes(), rows.options());
    return given(bias) ? at::add_out(out, rows, bias->to(rows.scalar_type())) : out.copy_(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor& grad = grads[0];
    const bool bias = context->saved_data["bias"].toBool();
    return {grad, bias ? grad.sum(0, false, accumulator_type(grad.scalar_type())) : Tensor()};
  }
};

/// [K * H, H * C]: the matrix that takes projected features to scores.
Tensor score_matrix(const Tensor& attention) {
  const Tensor vectors = attention.to(accumulator_type(attention.scalar_type()));
  const Tensor own_head = at::eye(vectors.size(1), vectors.options()).unsqueeze(2);
  return vectors.unsqueeze(1).mul(own_head).flatten(2).flatten(0, 1);
}

/// [K * H, I]: the matrix that takes the input straight to scores.
Tensor folded_weight(const Tensor& weight, const Tensor& attention) {
  const NoAutocast no_autocast;
  const Tensor vectors = attention.to(accumulator_type(attention.scalar_type())).transpose(0, 1);
  const Tensor by_head =
      weight.to(vectors.scalar_type()).unflatten(0, {attention.size(1), attention.size(2)});
  return vectors.bmm(by_head).transpose(0, 1).flatten(0, 1);
}

Tensor full_precision_linear(const Tensor& x, const Tensor& weight) {
  const NoAutocast no_autocast;
  const Tensor columns = to_float(weight).t();
  return x.layout() == at::kStrided ? to_float(x).mm(columns)
                                    : sparse_product(to_float(x), columns);
}

/// `scores` holds one side's heads, or both sides'.
GatProjection split_sides(const Tensor& features, const Tensor& scores, int64_t heads) {
  if (scores.size(1) == heads) return {features, scores, Tensor()};
  const std::vector<Tensor> sides = scores.split(heads, 1);
  return {features, sides[0], sides[1]};
}

}  // namespace

Tensor project_linear(const Tensor& x, const Tensor& weight) {
  if (x.layout() == at::kStrided) return x.mm(weight.t());
  // Sparse products lack half precision on most devices.
  return to_autocast_type(full_precision_linear(x, weight).to(weight.scalar_type()));
}

Tensor gat_scores(const Tensor& x, const Tensor& weight, const Tensor& attention) {
  // A float32 copy of a wide half-precision `x` costs a GPU more than its projection.
  if (is_gpu(x.device()) && x.scalar_type() != accumulator_type(x.scalar_type()) &&
      2 * x.size(1) >= weight.size(0)) {
    return gat_project(x, weight, attention, Tensor()).score_src;
  }
  return full_precision_linear(x, folded_weight(weight, attention));
}

GatProjection gat_project(const Tensor& x, const Tensor& weight, const Tensor& att_src,
                          const Tensor& att_dst) {
  const int64_t heads = att_src.size(1);
  if (is_gpu(x.device())) {
    const Tensor features = project_linear(x, weight);
    auto [score_src, score_dst] =
        head_scores(features.unflatten(1, {heads, att_src.size(2)}), att_src, att_dst);
    return {features, std::move(score_src), std::move(score_dst)};
  }
  const Tensor attention = att_dst.defined() ? at::cat({att_src, att_dst}) : att_src;
  const bool full_precision = weight.scalar_type() == accumulator_type(weight.scalar_type()) &&
                              x.scalar_type() == weight.scalar_type() &&
                              to_autocast_type(weight).scalar_type() == weight.scalar_type();
  // Scores come from the input or from its projection, whichever is less to read.
  if (x.layout() == at::kStrided && x.size(1) <= 2 * weight.size(0)) {
    if (!full_precision)
      return split_sides(project_linear(x, weight), gat_scores(x, weight, attention), heads);
    const variable_list both = TwoProducts::apply(x, weight, folded_weight(weight, attention));
    return split_sides(both[0], both[1], heads);
  }
  const Tensor features = project_linear(x, weight);
  return split_sides(features, full_precision_linear(features, score_matrix(attention)), heads);
}

Tensor gat_finish(const Tensor& out, const Tensor& residual, const Tensor& bias) {
  Tensor sum = BufferedSum::apply(out, if_defined(bias));
  return residual.defined() ? sum.add_(residual) : sum;
}

}  // namespace hearth::detail
