// The sum, mean and maximum over neighbours. skeleton/op.hpp says what the ops' members are for.
#include "ops/graph/aggregate.hpp"

#include "aggregate/params.hpp"
#include "ops/graph/composite.hpp"
#include "ops/graph/trial.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kNeighborAggregate("neighbor_aggregate");
constexpr std::array<std::string_view, 3> kReduceNames{"sum", "mean", "max"};

ArgumentCheck check_of(const Tensor& x) { return {kNeighborAggregate.text(), "x", x}; }

GraphPlan checked_plan(const Tensor& x, const std::vector<Tensor>& plan) {
  const ArgumentCheck check = check_of(x);
  const GraphPlan graph(check, plan);
  check.rank("x", x, 2, "[sources, channels]");
  check.shape("x", x, {graph.rows(GraphPlan::BySource), x.sym_size(1)},
              "one row per source node of the graph");
  return graph;
}

std::string width_obstacle(const Tensor& x) {
  if (holds_data(x) && x.size(1) > std::numeric_limits<int32_t>::max())
    return "x has 2^31 or more values for each node";
  return {};
}

/// The arguments of a pass over one side of the graph, kept alive while a kernel reads them.
class Traversal {
 public:
  Traversal(const GraphPlan& plan, GraphPlan::Side side, const Tensor& features, const Tensor& out)
      : features_(dense(features, out.scalar_type())),
        rows_{.adjacency = plan.adjacency(side),
              .edges = plan.source_positions().numel(),
              .width = out.size(1),
              .dtype = kernel_type(out.scalar_type()),
              .features = read_pointer(features_),
              .out = write_pointer(out)},
        piece_rows_(for_pieces()) {
    rows_.piece_rows = write_pointer(piece_rows_);
    record_stream(plan.tensors());
  }

  [[nodiscard]] const kernels::aggregate::Rows& rows() const { return rows_; }
  [[nodiscard]] Tensor for_pieces() const {
    return new_buffer({rows_.adjacency.pieces, rows_.width},
                      features_.options().dtype(accumulator_type(features_.scalar_type())));
  }

 private:
  Tensor features_;
  kernels::aggregate::Rows rows_;
  Tensor piece_rows_;
};

struct NeighborSum {
  Tensor x = {};
  Tensor edge_weight = {};
  Tensor source_scale = {};  ///< The public op applies a scale itself if that needs a gradient.
  Tensor target_scale = {};
  std::vector<Tensor> plan = {};

  struct Results {
    Tensor out = {};
  };

  static Signature<NeighborSum> signature() {
    return {.name = "neighbor_sum",
            .inputs = {{"x", &NeighborSum::x},
                       {"edge_weight", &NeighborSum::edge_weight},
                       {"source_scale", &NeighborSum::source_scale},
                       {"target_scale", &NeighborSum::target_scale}},
            .attributes = {{"plan", &NeighborSum::plan}},
            .results = {{"out", &Results::out}}};
  }

  /// `x` keeps its type, since a hub's sum could overflow float16.
  void autocast() {
    for (Tensor* factors : {&edge_weight, &source_scale, &target_scale})
      *factors = to_float(*factors);
  }

  void check() const {
    const ArgumentCheck check = check_of(x);
    const GraphPlan graph = checked_plan(x, plan);
    if (edge_weight.defined()) {
      check.same_or_accumulator_type("edge_weight", edge_weight);
      check_weight_shape(check.op(), edge_weight, graph.edges());
    }
    const auto check_scale = [&](const char* name, const Tensor& scale, GraphPlan::Side side) {
      if (!scale.defined()) return;
      check.same_or_accumulator_type(name, scale);
      check.shape(name, scale, {graph.rows(side)}, "one value per node");
    };
    check_scale("source_scale", source_scale, GraphPlan::BySource);
    check_scale("target_scale", target_scale, GraphPlan::ByTarget);
  }

  [[nodiscard]] std::string obstacle() const { return width_obstacle(x); }

