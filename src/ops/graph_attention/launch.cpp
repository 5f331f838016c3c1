// Forward and backward of GATv2's and the graph transformer's aggregation, which give the kernels
// dense arrays and scratch memory.
#include <ATen/ops/constant_pad_nd.h>

#include "graph_attention/params.hpp"
#include "ops/gemm.hpp"
#include "ops/graph_attention/attention.hpp"

namespace hearth::detail {
namespace {

namespace on_edges = kernels::graph_attention;

/// The arguments as dense arrays, kept alive for as long as a kernel reads them.
class AttentionProblem {
 public:
  AttentionProblem(const EdgeAttention& call, const on_edges::Kernels& kernels)
      : floats_(call.key.options().dtype(accumulator_type(call.key.scalar_type()))) {
    const at::ScalarType type = call.key.scalar_type();
    const at::ScalarType accumulator = accumulator_type(type);
    problem_ = {.plan = call.graph().for_kernels(),
                .heads = call.key.size(1),
                .channels = call.key.size(2),
                .edge_dim = call.edge_attr.defined() ? call.edge_attr.size(1) : 0,
                .dtype = kernel_type(type),
                .query = hold(call.query, type),
                .key = hold(call.key, type),
                .value = hold(call.value, type),
                .att = hold(call.att, accumulator),
                .edge_attr = hold(call.edge_attr, accumulator),
                .scale = call.scale,
                .negative_slope = call.negative_slope,
                .dropout = dropout_rate(call.argument_check(), call.dropout_p, call.seed)};
    if (problem_.edge_dim > 0) {
      const int64_t padding = problem_.projection_stride() - problem_.width();
      problem_.edge_projection =
          hold(at::constant_pad_nd(call.edge_projection.t(), {0, padding}), accumulator);
    }
    workspace_ = kernels.workspace(problem_);
    problem_.staging = scratch(workspace_.staging);
    record_stream(call.plan);
  }

  [[nodiscard]] const on_edges::Problem& get() const { return problem_; }
  [[nodiscard]] Tensor zero_att_parts() const {
    return new_buffer({workspace_.att_parts, problem_.heads, problem_.channels}, floats_).zero_();
  }

  const void* hold(const Tensor& tensor, at::ScalarType type) {
    return read_pointer(held_.emplace_back(dense(tensor, type)));
  }
  void* scratch(int64_t values) {
    return write_pointer(held_.emplace_back(new_buffer({values}, floats_)));
  }

