// A layer's attention scores from its projected features, in one launch on a GPU.
#include <torch/library.h>

#include "ops/autograd.hpp"
#include "ops/first_use.hpp"
#include "ops/gat/gat.hpp"

namespace hearth::detail {
namespace {

void check_scores(const Tensor& x, const Tensor& att_src, const OptionalTensor& att_dst) {
  const ArgumentCheck check("GATConv", "the projected x", x);
  check.rank("the projected x", x, 3, "[nodes, heads, channels]");
  for (const auto& [name, vector] :
       {std::pair{"att_src", att_src}, {"att_dst", att_dst.value_or(Tensor())}}) {
    if (!vector.defined()) continue;
    check.placed(name, vector);
    check.shape(name, vector, {1, x.sym_size(1), x.sym_size(2)}, "one vector per head");
  }
}

Tensor plain_scores(const Tensor& x, const Tensor& vector) {
  if (!vector.defined()) return {};
  const at::ScalarType type = accumulator_type(x.scalar_type());
  return x.to(type).mul(vector.to(type)).sum(2);
}

/// The operands as dense arrays, kept alive for as long as a kernel reads them.
class DenseScores {
 public:
  DenseScores(const Tensor& x, const Tensor& att_src, const OptionalTensor& att_dst, int64_t path)
      : launch_(static_cast<Path>(path), x.device()),
        x_(dense(x, x.scalar_type())),
        att_src_(dense(att_src, at::kFloat)),
        att_dst_(dense(att_dst, at::kFloat)) {
    TORCH_CHECK(static_cast<Path>(path) == Path::GpuKernel,
                "GATConv: the scores' kernel needs the gpu path");
  }

  void forward(const Tensor& score_src, const Tensor& score_dst) const {
    kernels::gat::Scores p = describe();
    p.side[0].score = write_pointer(score_src);
    p.side[1].score = write_pointer(score_dst);
    launch_.kernels().gat->scores_forward(p, launch_.stream());
  }

  void backward(const Tensor& grad_src, const Tensor& grad_dst, const Tensor& grad_x,
                const Tensor& vector_parts) const {
    kernels::gat::Scores p = describe();
    p.side[0].grad_score = read_pointer(grad_src);
    p.side[1].grad_score = read_pointer(grad_dst);
    p.grad_x = write_pointer(grad_x);
    p.vector_parts = write_pointer(vector_parts);
    launch_.kernels().gat->scores_backward(p, launch_.stream());
  }

 private:
  [[nodiscard]] kernels::gat::Scores describe() const {
    return {.dtype = kernel_type(x_.scalar_type()),
            .nodes = x_.size(0),
            .heads = x_.size(1),
            .channels = x_.size(2),
            .sides = att_dst_.defined() ? 2 : 1,
            .side = {{.vector = read_pointer(att_src_)}, {.vector = read_pointer(att_dst_)}},
            .x = read_pointer(x_)};
  }

