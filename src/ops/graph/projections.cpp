#include "ops/graph/projections.hpp"

#include <hearth/ops/detail/gat_projection.hpp>
#include <hearth/ops/linear.hpp>

#include "ops/gemm.hpp"
#include "ops/product.hpp"

namespace hearth::detail {
namespace {

const OpName kGraphProjection("graph_projection");

/// Multiplies with Hearth's GEMM or with LibTorch's. In grad mode or a trace, LibTorch's.
class Multiplier {
 public:
  explicit Multiplier(bool own) : gemm_(own ? Gemm::on_cpu() : Gemm::of_libtorch()) {}

  /// `a b`, plus a row that may be undefined.
  [[nodiscard]] Tensor product(const Tensor& a, const Tensor& b, const Tensor& row = {}) const {
    if (is_recorded(a)) return row.defined() ? row.addmm(a, b) : a.mm(b);
    Tensor out = new_buffer({a.size(0), b.size(1)}, a.options());
    gemm_.multiply(out, a, b, row);
    return out;
  }

  void add_product(const Tensor& sum, const Tensor& a, const Tensor& b) const {
    is_recorded(a) ? static_cast<void>(sum.addmm_(a, b)) : gemm_.multiply(sum, a, b, sum);
  }

 private:
  static bool is_recorded(const Tensor& a) { return at::GradMode::is_enabled() || !holds_data(a); }

  Gemm gemm_;
};

/// Its inputs are `x`, the weights, and then the biases if there are any.
class Projections : public torch::autograd::Function<Projections> {
 public:
  static variable_list forward(AutogradContext* context, at::TensorList inputs, size_t count,
                               bool own) {
    const Tensor& x = inputs.front();
    const at::TensorList weights = inputs.slice(1, count);
    const at::TensorList biases = inputs.slice(1 + count);
    context->save_for_backward(inputs.slice(0, 1 + count).vec());
    context->saved_data["own"] = own;
    context->saved_data["with_biases"] = !biases.empty();
    const Multiplier multiplier(own);
    variable_list outs;
    for (size_t k = 0; k < count; ++k)
      outs.push_back(multiplier.product(x, weights[k].t(), biases.empty() ? Tensor() : biases[k]));
    return outs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved.front();
    const size_t count = grads.size();
    const bool with_biases = context->saved_data["with_biases"].toBool();
    const Multiplier multiplier(context->saved_data["own"].toBool());
    variable_list result(1 + (with_biases ? 2 : 1) * count);
    Tensor& grad_x = result.front();
    for (size_t k = 0; k < count; ++k) {
      const Tensor grad = grads[k].contiguous();
      const Tensor& weight = saved[1 + k];
      if (grad_x.defined()) {
        multiplier.add_product(grad_x, grad, weight);
      } else if (context->needs_input_grad(0)) {
        grad_x = multiplier.product(grad, weight);
      }
      if (context->needs_input_grad(1 + k)) result[1 + k] = multiplier.product(grad.t(), x);
      if (with_biases && context->needs_input_grad(1 + count + k))
        result[1 + count + k] = grad.sum(0);
    }
    result.insert(result.end(), 2, Tensor());  // For `count` and `own`.
    return result;
  }
};

}  // namespace

const char* projection_obstacle(const Tensor& x, const Tensor& weight) {
  constexpr int64_t kMostWeightsInCache = 256 * 256;
  if (is_gpu(x.device())) return "its kernel is for the CPU";
  if (const char* obstacle = tiled_product_obstacle(x, weight)) return obstacle;
  if (is_autocast_on(weight.device())) return "its kernel is for float32";
  if (weight.numel() == 0 || x.size(1) != weight.size(1))
    return "the weight is empty or does not fit";
  if (weight.numel() > kMostWeightsInCache) return "the weight is too large to stay in cache";
  return nullptr;
}

variable_list project_together(const Tensor& x, const variable_list& weights,
                               const variable_list& biases, bool own) {
  variable_list inputs{x};
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  inputs.insert(inputs.end(), biases.begin(), biases.end());
  return Projections::apply(at::TensorList(inputs), weights.size(), own);
}

std::vector<Tensor> project_all(const Tensor& x, const std::vector<Tensor>& weights,
                                const std::vector<Tensor>& biases) {
  const bool is_dense = x.layout() == at::kStrided;
  const char* obstacle = is_dense ? nullptr : "its kernel is for dense features";
  for (size_t k = 0; k < weights.size() && obstacle == nullptr; ++k) {
    obstacle = projection_obstacle(x, weights[k]);
    if (obstacle == nullptr && biases[k].defined()) obstacle = tiled_product_obstacle(x, biases[k]);
  }
  if (takes_tiled_product(kGraphProjection, obstacle,
                          /*faster=*/obstacle == nullptr && x.size(0) >= kLeastOwnRows)) {
    variable_list starts;
    if (std::ranges::any_of(biases, &Tensor::defined)) {
      for (size_t k = 0; k < weights.size(); ++k)
        starts.push_back(biases[k].defined() ? biases[k] : x.new_zeros({weights[k].size(0)}));
    }
    return project_together(x, weights, starts, /*own=*/true);
  }
  std::vector<Tensor> outs;
  outs.reserve(weights.size());
  for (size_t k = 0; k < weights.size(); ++k) {
    outs.push_back(is_dense ? mixed_linear(x, weights[k], biases[k])
                            : project_linear(x, weights[k]));
    if (!is_dense && biases[k].defined())
      outs.back() = outs.back().add(biases[k].to(outs.back().scalar_type()));
  }
  return outs;
}

}  // namespace hearth::detail
