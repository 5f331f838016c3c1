// Batches of small graphs. Pooling is the aggregation over a graph from the nodes to their graphs.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <hearth/ops/graph_batch.hpp>

#include "ops/graph/plan.hpp"

namespace hearth {
namespace detail {
namespace {

std::string graph_name(size_t index) { return c10::str("batch_graphs: graph ", index); }

/// The rows of one field of all graphs, or undefined if none has it.
Tensor joined(c10::ArrayRef<GraphData> graphs, const char* name, Tensor GraphData::* field) {
  std::vector<Tensor> parts;
  const bool first_has_it = (graphs.front().*field).defined();
  for (size_t k = 0; k < graphs.size(); ++k) {
    const Tensor& part = graphs[k].*field;
    TORCH_CHECK(part.defined() == first_has_it, graph_name(k), first_has_it ? " lacks " : " has ",
                name, ", unlike graph 0");
    if (!first_has_it) continue;
    TORCH_CHECK(part.layout() == at::kStrided || part.is_sparse(), graph_name(k), ": ", name,
                " has the layout ", part.layout(), "; expected a dense or a COO tensor");
    parts.push_back(part.dim() == 0 ? part.unsqueeze(0) : part);
    const Tensor& like = parts.front();
    TORCH_CHECK(parts.back().sizes().slice(1) == like.sizes().slice(1) &&
                    part.dtype() == like.dtype() && part.device() == like.device(),
                graph_name(k), ": ", name, " is ", part.toString(), part.sizes(),
                ", and in graph 0 it is ", like.toString(), like.sizes(),
                "; expected them to differ only in their number of rows");
  }
  return first_has_it ? at::cat(parts) : Tensor();
}

void check_graph(size_t index, const GraphData& graph) {
  const std::string who = graph_name(index);
  TORCH_CHECK(graph.x.defined() && graph.x.dim() >= 1, who, ": x must have a row for each node");
  check_edge_layout(who.c_str(), graph.edge_index, graph.x.size(0), graph.x.size(0));
  const Tensor& attr = graph.edge_attr;
  TORCH_CHECK(!attr.defined() || (attr.dim() >= 1 && attr.size(0) == graph.edge_index.size(1)), who,
              ": edge_attr has shape ", attr.sizes(), "; expected a row for each of ",
              graph.edge_index.size(1), " edges");
}

Graph membership_of(const Tensor& graph_of_node, int64_t num_graphs) {
  const Tensor nodes = at::arange(graph_of_node.size(0), graph_of_node.options());
  return {at::stack({nodes, graph_of_node}), nodes.size(0), num_graphs};
}

Tensor pool(const Tensor& x, const Graph& membership, Aggregation reduce) {
  TORCH_CHECK(x.defined() && x.dim() == 2 && x.size(0) == membership.num_src(),
              "global_pool: x has shape ", x.sizes(), "; expected [", membership.num_src(),
              ", channels], one row per node of the batch");
  const Tensor pooled = neighbor_aggregate(x, membership, {.reduce = reduce});
  return reduce == Aggregation::Max ? pooled.clone()
                                    : pooled;  // The caller may change it in place.
}

}  // namespace
}  // namespace detail

GraphBatch batch_graphs(c10::ArrayRef<GraphData> graphs) {
  using at::Tensor;
  TORCH_CHECK(!graphs.empty(), "batch_graphs: there are no graphs; expected at least one");
  std::vector<int64_t> node_counts;
  std::vector<int64_t> edge_counts;
  std::vector<Tensor> edge_lists;
  for (size_t k = 0; k < graphs.size(); ++k) {
    detail::check_graph(k, graphs[k]);
    node_counts.push_back(graphs[k].x.size(0));
    edge_counts.push_back(graphs[k].edge_index.size(1));
    edge_lists.push_back(graphs[k].edge_index.to(at::kLong));
  }
  const Tensor x = detail::joined(graphs, "x", &GraphData::x);
  const Tensor own_ids = at::cat(edge_lists, 1);
  const Tensor nodes = at::tensor(node_counts, own_ids.options());
  const Tensor graph_of_edge = at::repeat_interleave(at::tensor(edge_counts, own_ids.options()),
                                                     std::optional(own_ids.size(1)));
  // An id beyond its own graph would silently be a node of the next one.
  const Tensor is_bad =
      own_ids.lt(0).logical_or(own_ids.ge(nodes.index_select(0, graph_of_edge))).any(0);
  if (is_bad.any().item<bool>()) {
    const auto k = graph_of_edge.masked_select(is_bad)[0].item<int64_t>();
    detail::check_edge_values(detail::graph_name(k).c_str(), edge_lists[k], node_counts[k],
                              node_counts[k]);
  }
  const Tensor first_nodes = nodes.cumsum(0).sub(nodes);
  return {.graph = Graph(own_ids.add(first_nodes.index_select(0, graph_of_edge)), x.size(0)),
          .membership = detail::membership_of(
              at::repeat_interleave(nodes, std::optional(x.size(0))), nodes.size(0)),
          .x = x,
          .edge_attr = detail::joined(graphs, "edge_attr", &GraphData::edge_attr),
          .y = detail::joined(graphs, "y", &GraphData::y)};
}

GraphBatch GraphBatch::to(c10::Device device) const {
  const auto moved = [&](const at::Tensor& t) { return t.defined() ? t.to(device) : t; };
  return {graph.to(device), membership.to(device), moved(x), moved(edge_attr), moved(y)};
}

at::Tensor global_pool(const at::Tensor& x, const GraphBatch& batch, Aggregation reduce) {
  return detail::pool(x, batch.membership, reduce);
}

at::Tensor global_pool(const at::Tensor& x, const at::Tensor& graph_of_node, int64_t num_graphs,
                       Aggregation reduce) {
  TORCH_CHECK(graph_of_node.defined() && graph_of_node.dim() == 1 &&
                  at::isIntegralType(graph_of_node.scalar_type(), /*includeBool=*/false),
              "global_pool: graph_of_node must be a vector of integers");
  TORCH_CHECK(num_graphs >= 0, "global_pool: num_graphs is ", num_graphs, "; expected at least 0");
  const at::Tensor ids = graph_of_node.to(at::kLong);
  const at::Tensor bad = ids.lt(0).logical_or(ids.ge(num_graphs)).nonzero();
  if (bad.numel() > 0) {
    const auto at = bad[0].item<int64_t>();
    TORCH_CHECK(false, "global_pool: graph_of_node[", at, "] is ", ids[at].item<int64_t>(),
                "; expected 0 <= index < ", num_graphs, ", the number of graphs");
  }
  return detail::pool(x, detail::membership_of(ids, num_graphs), reduce);
}

}  // namespace hearth
