#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <hearth/ops/graph.hpp>

#include "ops/cached.hpp"
#include "ops/graph/access.hpp"
#include "ops/graph/plan.hpp"
#include "ops/support.hpp"

namespace hearth {

namespace detail {

enum class GraphKind : uint8_t { Plain, Bipartite, Block };

/// The in-degrees of a sampled block's sources in the whole graph. Few layers need them, so they
/// are looked up only then.
struct WholeDegrees {
  enum Row : uint8_t { AsGiven, WithSelfLoops };

  at::Tensor table = {};  ///< [2, nodes]. Undefined for any other graph.
  at::Tensor nodes = {};  ///< Each source's column. Undefined if they are in order.
  Row row = AsGiven;

  [[nodiscard]] at::Tensor of_sources() const {
    return nodes.defined() ? table.index_select(1, nodes) : table;
  }
};

}  // namespace detail

namespace {

using Kind = detail::GraphKind;
using detail::WholeDegrees;

at::Tensor copy_of(const at::Tensor& edge_index, c10::Device device) {
  const c10::InferenceMode usable_in_training(false);
  return edge_index.to(device, at::kLong, /*non_blocking=*/false, /*copy=*/true,
                       at::MemoryFormat::Contiguous);
}

}  // namespace

struct Graph::State {
  State(at::Tensor edges, int64_t num_src, int64_t num_dst, Kind kind,
        const std::optional<detail::EdgeCensus>& census, WholeDegrees whole_degrees = {})
      : edges(std::move(edges)),
        whole_degrees(std::move(whole_degrees)),
        num_src(num_src),
        num_dst(num_dst),
        kind(kind),
        census(census) {}

  /// Checks and copies a caller's edges. It returns `known` itself if that holds the same ones.
  static std::shared_ptr<State> make(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst,
                                     Kind kind, const std::shared_ptr<State>& known = {}) {
    detail::check_edge_layout("Graph", edge_index, num_src, num_dst);
    const c10::Device device = edge_index.device();
    const bool comparable =
        known && known->edges.device() == device && known->edges.sizes() == edge_index.sizes();
    if (detail::is_host(device)) {
      if (comparable && known->edges.equal(edge_index.to(at::kLong))) return known;
      detail::check_edge_values("Graph", edge_index, num_src, num_dst);
      return std::make_shared<State>(copy_of(edge_index, device), num_src, num_dst, kind,
                                     std::nullopt);
    }
    const at::Tensor edges = copy_of(edge_index, device);
    const detail::EdgeCensus census = detail::take_census(
        "Graph", edges, num_src, num_dst, comparable ? known->read_edges() : at::Tensor());
    if (census.same_as_known) return known;
    return std::make_shared<State>(edges, num_src, num_dst, kind, census);
  }

  /// The edges, for the current stream to read.
  [[nodiscard]] const at::Tensor& read_edges() const {
    made.join();
    detail::record_stream(edges);
    return edges;
  }

  /// The positions of the edges that are not loops. Undefined where that is all of them.
  const at::Tensor& non_loops() {
    const at::Tensor& kept = cached_non_loops.get(edges.device(), [&] {
      if (census && census->loops == 0) return at::Tensor();
      const at::Tensor is_not_loop = read_edges()[0].ne(edges[1]);
      const int64_t count =
          census ? edges.size(1) - census->loops : is_not_loop.sum().item<int64_t>();
      return count == edges.size(1) ? at::Tensor() : detail::true_positions(is_not_loop, count);
    });
    detail::record_stream(kept);
    return kept;
  }

  /// A copy on `device`. A block's plans go with it, since a loader makes those ahead of time.
  std::shared_ptr<State> to(c10::Device device) {
    const c10::InferenceMode usable_in_training(false);
    const bool is_block = kind == Kind::Block;
    const std::vector<at::Tensor>* own_plan = is_block ? plan.find() : nullptr;
    const Graph* with_loops = is_block ? looped.find() : nullptr;
    // With a plan to take along, the census would serve only to plan what may never be needed.
    std::optional<detail::EdgeCensus> counts = census;
    if (!counts && own_plan == nullptr && with_loops == nullptr)
      counts = detail::take_census("Graph", edges, num_src, num_dst);
    const at::Tensor moved_edges = copy_of(read_edges(), device);
    WholeDegrees degrees{.row = whole_degrees.row};
    if (whole_degrees.table.defined()) degrees.table = whole_degrees.of_sources().to(device);
    auto moved = std::make_shared<State>(moved_edges, num_src, num_dst, kind, counts, degrees);
    if (own_plan != nullptr) {
      moved->plan.get(device, [&] {
        std::vector<at::Tensor> tensors = *own_plan;
        for (at::Tensor& tensor : tensors) tensor = tensor.to(device);
        return tensors;
      });
    }
    if (with_loops != nullptr) {
      moved->looped.get(device, [&] { return with_loops->to(device); });
      moved->cached_non_loops.get(device, [&] {
        const at::Tensor& kept = non_loops();
        return kept.defined() ? kept.to(device) : kept;
      });
    }
    return moved;
  }

