// How a graph layer turns what it is given into a planned graph with loops, and their edge data.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <hearth/nn/graph_inputs.hpp>

#include <mutex>
#include <optional>

namespace hearth::detail {

/// Remembers the graph of the last plain `edge_index`. It compares values, since a tensor can
/// change without its version counter noticing.
class GraphCache {
 public:
  GraphCache() = default;
  GraphCache(const GraphCache& /*other*/) {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): a copied module keeps its own cache.
  GraphCache& operator=(const GraphCache& /*other*/) { return *this; }
  ~GraphCache() = default;

  Graph resolve(const char* layer, const nn::Edges& edges, const nn::NodeFeatures& x) {
    TORCH_CHECK(x.src.defined() && x.src.dim() == 2, layer,
                ": x must be a tensor of shape [nodes, channels]");
    if (const auto* graph = std::get_if<Graph>(&edges)) return *graph;
    const auto& index = std::get<at::Tensor>(edges);
    const int64_t sources = x.src.size(0);
    const int64_t targets = x.dst.defined() ? x.dst.size(0) : sources;
    const std::scoped_lock lock(mutex_);
    if (!last_ || last_->is_bipartite() != x.bipartite || last_->num_src() != sources ||
        last_->num_dst() != targets) {
      last_ = x.bipartite ? Graph(index, sources, targets) : Graph(index, sources);
    } else if (!seems_unchanged(index) || !last_->edge_index().equal(index.to(at::kLong))) {
      last_ = last_->with_edges(index);
    }
    seen_.emplace(index.getIntrusivePtr());
    seen_version_ = version_of(index);
    return *last_;
  }

 private:
  static int64_t version_of(const at::Tensor& t) { return t.is_inference() ? 0 : t._version(); }

  /// A bare comparison is the cheapest test, but where it fails the host waits a second time.
  [[nodiscard]] bool seems_unchanged(const at::Tensor& index) const {
    return seen_ && seen_->_unsafe_get_target() == index.unsafeGetTensorImpl() &&
           version_of(index) == seen_version_ && index.device() == last_->device();
  }

  std::mutex mutex_;
  std::optional<Graph> last_;
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> seen_;
  int64_t seen_version_ = 0;
};

/// The features of each node's loop, from `attr` of the edges that lead to `targets`.
inline at::Tensor loop_features(const at::Tensor& attr, const at::Tensor& targets, int64_t nodes,
                                const nn::LoopFillValue& fill) {
  const std::array shape{nodes, attr.size(1)};
  if (const auto* constant = std::get_if<double>(&fill)) return attr.new_full(shape, *constant);
  if (const auto* tensor = std::get_if<at::Tensor>(&fill)) {
    TORCH_CHECK(at::is_expandable_to(tensor->sizes(), shape), "fill_value has shape ",
                tensor->sizes(), "; expected one that expands to ", at::IntArrayRef(shape),
                ", the features of the loops");
    return tensor->to(attr).expand(shape);
  }
  constexpr std::array kReductions{"mean", "sum", "amin", "amax", "prod"};
  const auto reduction = std::get<nn::LoopFill>(fill);
  return attr.new_full(shape, reduction == nn::LoopFill::Product ? 1 : 0)
      .scatter_reduce(0, targets.unsqueeze(1).expand_as(attr), attr,
                      kReductions.at(static_cast<size_t>(reduction)), /*include_self=*/false);
}

struct PreparedEdges {
  Graph graph;
  at::Tensor attr;    ///< [E, edge_dim], or undefined
  at::Tensor weight;  ///< [E], or undefined
};

/// `attr` as [E, edge_dim], or undefined. `advice` ends the error for a layer without `edge_dim`.
inline at::Tensor checked_edge_attr(const char* layer, at::Tensor attr, const Graph& graph,
                                    std::optional<int64_t> edge_dim, const char* advice = "") {
  if (!attr.defined()) return attr;
  TORCH_CHECK(edge_dim, layer,
              ": edge_attr was given, but the layer was built without edge_dim; set that option",
              advice);
  if (attr.dim() == 1 && *edge_dim == 1) attr = attr.unsqueeze(1);
  TORCH_CHECK(attr.sizes() == at::IntArrayRef({graph.num_edges(), *edge_dim}), layer,
              ": edge_attr has shape ", attr.sizes(), "; expected [", graph.num_edges(), ", ",
              *edge_dim, "], edges by edge_dim");
  TORCH_CHECK(attr.is_floating_point(), layer, ": edge_attr has type ", attr.scalar_type(),
              "; expected a floating-point type");
  return attr;
}

/// `weight` as [E], or undefined.
inline at::Tensor checked_edge_weight(const char* layer, const at::Tensor& weight,
                                      const Graph& graph) {
  if (!weight.defined()) return weight;
  const int64_t edges = graph.num_edges();
  TORCH_CHECK(
      weight.sizes() == at::IntArrayRef({edges}) || weight.sizes() == at::IntArrayRef({edges, 1}),
      layer, ": edge_weight has shape ", weight.sizes(), "; expected [", edges, "] or [", edges,
      ", 1], one value per edge");
  return weight.flatten();
}

/// Replaces the loops with one for each target, whose features come from `fill` and which weighs 1.
inline PreparedEdges with_self_loops(PreparedEdges edges, const nn::LoopFillValue& fill) {
  auto& [graph, attr, weight] = edges;
  const Graph looped = graph.with_self_loops();
  const int64_t nodes = graph.num_dst();
  if (attr.defined()) {
    attr = graph.without_loop_rows(attr);
    const at::Tensor targets = looped.edge_index()[1].narrow(0, 0, attr.size(0));
    attr = at::cat({attr, loop_features(attr, targets, nodes, fill)});
  }
  if (weight.defined())
    weight = at::constant_pad_nd(graph.without_loop_rows(weight), {0, nodes}, 1);
  return {looped, attr, weight};
}

}  // namespace hearth::detail
