// Autograd for the private GAT forward op.
#include "ops/autograd.hpp"

#include <torch/library.h>

#include "ops/gat/gat.hpp"

namespace hearth::detail {
namespace {

struct Constants {
  at::TensorList plan;
  double negative_slope;
  double dropout_p;
  OptionalTensor seed;
  bool with_attention;
  int64_t path;
};

class GatFunction : public torch::autograd::Function<GatFunction> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& score_src,
                               const Tensor& score_dst, const OptionalTensor& edge_score,
                               const OptionalTensor& edge_weight, const Constants& c) {
    static const auto op = find_op<GatForward>("hearth::_gat_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [out, attention, stats] =
        op.call(x, score_src, score_dst, c.plan, edge_score, edge_weight, c.negative_slope,
                c.dropout_p, c.seed, c.with_attention, c.path);
    context->set_materialize_grads(false);
    context->mark_non_differentiable(c.with_attention ? variable_list{stats}
                                                      : variable_list{stats, attention});
    context->save_for_backward({x, score_src, score_dst, edge_score.value_or(Tensor()),
                                edge_weight.value_or(Tensor()), c.seed.value_or(Tensor()), out,
                                attention, stats});
    context->saved_data["plan"] = c.plan;
    context->saved_data["negative_slope"] = c.negative_slope;
    context->saved_data["dropout_p"] = c.dropout_p;
    context->saved_data["path"] = c.path;
    return {out, attention, stats};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const std::vector<Tensor> plan = context->saved_data["plan"].toTensorVector();
    const auto arguments = [&](const variable_list& in) {
      return GatArguments{in[0],
                          in[1],
                          in[2],
                          plan,
                          in[3],
                          in[4],
                          context->saved_data["negative_slope"].toDouble(),
                          context->saved_data["dropout_p"].toDouble(),
                          saved[5]};
    };
    variable_list result;
    if (at::GradMode::is_enabled()) {
      result = differentiable_gradients(
          {saved.begin(), saved.begin() + 5}, grads, [&](const variable_list& in) {
            const auto [out, attention] = gat_composite(arguments(in), grads[1].defined());
            return variable_list{out, attention};
          });
    } else {
      result = kernel_gradients(arguments(saved), grads, saved[6], saved[7], saved[8],
                                context->saved_data["path"].toInt());
    }
    result.emplace_back();  // for the constants
    return result;
  }

 private:
  static variable_list kernel_gradients(const GatArguments& a, const variable_list& grads,
                                        const Tensor& out, const Tensor& attention,
                                        const Tensor& stats, int64_t path) {
    static const auto op = find_op<GatBackward>("hearth::_gat_backward");
    const std::array edge_grads{needs_grad(a.edge_score), needs_grad(a.edge_weight)};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [x, score_src, score_dst, edge_score, edge_weight] =
        op.call(grads[0].defined() ? grads[0] : out.new_zeros_symint(out.sym_sizes()),
                if_defined(grads[1]), out, attention, stats, a.x, a.score_src, a.score_dst, a.plan,
                if_defined(a.edge_score), if_defined(a.edge_weight), a.negative_slope, a.dropout_p,
                if_defined(a.seed), edge_grads, path);
    return {x, score_src, score_dst, edge_grads[0] ? edge_score : Tensor(),
            edge_grads[1] ? edge_weight.view_symint(a.edge_weight.sym_sizes()) : Tensor()};
  }
};

std::tuple<Tensor, Tensor, Tensor> with_autograd(
    const Tensor& x, const Tensor& score_src, const Tensor& score_dst, at::TensorList plan,
    const OptionalTensor& edge_score, const OptionalTensor& edge_weight, double negative_slope,
    double dropout_p, const OptionalTensor& seed, bool with_attention, int64_t path) {
  const variable_list results =
      GatFunction::apply(x, score_src, score_dst, edge_score, edge_weight,
                         Constants{plan, negative_slope, dropout_p, seed, with_attention, path});
  return {results[0], results[1], results[2]};
}

}  // namespace

TORCH_LIBRARY_IMPL(hearth, Autograd, m) { m.impl("_gat_forward", TORCH_FN(with_autograd)); }

}  // namespace hearth::detail