  KernelLaunch launch_;
  Tensor x_;
  Tensor att_src_;
  Tensor att_dst_;
};

/// The second score is empty without `att_dst`.
std::tuple<Tensor, Tensor> scores_forward(const Tensor& x, const Tensor& att_src,
                                          const OptionalTensor& att_dst, int64_t path) {
  check_scores(x, att_src, att_dst);
  const auto floats = x.options().dtype(at::kFloat);
  const Tensor score_src = new_buffer({x.sym_size(0), x.sym_size(1)}, floats);
  const Tensor score_dst = new_buffer({given(att_dst) ? x.sym_size(0) : 0, x.sym_size(1)}, floats);
  if (holds_data(x) && x.numel() > 0)
    DenseScores(x, att_src, att_dst, path).forward(score_src, score_dst);
  return {score_src, score_dst};
}

/// The gradient of `x`, and those of the vectors as [1 or 2, H, C].
std::tuple<Tensor, Tensor> scores_backward(const Tensor& grad_src, const Tensor& grad_dst,
                                           const Tensor& x, const Tensor& att_src,
                                           const OptionalTensor& att_dst, int64_t path) {
  check_scores(x, att_src, att_dst);
  const ArgumentCheck check("GATConv's backward", "the projected x", x);
  const c10::SymInt nodes = x.sym_size(0);
  const c10::SymInt heads = x.sym_size(1);
  const auto checked = [&](const char* name, const Tensor& grad, const c10::SymInt& rows) {
    check.placed(name, grad);
    check.shape(name, grad, {rows, heads}, "as in forward");
    return dense(grad, at::kFloat);
  };
  const Tensor g_src = checked("grad_src", grad_src, nodes);
  const Tensor g_dst = checked("grad_dst", grad_dst, given(att_dst) ? nodes : 0);
  const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
  const c10::SymInt runs = (nodes + (kernels::gat::kScoreRows - 1)) / kernels::gat::kScoreRows;
  const Tensor parts =
      new_buffer({runs, given(att_dst) ? 2 : 1, heads, x.sym_size(2)}, g_src.options());
  if (holds_data(x) && x.numel() > 0)
    DenseScores(x, att_src, att_dst, path).backward(g_src, g_dst, grad_x, parts);
  return {grad_x, parts.sum(0)};
}

class ScoresFunction : public torch::autograd::Function<ScoresFunction> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& att_src,
                               const OptionalTensor& att_dst, int64_t path) {
    static const auto op = find_op<decltype(scores_forward)>("hearth::_gat_scores_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [score_src, score_dst] = op.call(x, att_src, att_dst, path);
    context->save_for_backward({x, att_src, att_dst.value_or(Tensor())});
    context->saved_data["path"] = path;
    return {score_src, score_dst};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_op<decltype(scores_backward)>("hearth::_gat_scores_backward");
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Tensor& att_src = saved[1];
    const Tensor& att_dst = saved[2];
    if (at::GradMode::is_enabled()) {
      variable_list result = differentiable_gradients(
          saved, {grads[0], att_dst.defined() ? grads[1] : Tensor()}, [](const variable_list& in) {
            return variable_list{plain_scores(in[0], in[1]), plain_scores(in[0], in[2])};
          });
      result.emplace_back();  // for the path
      return result;
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [grad_x, vectors] = op.call(grads[0], grads[1], x, att_src, if_defined(att_dst),
                                           context->saved_data["path"].toInt());
    return {grad_x, vectors.narrow(0, 0, 1), att_dst.defined() ? vectors.narrow(0, 1, 1) : Tensor(),
            Tensor()};
  }
};

std::tuple<Tensor, Tensor> scores_with_autograd(const Tensor& x, const Tensor& att_src,
                                                const OptionalTensor& att_dst, int64_t path) {
  const variable_list results = ScoresFunction::apply(x, att_src, att_dst, path);
  return {results[0], results[1]};
}

std::tuple<Tensor, Tensor> scores_on(Path path, const Tensor& x, const Tensor& att_src,
                                     const Tensor& att_dst) {
  static const auto op = find_op<decltype(scores_forward)>("hearth::_gat_scores_forward");
  if (path != Path::GpuKernel) return {plain_scores(x, att_src), plain_scores(x, att_dst)};
  const auto [score_src, score_dst] =
      op.call(x, att_src, if_defined(att_dst), static_cast<int64_t>(path));
  return {score_src, att_dst.defined() ? score_dst : Tensor()};
}

/// With the caller's choice of whole packs or single elements, and more nodes than one partial sum.
Trial scores_trial(const Tensor& x) {
  if (!holds_data(x)) return {};
  const int64_t channels = x.size(2) * x.element_size() % 16 == 0 ? 24 : 67;
  return {static_cast<int>(channels),
          [channels, dtype = x.scalar_type()](Path path, c10::Device device) {
            TrialData data(path, device, dtype);
            const std::array in{data.input({kernels::gat::kScoreRows + 3, 3, channels}),
                                data.input({1, 3, channels}), data.input({1, 3, channels})};
            const auto [score_src, score_dst] = scores_on(path, in[0], in[1], in[2]);
            return data.results({score_src, score_dst});
          }};
}

}  // namespace

std::tuple<Tensor, Tensor> head_scores(const Tensor& x, const Tensor& att_src,
                                       const Tensor& att_dst) {
  const NoAutocast no_autocast;
  check_scores(x, att_src, att_dst);
  return scores_on(choose_path("gat_scores", x, scores_trial(x)), x, att_src, att_dst);
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "_gat_scores_forward(Tensor x, Tensor att_src, Tensor? att_dst, int path) -> (Tensor, "
      "Tensor)");
  m.def(
      "_gat_scores_backward(Tensor grad_src, Tensor grad_dst, Tensor x, Tensor att_src, "
      "Tensor? att_dst, int path) -> (Tensor, Tensor)");
  m.impl("_gat_scores_forward",
         torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(scores_with_autograd)));
  for (const c10::DispatchKey key : kKernelKeys) {
    m.impl("_gat_scores_forward", torch::dispatch(key, TORCH_FN(scores_forward)));
    m.impl("_gat_scores_backward", torch::dispatch(key, TORCH_FN(scores_backward)));
  }
}

}  // namespace hearth::detail