  [[nodiscard]] Results composite() const {
    const EdgeList edges(checked_plan(x, plan), accumulator_type(x.scalar_type()));
    Tensor messages = edges.of_sources(x);
    if (edge_weight.defined())
      messages = messages.mul(edges.of_edges(edge_weight.flatten()).unsqueeze(1));
    if (source_scale.defined())
      messages = messages.mul(edges.of_sources(source_scale).unsqueeze(1));
    const Tensor sums = edges.sum_by_target(messages);
    return {
        (target_scale.defined() ? sums.mul(target_scale.unsqueeze(1)) : sums).to(x.scalar_type())};
  }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    return {new_buffer({checked_plan(x, plan).rows(GraphPlan::ByTarget), x.sym_size(1)}, options)};
  }

  static Families families() { return {Family::aggregate}; }

  /// The factors as dense arrays of the accumulator type.
  [[nodiscard]] NeighborSum with_dense_factors() const {
    const at::ScalarType type = accumulator_type(x.scalar_type());
    return {x, dense(edge_weight, type), dense(source_scale, type), dense(target_scale, type),
            plan};
  }

  [[nodiscard]] kernels::aggregate::Factors factors(GraphPlan::Side side) const {
    const bool by_target = side == GraphPlan::ByTarget;
    return {.of_edge = read_pointer(edge_weight),
            .of_neighbor = read_pointer(by_target ? source_scale : target_scale),
            .of_row = read_pointer(by_target ? target_scale : source_scale)};
  }

  void forward(const KernelLaunch& launch, const Results& results) const {
    if (x.size(1) == 0) return;
    const NeighborSum call = with_dense_factors();
    const Traversal pass(checked_plan(x, plan), GraphPlan::ByTarget, x, results.out);
    launch.kernels().aggregate->sum(pass.rows(), call.factors(GraphPlan::ByTarget),
                                    launch.stream());
  }

  [[nodiscard]] NeighborSum backward(const KernelLaunch& launch,
                                     const Backward<NeighborSum>& given) const {
    TORCH_CHECK(
        !given.wants(&NeighborSum::source_scale) && !given.wants(&NeighborSum::target_scale),
        "_neighbor_sum_backward: the scales have no gradient here; call neighbor_aggregate");
    if (x.size(1) == 0) return {};
    const NeighborSum call = with_dense_factors();
    const GraphPlan graph = checked_plan(x, plan);
    const Tensor grad_out = dense(given.grad.out, x.scalar_type());
    NeighborSum grads;
    if (given.wants(&NeighborSum::x)) {
      grads.x = new_buffer(x.sym_sizes(), x.options());
      const Traversal pass(graph, GraphPlan::BySource, grad_out, grads.x);
      launch.kernels().aggregate->sum(pass.rows(), call.factors(GraphPlan::BySource),
                                      launch.stream());
    }
    if (given.wants(&NeighborSum::edge_weight)) {
      const Tensor features = dense(x, x.scalar_type());
      grads.edge_weight = new_buffer(edge_weight.sym_sizes(), call.edge_weight.options());
      record_stream(plan);
      launch.kernels().aggregate->edge_dots({.plan = graph.for_kernels(),
                                             .width = x.size(1),
                                             .dtype = kernel_type(x.scalar_type()),
                                             .x = read_pointer(features),
                                             .grad_out = read_pointer(grad_out),
                                             .factors = call.factors(GraphPlan::ByTarget),
                                             .dots = write_pointer(grads.edge_weight)},
                                            launch.stream());
    }
    return grads;
  }

  [[nodiscard]] TrialCall<NeighborSum> trial() const {
    const int64_t channels = trial_channels(x.size(1), values_per_load(x, x.size(1)));
    return {{channels, static_cast<int64_t>(Aggregation::Sum)}, [channels](TrialData& data) {
              // Multiples of a half, which are the same in every type.
              const auto scales = [&](int64_t nodes) {
                return data.integers(4, {nodes}).add(1).mul(0.5).to(at::kFloat);
              };
              return NeighborSum{.x = data.input({TrialGraph::kSources, channels}),
                                 .edge_weight = data.input({TrialGraph::kEdges}),
                                 .source_scale = scales(TrialGraph::kSources),
                                 .target_scale = scales(TrialGraph::kTargets),
                                 .plan = TrialGraph::plan(data)};
            }};
  }
};

struct NeighborMax {
  Tensor x = {};
  std::vector<Tensor> plan = {};

  struct Results {
    Tensor out = {};
    Tensor ties = {};  ///< How many edges reach each maximum.
  };

  static Signature<NeighborMax> signature() {
    return {.name = "neighbor_max",
            .inputs = {{"x", &NeighborMax::x}},
            .attributes = {{"plan", &NeighborMax::plan}},
            .results = {{"out", &Results::out, Gradient::Always, Saved::Yes},
                        {"ties", &Results::ties, Gradient::None, Saved::Yes}}};
  }

  static void autocast() {}
  void check() const { checked_plan(x, plan); }
  [[nodiscard]] std::string obstacle() const { return width_obstacle(x); }