 private:
  at::TensorOptions floats_;
  std::vector<Tensor> held_;
  on_edges::Problem problem_;
  on_edges::Workspace workspace_;
};

/// The public op gives a call without channels to the composite path.
bool has_channels(const EdgeAttention& call) {
  return call.key.size(1) > 0 && call.key.size(2) > 0;
}

/// The gradients of the edge features and of their projection are products with the gradient of
/// each edge's projected features. That is made for one chunk of the edges at a time.
void add_edge_gradients(const EdgeAttention& call, const KernelLaunch& launch,
                        const on_edges::Problem& p, const on_edges::Backward& b,
                        const Backward<EdgeAttention>& given, EdgeAttention& grads) {
  const bool wants_attr = given.wants(&EdgeAttention::edge_attr);
  const bool wants_projection = given.wants(&EdgeAttention::edge_projection);
  if (p.edge_dim == 0 || !(wants_attr || wants_projection)) return;
  // A CPU's chunk stays in cache. A GPU's is large enough to repay its launches.
  const int64_t chunk_values = call.key.is_cpu() ? 1 << 20 : 1 << 23;
  const int64_t chunk_edges =
      std::max<int64_t>(std::min(chunk_values / p.width(), p.plan.edges), 1);
  const at::ScalarType type = accumulator_type(call.key.scalar_type());
  const Tensor attr = call.edge_attr.to(type);
  const Tensor projection = call.edge_projection.to(type);
  const Gemm gemm =
      Gemm::obstacle(attr) == nullptr && attr.is_cpu() ? Gemm::on_cpu() : Gemm::of_libtorch();
  const Tensor all_ids = call.graph().get(GraphPlan::ByTarget, GraphPlan::EdgeIds);
  const Tensor buffer = new_buffer({chunk_edges, p.width()}, attr.options());
  if (wants_attr) grads.edge_attr = new_buffer(attr.sym_sizes(), attr.options());
  if (wants_projection) grads.edge_projection = projection.new_zeros(projection.sizes());
  for (int64_t first = 0; first < p.plan.edges; first += chunk_edges) {
    const int64_t count = std::min(chunk_edges, p.plan.edges - first);
    const Tensor ids = all_ids.narrow(0, first, count);
    const Tensor features = attr.index_select(0, ids);
    const Tensor rows = buffer.narrow(0, 0, count);
    if (p.is_additive()) gemm.multiply(rows, features, projection.t());
    launch.kernels().graph_attention->edge_gradients(p, b, {first, count, write_pointer(rows)},
                                                     launch.stream());
    if (wants_projection)
      gemm.multiply(grads.edge_projection, rows.t(), features, grads.edge_projection);
    if (!wants_attr) continue;
    gemm.multiply(features, rows, projection);  // They are not needed again.
    grads.edge_attr.index_copy_(0, ids, features);
  }
}

}  // namespace

EdgeAttention::Results EdgeAttention::empty_results(const at::TensorOptions& options) const {
  const c10::SymInt heads = key.sym_size(1);
  const auto accumulators = options.dtype(accumulator_type(key.scalar_type()));
  return {
      .out = new_buffer(query.sym_sizes(), options),
      .attention = with_attention ? new_buffer({graph().edges(), heads}, accumulators) : Tensor(),
      .stats = new_buffer({query.sym_size(0), kernels::graph::kStats, heads}, accumulators)};
}

void EdgeAttention::forward(const KernelLaunch& launch, const Results& results) const {
  if (!has_channels(*this)) return;
  const on_edges::Kernels& table = *launch.kernels().graph_attention;
  AttentionProblem problem(*this, table);
  const on_edges::Problem& p = problem.get();
  const int64_t pieces = p.plan.by_target.pieces;
  table.forward(
      p,
      {.sums = {.out = write_pointer(results.out),
                .stats = write_pointer(results.stats),
                .piece_rows = problem.scratch(pieces * p.width()),
                .piece_stats = problem.scratch(pieces * kernels::graph::kStats * p.heads)},
       .attention = write_pointer(results.attention)},
      launch.stream());
}

EdgeAttention EdgeAttention::backward(const KernelLaunch& launch,
                                      const Backward<EdgeAttention>& given) const {
  if (!has_channels(*this)) return {};
  const on_edges::Kernels& table = *launch.kernels().graph_attention;
  AttentionProblem problem(*this, table);
  const on_edges::Problem& p = problem.get();
  const kernels::graph::Adjacency& by_target = p.plan.by_target;
  const int64_t source_pieces = p.plan.by_source.pieces;
  const at::ScalarType type = key.scalar_type();
  const at::ScalarType accumulator = accumulator_type(type);

  EdgeAttention grads{
      .key = new_buffer(key.sym_sizes(), key.options()),
      .query = new_buffer(query.sym_sizes(), key.options()),
      .value = is_additive() ? Tensor() : new_buffer(key.sym_sizes(), key.options())};
  const Tensor att_parts = is_additive() ? problem.zero_att_parts() : Tensor();
  on_edges::Backward b{
      .grad_out = problem.hold(given.grad.out, type),
      .out = problem.hold(given.saved.out, type),
      .stats = problem.hold(given.saved.stats, accumulator),
      .grad_attention = problem.hold(given.grad.attention, accumulator),
      .attention_delta = {},
      .grad_query = write_pointer(grads.query),
      .grad_key = write_pointer(grads.key),
      .grad_value = write_pointer(grads.value),
      .att_parts = write_pointer(att_parts),
      .edge_terms = problem.scratch(p.plan.edges * on_edges::kEdgeTerms * p.heads),
      .piece_rows = problem.scratch(std::max(by_target.pieces, source_pieces) * p.width()),
      .piece_value_rows = problem.scratch(is_additive() ? 0 : source_pieces * p.width())};
  if (given.grad.attention.defined()) {
    b.attention_delta = {
        .values = problem.hold(given.saved.attention.mul(given.grad.attention), accumulator),
        .positions = by_target.edge_ids,
        .heads = p.heads,
        .sums = problem.scratch(by_target.rows * p.heads),
        .piece_sums = problem.scratch(by_target.pieces * p.heads)};
  }
  table.backward(p, b, launch.stream());
  if (is_additive()) grads.att = att_parts.sum(0);
  add_edge_gradients(*this, launch, p, b, given, grads);
  return grads;
}

}  // namespace hearth::detail
