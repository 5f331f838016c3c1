// The private GAT ops below autograd: they allocate the results and run a kernel.
#include <torch/library.h>

#include "ops/dispatch.hpp"
#include "ops/gat/gat.hpp"

namespace hearth::detail {
namespace {

/// The arguments as dense arrays, kept alive for as long as a kernel reads them.
class DenseProblem {
 public:
  DenseProblem(const GatArguments& a, const GraphPlan& plan)
      : x_(dense(a.x, a.x.scalar_type())),
        score_src_(dense(a.score_src, accumulator_type(x_.scalar_type()))),
        score_dst_(dense(a.score_dst, score_src_.scalar_type())),
        edge_score_(dense(a.edge_score, score_src_.scalar_type())),
        edge_weight_(dense(a.edge_weight, score_src_.scalar_type())),
        problem_{.by_target = plan.adjacency(GraphPlan::ByTarget),
                 .by_source = plan.adjacency(GraphPlan::BySource),
                 .source_positions = plan.source_positions().const_data_ptr<int64_t>(),
                 .edges = plan.source_positions().numel(),
                 .heads = x_.size(1),
                 .channels = x_.size(2),
                 .dtype = kernel_type(x_.scalar_type()),
                 .x = read_pointer(x_),
                 .score_src = read_pointer(score_src_),
                 .score_dst = read_pointer(score_dst_),
                 .edge_score = read_pointer(edge_score_),
                 .edge_weight = read_pointer(edge_weight_),
                 .negative_slope = a.negative_slope,
                 .dropout = dropout_rate({"gat_aggregate", "x", x_}, a.dropout_p, a.seed)} {
    record_stream(a.plan);
  }

  [[nodiscard]] const kernels::gat::Problem& get() const { return problem_; }

  [[nodiscard]] Tensor scratch(int64_t rows, int64_t per_head) const {
    return new_buffer({rows, problem_.heads, per_head}, score_src_.options());
  }

 private:
  Tensor x_;
  Tensor score_src_;
  Tensor score_dst_;
  Tensor edge_score_;
  Tensor edge_weight_;
  kernels::gat::Problem problem_;
};

/// Whether there is anything for a kernel to do. Without channels the attention weights still
/// exist, but the public op gives that case to the composite path.
bool has_elements(const Tensor& x) { return !x.is_meta() && x.size(1) > 0 && x.size(2) > 0; }

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& x, const Tensor& score_src,
                                           const Tensor& score_dst, at::TensorList plan_tensors,
                                           const OptionalTensor& edge_score,
                                           const OptionalTensor& edge_weight, double negative_slope,
                                           double dropout_p, const OptionalTensor& seed,
                                           bool with_attention, int64_t path) {
  const GatArguments arguments{x,
                               score_src,
                               score_dst,
                               plan_tensors,
                               edge_score.value_or(Tensor()),
                               edge_weight.value_or(Tensor()),
                               negative_slope,
                               dropout_p,
                               seed.value_or(Tensor())};
  const GraphPlan plan = arguments.checked_plan();
  const c10::SymInt targets = score_dst.sym_size(0);
  const c10::SymInt heads = x.sym_size(1);
  const auto sums = x.options().dtype(accumulator_type(x.scalar_type()));
  const Tensor out = new_buffer({targets, heads, x.sym_size(2)}, x.options());
  const Tensor attention = new_buffer({with_attention ? plan.edges() : 0, heads}, sums);
  const Tensor stats = new_buffer({targets, 2, heads}, sums);
  if (!has_elements(x)) return {out, attention, stats};

  const KernelLaunch launch(static_cast<Path>(path), x.device());
  const DenseProblem problem(arguments, plan);
  const int64_t pieces = problem.get().by_target.pieces;
  const Tensor piece_rows = problem.scratch(pieces, x.size(2));
  const Tensor piece_stats = problem.scratch(pieces, 2);
  launch.kernels().gat->forward(problem.get(),
                                {.out = write_pointer(out),
                                 .stats = write_pointer(stats),
                                 .attention = with_attention ? write_pointer(attention) : nullptr,
                                 .piece_rows = write_pointer(piece_rows),
                                 .piece_stats = write_pointer(piece_stats)},
                                launch.stream());
  return {out, attention, stats};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_out, const OptionalTensor& grad_attention, const Tensor& out,
    const Tensor& attention, const Tensor& stats, const Tensor& x, const Tensor& score_src,
    const Tensor& score_dst, at::TensorList plan_tensors, const OptionalTensor& edge_score,
    const OptionalTensor& edge_weight, double negative_slope, double dropout_p,
    const OptionalTensor& seed, std::array<bool, 2> edge_grads, int64_t path) {
  const GatArguments arguments{x,
                               score_src,
                               score_dst,
                               plan_tensors,
                               edge_score.value_or(Tensor()),
                               edge_weight.value_or(Tensor()),
                               negative_slope,
                               dropout_p,
                               seed.value_or(Tensor())};
  const GraphPlan plan = arguments.checked_plan();
  const ArgumentCheck check("gat_aggregate's backward", "x", x);
  const c10::SymInt targets = score_dst.sym_size(0);
  const c10::SymInt heads = x.sym_size(1);
  const at::ScalarType type = accumulator_type(x.scalar_type());
  const auto saved = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape,
                         at::ScalarType as) {
    check.placed(name, tensor);
    check.shape(name, tensor, shape, "as in forward");
    return dense(tensor, as);
  };
  const Tensor g = saved("grad_out", grad_out, {targets, heads, x.sym_size(2)}, x.scalar_type());
  const Tensor output = saved("out", out, g.sym_sizes(), x.scalar_type());
  const Tensor statistics = saved("stats", stats, {targets, 2, heads}, type);
  Tensor g_attention;
  Tensor attention_delta;
  if (given(grad_attention)) {
    g_attention = saved("grad_attention", *grad_attention, {plan.edges(), heads}, type);
    attention_delta = saved("attention", attention, {plan.edges(), heads}, type).mul(g_attention);
  }