  [[nodiscard]] Results composite() const {
    const GraphPlan graph = checked_plan(x, plan);
    const EdgeList edges(graph, accumulator_type(x.scalar_type()));
    const Tensor maxima =
        edges.max_by_target(edges.of_sources(x), -std::numeric_limits<double>::infinity());
    return {.out =
                maxima.masked_fill(graph.in_degrees().eq(0).unsqueeze(1), 0).to(x.scalar_type())};
  }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    const std::array shape{checked_plan(x, plan).rows(GraphPlan::ByTarget), x.sym_size(1)};
    return {new_buffer(shape, options),
            new_buffer(shape, options.dtype(accumulator_type(x.scalar_type())))};
  }

  static Families families() { return {Family::aggregate}; }

  void forward(const KernelLaunch& launch, const Results& results) const {
    if (x.size(1) == 0) return;
    const Traversal pass(checked_plan(x, plan), GraphPlan::ByTarget, x, results.out);
    const Tensor piece_ties = pass.for_pieces();
    launch.kernels().aggregate->max(
        pass.rows(), {write_pointer(results.ties), write_pointer(piece_ties)}, launch.stream());
  }

  [[nodiscard]] NeighborMax backward(const KernelLaunch& launch,
                                     const Backward<NeighborMax>& given) const {
    if (x.size(1) == 0) return {};
    const at::ScalarType type = accumulator_type(x.scalar_type());
    const Tensor features = dense(x, x.scalar_type());
    const Tensor shares = dense(given.grad.out.div(given.saved.ties), type);
    const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
    const Traversal pass(checked_plan(x, plan), GraphPlan::BySource, given.saved.out, grad_x);
    launch.kernels().aggregate->max_backward(
        pass.rows(), {read_pointer(features), read_pointer(shares)}, launch.stream());
    return {.x = grad_x};
  }

  [[nodiscard]] TrialCall<NeighborMax> trial() const {
    const int64_t channels = trial_channels(x.size(1), values_per_load(x, x.size(1)));
    return {{channels, static_cast<int64_t>(Aggregation::Max)}, [channels](TrialData& data) {
              return NeighborMax{data.input({TrialGraph::kSources, channels}),
                                 TrialGraph::plan(data)};
            }};
  }
};

Tensor run_neighbor_sum(NeighborSum given, bool mean) {
  NeighborSum call = prepared(std::move(given));
  const at::ScalarType type = call.x.scalar_type();
  if (mean) {
    const Tensor counts =
        checked_plan(call.x, call.plan).in_degrees().clamp_min(1).to(accumulator_type(type));
    call.target_scale =
        call.target_scale.defined() ? call.target_scale.div(counts) : counts.reciprocal();
  }
  // A scale that needs a gradient is left to autograd, which needs no pass over the edges for it.
  if (needs_grad(call.source_scale))
    call.x = call.x.mul(std::exchange(call.source_scale, {}).unsqueeze(1));
  const Tensor last_scale =
      needs_grad(call.target_scale) ? std::exchange(call.target_scale, {}) : Tensor();
  if (last_scale.defined()) call.x = call.x.to(accumulator_type(type));
  const Tensor sums = run_on(path_for(kNeighborAggregate, call), call).out;
  return (last_scale.defined() ? sums.mul(last_scale.unsqueeze(1)) : sums).to(type);
}

Tensor run_neighbor_aggregate(const Tensor& x, at::TensorList plan, std::string_view reduce_name,
                              const OptionalTensor& edge_weight, const OptionalTensor& source_scale,
                              const OptionalTensor& target_scale) {
  const auto reduce =
      static_cast<Aggregation>(index_in(kReduceNames, "neighbor_aggregate: reduce", reduce_name));
  if (reduce != Aggregation::Max) {
    return run_neighbor_sum({x, or_undefined(edge_weight), or_undefined(source_scale),
                             or_undefined(target_scale), plan.vec()},
                            reduce == Aggregation::Mean);
  }
  TORCH_CHECK(!given(edge_weight) && !given(source_scale) && !given(target_scale),
              "neighbor_aggregate: a maximum takes no edge_weight and no scales");
  return run_op(kNeighborAggregate, NeighborMax{x, plan.vec()}).out;
}

const PrivateOps<NeighborSum> kNeighborSumOps;
const PrivateOps<NeighborMax> kNeighborMaxOps;
const PublicOp kNeighborAggregateOp(
    "neighbor_aggregate(Tensor x, Tensor[] plan, str reduce=\"sum\", Tensor? edge_weight=None, "
    "Tensor? source_scale=None, Tensor? target_scale=None) -> Tensor",
    run_neighbor_aggregate);

}  // namespace

Tensor aggregate_planned(const Tensor& x, at::TensorList plan,
                         const NeighborAggregateOptions& options) {
  return kNeighborAggregateOp(x, plan, kReduceNames.at(static_cast<size_t>(options.reduce)),
                              if_defined(options.edge_weight), if_defined(options.source_scale),
                              if_defined(options.target_scale));
}

}  // namespace detail

at::Tensor neighbor_aggregate(const at::Tensor& x, const Graph& graph,
                              const NeighborAggregateOptions& options) {
  return detail::aggregate_planned(x, graph.plan(), options);
}

}  // namespace hearth
