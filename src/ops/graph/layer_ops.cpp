// The dense half of the graph layers as private ops, for the Python package's patched layers.
#include <hearth/ops/detail/gat_projection.hpp>

#include "ops/skeleton/op.hpp"

namespace hearth::detail {
namespace {

std::vector<Tensor> project_all_op(const Tensor& x, at::TensorList weights,
                                   const c10::List<OptionalTensor>& biases) {
  TORCH_CHECK(biases.size() == weights.size(), "_project_all: each weight needs a bias or None");
  std::vector<Tensor> starts;
  for (const OptionalTensor& bias : biases.vec()) starts.push_back(or_undefined(bias));
  return project_all(x, weights.vec(), starts);
}

/// The features, the sources' scores, and with `att_dst` the targets'.
std::vector<Tensor> gat_project_op(const Tensor& x, const Tensor& weight, const Tensor& att_src,
                                   const OptionalTensor& att_dst) {
  const auto [features, score_src, score_dst] =
      gat_project(x, weight, att_src, or_undefined(att_dst));
  if (score_dst.defined()) return {features, score_src, score_dst};
  return {features, score_src};
}

Tensor finish_op(const Tensor& out, const OptionalTensor& residual, const OptionalTensor& bias) {
  return gat_finish(out, or_undefined(residual), or_undefined(bias));
}

const PublicOp kProjectAllOp(
    "_project_all(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]", project_all_op);
const PublicOp kGatProjectOp(
    "_gat_project(Tensor x, Tensor weight, Tensor att_src, Tensor? att_dst) -> Tensor[]",
    gat_project_op);
const PublicOp kProjectScoresOp(
    "_project_scores(Tensor x, Tensor weight, Tensor attention) -> Tensor", project_scores);
const PublicOp kFinishOp("_finish_layer(Tensor out, Tensor? residual, Tensor? bias) -> Tensor",
                         finish_op);

}  // namespace
}  // namespace hearth::detail