  const auto sums = x.options().dtype(type);
  const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
  const Tensor grad_src = new_buffer(score_src.sym_sizes(), sums);
  const Tensor grad_dst = new_buffer(score_dst.sym_sizes(), sums);
  const Tensor grad_edge_score = new_buffer({edge_grads[0] ? plan.edges() : 0, heads}, sums);
  const Tensor grad_edge_weight = new_buffer({edge_grads[1] ? plan.edges() : 0, heads}, sums);
  if (has_elements(x)) {
    const KernelLaunch launch(static_cast<Path>(path), x.device());
    const DenseProblem problem(arguments, plan);
    const kernels::gat::Problem& p = problem.get();
    const Tensor records = problem.scratch(p.by_target.rows, 4);
    const Tensor edge_dz = problem.scratch(p.edges, 1);
    const Tensor piece_rows = problem.scratch(p.by_source.pieces, p.channels);
    const Tensor piece_sums = problem.scratch(std::max(p.by_source.pieces, p.by_target.pieces), 1);
    launch.kernels().gat->backward(
        p,
        {.grad_out = read_pointer(g),
         .out = read_pointer(output),
         .stats = read_pointer(statistics),
         .grad_attention = read_pointer(g_attention),
         .attention_delta = read_pointer(attention_delta),
         .grad_x = write_pointer(grad_x),
         .grad_score_src = write_pointer(grad_src),
         .grad_score_dst = write_pointer(grad_dst),
         .grad_edge_score = edge_grads[0] ? write_pointer(grad_edge_score) : nullptr,
         .grad_edge_weight = edge_grads[1] ? write_pointer(grad_edge_weight) : nullptr,
         .records = write_pointer(records),
         .edge_dz = write_pointer(edge_dz),
         .piece_rows = write_pointer(piece_rows),
         .piece_sums = write_pointer(piece_sums)},
        launch.stream());
  }
  return {grad_x, grad_src, grad_dst, grad_edge_score, grad_edge_weight.sum(1)};
}

static_assert(std::is_same_v<decltype(forward), GatForward>);
static_assert(std::is_same_v<decltype(backward), GatBackward>);

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "_gat_forward(Tensor x, Tensor score_src, Tensor score_dst, Tensor[] plan, "
      "Tensor? edge_score, Tensor? edge_weight, float negative_slope, float dropout_p, "
      "Tensor? seed, bool with_attention, int path) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_gat_backward(Tensor grad_out, Tensor? grad_attention, Tensor out, Tensor attention, "
      "Tensor stats, Tensor x, Tensor score_src, Tensor score_dst, Tensor[] plan, "
      "Tensor? edge_score, Tensor? edge_weight, float negative_slope, float dropout_p, "
      "Tensor? seed, bool[2] edge_grads, int path) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  for (const c10::DispatchKey key : kKernelKeys) {
    m.impl("_gat_forward", torch::dispatch(key, TORCH_FN(forward)));
    m.impl("_gat_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace hearth::detail
