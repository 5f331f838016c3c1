// The dense half of a GAT layer: the projection of its input, and the attention scores.
#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <hearth/ops/detail/gat_projection.hpp>

#include "ops/autograd.hpp"
#include "ops/gat/scores.hpp"
#include "ops/gat/sparse_product.hpp"
#include "ops/graph/projections.hpp"
#include "ops/product.hpp"

namespace hearth::detail {
namespace {

const OpName kGatProjection("gat_projection");

/// `rows + bias`, or a copy of `rows`, in a buffer that is cheap to touch first.
class BufferedSum : public torch::autograd::Function<BufferedSum> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& rows, const OptionalTensor& bias) {
    context->saved_data["bias"] = given(bias) && bias->requires_grad();
    if (!holds_data(rows))
      return given(bias) ? rows.add(bias->to(rows.scalar_type())) : rows.clone();
    Tensor out = new_buffer(rows.sym_sizes(), rows.options());
    return given(bias) ? at::add_out(out, rows, bias->to(rows.scalar_type())) : out.copy_(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor& grad = grads[0];
    const bool bias = context->saved_data["bias"].toBool();
    return {grad, bias ? grad.sum(0, false, accumulator_type(grad.scalar_type())) : Tensor()};
  }
};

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
  if (scores.sym_size(1) == heads) return {features, scores, Tensor()};
  const std::vector<Tensor> sides = scores.split(heads, 1);
  return {features, sides[0], sides[1]};
}

}  // namespace

Tensor project_linear(const Tensor& x, const Tensor& weight) {
  if (x.layout() == at::kStrided) return x.mm(weight.t());
  // Sparse products lack half precision on most devices.
  return to_autocast_type(full_precision_linear(x, weight).to(weight.scalar_type()));
}

Tensor project_scores(const Tensor& x, const Tensor& weight, const Tensor& attention) {
  // A float32 copy of a wide half-precision `x` costs a GPU more than its projection.
  if (is_gpu(x.device()) && x.scalar_type() != accumulator_type(x.scalar_type()) &&
      x.sym_size(1) * 2 >= weight.sym_size(0)) {
    return gat_project(x, weight, attention, Tensor()).score_src;
  }
  return full_precision_linear(x, folded_weight(weight, attention));
}

GatProjection gat_project(const Tensor& x, const Tensor& weight, const Tensor& att_src,
                          const Tensor& att_dst) {
  const int64_t heads = att_src.size(1);
  const bool is_dense = x.layout() == at::kStrided;
  const bool rounded = weight.scalar_type() != at::kDouble && is_autocast_on(weight.device());
  const bool full_precision = !rounded && x.scalar_type() == weight.scalar_type() &&
                              x.scalar_type() == accumulator_type(x.scalar_type());
  const bool is_narrow = is_dense && x.sym_size(1) <= weight.sym_size(0) * 2;
  const int64_t known_rows = holds_data(x) ? x.size(0) : 0;
  const bool tiled = is_dense && takes_tiled_product(kGatProjection, projection_obstacle(x, weight),
                                                     /*faster=*/known_rows >= kLeastOwnRows);
  // Scores come from the input or from its projection, whichever is less to read from memory.
  constexpr int64_t kMostFeaturesInCache = 1 << 20;
  const bool stays_in_cache =
      full_precision && known_rows > 0 && known_rows * weight.size(0) <= kMostFeaturesInCache;
  if (is_gpu(x.device()) || !is_narrow || stays_in_cache) {
    const Tensor features = tiled ? project_together(x, {weight}, /*biases=*/{}, tiled).front()
                                  : project_linear(x, weight);
    auto [score_src, score_dst] =
        gat_scores(features.unflatten(1, {heads, att_src.size(2)}), att_src, att_dst);
    return {features, std::move(score_src), std::move(score_dst)};
  }
  const Tensor attention = att_dst.defined() ? at::cat({att_src, att_dst}) : att_src;
  if (!full_precision)
    return split_sides(project_linear(x, weight), project_scores(x, weight, attention), heads);
  const variable_list both =
      project_together(x, {weight, folded_weight(weight, attention)}, /*biases=*/{}, tiled);
  return split_sides(both[0], both[1], heads);
}

Tensor gat_finish(const Tensor& out, const Tensor& residual, const Tensor& bias) {
  Tensor sum = BufferedSum::apply(out, if_defined(bias));
  return residual.defined() ? sum.add_(residual) : sum;
}

}  // namespace hearth::detail
