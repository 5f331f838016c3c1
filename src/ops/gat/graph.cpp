#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <hearth/ops/graph.hpp>

#include "ops/cached.hpp"
#include "ops/gat/plan.hpp"
#include "ops/support.hpp"

namespace hearth {

struct Graph::State {
  State(at::Tensor edges, int64_t num_src, int64_t num_dst, bool bipartite)
      : edges(std::move(edges)), num_src(num_src), num_dst(num_dst), bipartite(bipartite) {}

  /// The positions of the edges that are not loops. Undefined where that is all of them.
  const at::Tensor& non_loops() {
    return cached_non_loops.get(edges.device(), [&] {
      const at::Tensor differs = edges[0].ne(edges[1]);
      return differs.all().item<bool>() ? at::Tensor() : differs.nonzero().flatten();
    });
  }

  const at::Tensor edges;
  const int64_t num_src;
  const int64_t num_dst;
  const bool bipartite;
  detail::Cached<at::Tensor> cached_non_loops;
  detail::Cached<Graph> looped;
  detail::Cached<std::vector<at::Tensor>> plan;
};

namespace {

at::Tensor copy_of(const at::Tensor& edge_index, c10::Device device) {
  const c10::InferenceMode usable_in_training(false);
  return edge_index.to(device, at::kLong, /*non_blocking=*/false, /*copy=*/true,
                       at::MemoryFormat::Contiguous);
}

}  // namespace

Graph::Graph(const at::Tensor& edge_index, int64_t num_nodes) {
  detail::check_edges("Graph", edge_index, num_nodes, num_nodes);
  state_ = std::make_shared<State>(copy_of(edge_index, edge_index.device()), num_nodes, num_nodes,
                                   false);
}

Graph::Graph(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst) {
  detail::check_edges("Graph", edge_index, num_src, num_dst);
  state_ =
      std::make_shared<State>(copy_of(edge_index, edge_index.device()), num_src, num_dst, true);
}

int64_t Graph::num_src() const { return state_->num_src; }
int64_t Graph::num_dst() const { return state_->num_dst; }
bool Graph::is_bipartite() const { return state_->bipartite; }
const at::Tensor& Graph::edge_index() const { return state_->edges; }

Graph Graph::to(c10::Device device) const {
  if (device == this->device()) return *this;
  return Graph(
      std::make_shared<State>(copy_of(edge_index(), device), num_src(), num_dst(), is_bipartite()));
}

Graph Graph::with_self_loops() const {
  TORCH_CHECK(!is_bipartite(), "Graph: a bipartite graph cannot have self loops");
  return state_->looped.get(device(), [&] {
    const at::Tensor& kept = state_->non_loops();
    const at::Tensor others = kept.defined() ? edge_index().index_select(1, kept) : edge_index();
    const at::Tensor loops = at::arange(num_src(), others.options()).expand({2, -1});
    return Graph(std::make_shared<State>(at::cat({others, loops}, 1), num_src(), num_dst(), false));
  });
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
    return detail::plan_graph(edge_index(), num_src(), num_dst());
  });
}

}  // namespace hearth