  const at::Tensor edges;
  const WholeDegrees whole_degrees;
  const detail::StreamMark made{edges.device()};
  const int64_t num_src;
  const int64_t num_dst;
  const Kind kind;
  const std::optional<detail::EdgeCensus> census;  ///< Only for a graph that has been on a GPU.
  detail::Cached<at::Tensor> cached_non_loops;
  detail::Cached<at::Tensor> degree_table;  ///< For the blocks that are sampled from this graph.
  detail::Cached<Graph> looped;
  detail::Cached<std::vector<at::Tensor>> plan;
};

Graph::Graph(const at::Tensor& edge_index, int64_t num_nodes)
    : state_(State::make(edge_index, num_nodes, num_nodes, Kind::Plain)) {}

Graph::Graph(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst)
    : state_(State::make(edge_index, num_src, num_dst, Kind::Bipartite)) {}

Graph Graph::block(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst) {
  TORCH_CHECK(num_dst <= num_src, "Graph::block: num_dst is ", num_dst, "; expected at most ",
              num_src, ", since the targets are the first sources");
  return Graph(State::make(edge_index, num_src, num_dst, Kind::Block));
}

int64_t Graph::num_src() const { return state_->num_src; }
int64_t Graph::num_dst() const { return state_->num_dst; }
bool Graph::is_bipartite() const { return state_->kind == Kind::Bipartite; }
bool Graph::is_block() const { return state_->kind == Kind::Block; }
const at::Tensor& Graph::edge_index() const { return state_->edges; }

at::Tensor Graph::in_degrees() const { return detail::GraphPlan(*this).in_degrees(); }

Graph Graph::to(c10::Device device) const {
  return device == this->device() ? *this : Graph(state_->to(device));
}

Graph Graph::with_edges(const at::Tensor& edge_index) const {
  return Graph(State::make(edge_index, num_src(), num_dst(), state_->kind, state_));
}

Graph Graph::with_self_loops() const {
  TORCH_CHECK(!is_bipartite(), "Graph: a bipartite graph cannot have self loops");
  const Graph& looped = state_->looped.get(device(), [&] {
    const at::Tensor& kept = state_->non_loops();
    const at::Tensor& edges = state_->read_edges();
    const at::Tensor others = kept.defined() ? edges.index_select(1, kept) : edges;
    const int64_t count = std::min(num_src(), num_dst());
    const at::Tensor loops = at::arange(count, others.options()).expand({2, -1});
    std::optional<detail::EdgeCensus> census = state_->census;
    if (census) {
      census->hubs = census->hubs_with_self_loops;
      census->loops = count;
    }
    WholeDegrees degrees = state_->whole_degrees;
    degrees.row = WholeDegrees::WithSelfLoops;
    return Graph(std::make_shared<State>(at::cat({others, loops}, 1), num_src(), num_dst(),
                                         state_->kind, census, degrees));
  });
  detail::record_stream(looped.edge_index());
  return looped;
}

at::Tensor Graph::without_loop_rows(const at::Tensor& per_edge) const {
  TORCH_CHECK(per_edge.dim() >= 1 && per_edge.size(0) == num_edges(), "Graph: a tensor of shape ",
              per_edge.sizes(), " does not have one row for each of the ", num_edges(), " edges");
  if (is_bipartite()) return per_edge;
  const at::Tensor& kept = state_->non_loops();
  return kept.defined() ? per_edge.index_select(0, kept) : per_edge;
}

const std::vector<at::Tensor>& Graph::plan() const {
  return state_->plan.get(device(), [&] {
    detail::check_not_tracing("a Graph");
    const auto& census = state_->census;
    return detail::plan_graph(state_->read_edges(), num_src(), num_dst(),
                              census ? std::optional(census->hubs) : std::nullopt);
  });
}

Graph detail::GraphAccess::overlapping(const at::Tensor& edge_index, int64_t num_src,
                                       int64_t num_dst) {
  return Graph(Graph::State::make(edge_index, num_src, num_dst, Kind::Block));
}

at::Tensor detail::GraphAccess::non_loops(const Graph& graph) { return graph.state_->non_loops(); }

Graph detail::GraphAccess::sampled_block(const Graph& whole, const at::Tensor& nodes,
                                         at::Tensor edges, int64_t num_dst) {
  const at::Tensor& table = whole.state_->degree_table.get(whole.device(), [&] {
    const at::Tensor degrees = whole.in_degrees();
    const at::Tensor targets = whole.edge_index()[1];
    const at::Tensor loops = targets.masked_select(targets.eq(whole.edge_index()[0]));
    return at::stack({degrees, degrees.add(1).sub_(loops.bincount({}, whole.num_dst()))});
  });
  return Graph(std::make_shared<Graph::State>(std::move(edges), nodes.size(0), num_dst, Kind::Block,
                                              std::nullopt, WholeDegrees{table, nodes.clone()}));
}

at::Tensor detail::GraphAccess::whole_degrees(const Graph& block) {
  const WholeDegrees& degrees = block.state_->whole_degrees;
  if (!degrees.table.defined()) return {};
  block.state_->made.join();
  record_stream(degrees.table);
  const at::Tensor row = degrees.table[degrees.row];
  return degrees.nodes.defined() ? row.index_select(0, degrees.nodes) : row;
}

}  // namespace hearth
