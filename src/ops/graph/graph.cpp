#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <hearth/ops/graph.hpp>

#include "ops/cached.hpp"
#include "ops/graph/plan.hpp"
#include "ops/support.hpp"

namespace hearth {

namespace {

at::Tensor copy_of(const at::Tensor& edge_index, c10::Device device) {
  const c10::InferenceMode usable_in_training(false);
  return edge_index.to(device, at::kLong, /*non_blocking=*/false, /*copy=*/true,
                       at::MemoryFormat::Contiguous);
}

}  // namespace

struct Graph::State {
  State(at::Tensor edges, int64_t num_src, int64_t num_dst, bool bipartite,
        const std::optional<detail::EdgeCensus>& census)
      : edges(std::move(edges)),
        num_src(num_src),
        num_dst(num_dst),
        bipartite(bipartite),
        census(census) {}

  /// Checks and copies a caller's edges. It returns `known` itself if that holds the same ones.
  static std::shared_ptr<State> make(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst,
                                     bool bipartite, const std::shared_ptr<State>& known = {}) {
    detail::check_edge_layout("Graph", edge_index, num_src, num_dst);
    const c10::Device device = edge_index.device();
    const bool comparable =
        known && known->edges.device() == device && known->edges.sizes() == edge_index.sizes();
    if (detail::is_host(device)) {
      if (comparable && known->edges.equal(edge_index.to(at::kLong))) return known;
      detail::check_edge_values("Graph", edge_index, num_src, num_dst);
      return std::make_shared<State>(copy_of(edge_index, device), num_src, num_dst, bipartite,
                                     std::nullopt);
    }
    const at::Tensor edges = copy_of(edge_index, device);
    const detail::EdgeCensus census = detail::take_census(
        "Graph", edges, num_src, num_dst, comparable ? known->read_edges() : at::Tensor());
    if (census.same_as_known) return known;
    return std::make_shared<State>(edges, num_src, num_dst, bipartite, census);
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

  const at::Tensor edges;
  const detail::StreamMark made{edges.device()};
  const int64_t num_src;
  const int64_t num_dst;
  const bool bipartite;
  const std::optional<detail::EdgeCensus> census;  ///< Only for a graph that has been on a GPU.
  detail::Cached<at::Tensor> cached_non_loops;
  detail::Cached<Graph> looped;
  detail::Cached<std::vector<at::Tensor>> plan;
};

Graph::Graph(const at::Tensor& edge_index, int64_t num_nodes)
    : state_(State::make(edge_index, num_nodes, num_nodes, /*bipartite=*/false)) {}

Graph::Graph(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst)
    : state_(State::make(edge_index, num_src, num_dst, /*bipartite=*/true)) {}

int64_t Graph::num_src() const { return state_->num_src; }
int64_t Graph::num_dst() const { return state_->num_dst; }
bool Graph::is_bipartite() const { return state_->bipartite; }
const at::Tensor& Graph::edge_index() const { return state_->edges; }

Graph Graph::to(c10::Device device) const {
  if (device == this->device()) return *this;
  const detail::EdgeCensus census =
      state_->census ? *state_->census
                     : detail::take_census("Graph", edge_index(), num_src(), num_dst());
  return Graph(std::make_shared<State>(copy_of(state_->read_edges(), device), num_src(), num_dst(),
                                       is_bipartite(), census));
}

Graph Graph::with_edges(const at::Tensor& edge_index) const {
  return Graph(State::make(edge_index, num_src(), num_dst(), is_bipartite(), state_));
}

Graph Graph::with_self_loops() const {
  TORCH_CHECK(!is_bipartite(), "Graph: a bipartite graph cannot have self loops");
  const Graph& looped = state_->looped.get(device(), [&] {
    const at::Tensor& kept = state_->non_loops();
    const at::Tensor& edges = state_->read_edges();
    const at::Tensor others = kept.defined() ? edges.index_select(1, kept) : edges;
    const at::Tensor loops = at::arange(num_src(), others.options()).expand({2, -1});
    std::optional<detail::EdgeCensus> census = state_->census;
    if (census) {
      census->hubs = census->hubs_with_self_loops;
      census->loops = num_src();
    }
    return Graph(std::make_shared<State>(at::cat({others, loops}, 1), num_src(), num_dst(),
                                         /*bipartite=*/false, census));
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

}  // namespace hearth
