// GAT aggregation's forward and backward, which give the kernels dense arrays and scratch memory.
#include "ops/gat/gat.hpp"

namespace hearth::detail {
namespace {

/// The arguments as dense arrays, kept alive for as long as a kernel reads them.
class DenseProblem {
 public:
  DenseProblem(const Gat& call, const GraphPlan& plan)
      : x_(dense(call.x, call.x.scalar_type())),
        score_src_(dense(call.score_src, accumulator_type(x_.scalar_type()))),
        score_dst_(dense(call.score_dst, score_src_.scalar_type())),
        edge_score_(dense(call.edge_score, score_src_.scalar_type())),
        edge_weight_(dense(call.edge_weight, score_src_.scalar_type())),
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
                 .negative_slope = call.negative_slope,
                 .dropout = dropout_rate({"gat_aggregate", "x", x_}, call.dropout_p, call.seed)} {
    record_stream(call.plan);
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

/// Without channels the attention weights still exist, but the public op gives that case to the
/// composite path.
bool has_channels(const Gat& call) { return call.x.size(1) > 0 && call.x.size(2) > 0; }

}  // namespace

Gat::Results Gat::empty_results(const at::TensorOptions& options) const {
  const c10::SymInt targets = score_dst.sym_size(0);
  const c10::SymInt heads = x.sym_size(1);
  const auto accumulators = options.dtype(accumulator_type(x.scalar_type()));
  return {
      .out = new_buffer({targets, heads, x.sym_size(2)}, options),
      .attention = with_attention ? new_buffer({graph().edges(), heads}, accumulators) : Tensor(),
      .stats = new_buffer({targets, kernels::gat::kStats, heads}, accumulators)};
}

void Gat::forward(const KernelLaunch& launch, const Results& results) const {
  if (!has_channels(*this)) return;
  const DenseProblem problem(*this, graph());
  const int64_t pieces = problem.get().by_target.pieces;
  const Tensor piece_rows = problem.scratch(pieces, x.size(2));
  const Tensor piece_stats = problem.scratch(pieces, kernels::gat::kStats);
  launch.kernels().gat->forward(problem.get(),
                                {.out = write_pointer(results.out),
                                 .stats = write_pointer(results.stats),
                                 .attention = write_pointer(results.attention),
                                 .piece_rows = write_pointer(piece_rows),
                                 .piece_stats = write_pointer(piece_stats)},
                                launch.stream());
}

Gat Gat::backward(const KernelLaunch& launch, const Backward<Gat>& given) const {
  if (!has_channels(*this)) return {};
  const DenseProblem problem(*this, graph());
  const kernels::gat::Problem& p = problem.get();
  const at::ScalarType accumulator = accumulator_type(x.scalar_type());
  const Tensor grad_out = dense(given.grad.out, x.scalar_type());
  const Tensor out = dense(given.saved.out, x.scalar_type());
  const Tensor stats = dense(given.saved.stats, accumulator);
  const Tensor grad_attention = dense(given.grad.attention, accumulator);
  const Tensor attention_delta = grad_attention.defined()
                                     ? dense(given.saved.attention, accumulator).mul(grad_attention)
                                     : Tensor();

  const auto per_head = [&](int64_t rows) {
    return new_buffer({rows, p.heads}, x.options().dtype(accumulator));
  };
  Gat grads{.x = new_buffer(x.sym_sizes(), x.options()),
            .score_src = per_head(p.by_source.rows),
            .score_dst = per_head(p.by_target.rows),
            .edge_score = given.wants(&Gat::edge_score) ? per_head(p.edges) : Tensor()};
  const Tensor grad_weight_per_head = given.wants(&Gat::edge_weight) ? per_head(p.edges) : Tensor();
  const Tensor records = problem.scratch(p.by_target.rows, kernels::gat::kRecordFields);
  const Tensor edge_dz = problem.scratch(p.edges, 1);
  const Tensor piece_rows = problem.scratch(p.by_source.pieces, p.channels);
  const Tensor piece_sums = problem.scratch(std::max(p.by_source.pieces, p.by_target.pieces), 1);
  const int64_t parts = launch.path() == Path::CpuKernel ? kernels::gat::scatter_parts(p) : 0;
  const Tensor part_sums = parts > 0 ? problem.scratch(parts * p.by_target.rows, 1) : Tensor();
  launch.kernels().gat->backward(p,
                                 {.grad_out = read_pointer(grad_out),
                                  .out = read_pointer(out),
                                  .stats = read_pointer(stats),
                                  .grad_attention = read_pointer(grad_attention),
                                  .attention_delta = read_pointer(attention_delta),
                                  .grad_x = write_pointer(grads.x),
                                  .grad_score_src = write_pointer(grads.score_src),
                                  .grad_score_dst = write_pointer(grads.score_dst),
                                  .grad_edge_score = write_pointer(grads.edge_score),
                                  .grad_edge_weight = write_pointer(grad_weight_per_head),
                                  .records = write_pointer(records),
                                  .edge_dz = write_pointer(edge_dz),
                                  .piece_rows = write_pointer(piece_rows),
                                  .piece_sums = write_pointer(piece_sums),
                                  .part_sums = write_pointer(part_sums)},
                                 launch.stream());
  if (grad_weight_per_head.defined())
    grads.edge_weight = grad_weight_per_head.sum(1).view(edge_weight.sizes());
  return grads;
}

}  // namespace hearth::detail
