#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <memory>
#include <vector>

namespace hearth {

namespace detail {
class GraphCache;
struct GraphAccess;
}  // namespace detail

/// A directed graph that is validated once. On first use it makes its plan: the edges in CSR form,
/// once by target and once by source, as the kernels read them.
///
/// It keeps its own copy of the edges and never changes. Copies are cheap and share the plan, and
/// any number of threads may use one at the same time. On a GPU the host waits once, in the
/// constructor; the plan and the self loops need no further wait.
class HEARTH_API Graph {
 public:
  /// `edge_index` is [2, E], int64 or int32, with the sources in row 0. Repeated edges all count.
  /// Throws if an index is negative or not below `num_nodes`, which must be under 2^31.
  Graph(const at::Tensor& edge_index, int64_t num_nodes);

  /// Makes a bipartite graph: sources and targets are different nodes, numbered apart.
  Graph(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst);

  /// Makes a block of a mini-batch: the targets are the first `num_dst` of the sources. Unlike a
  /// bipartite graph it can have self loops, and a layer needs only the sources' features.
  static Graph block(const at::Tensor& edge_index, int64_t num_src, int64_t num_dst);

  /// Returns the number of nodes that an edge may leave, which the ops call Ns.
  [[nodiscard]] int64_t num_src() const;
  /// Returns the number of nodes that an edge may lead to, which the ops call Nd.
  [[nodiscard]] int64_t num_dst() const;
  /// Returns E, in which loops and repeated edges all count.
  [[nodiscard]] int64_t num_edges() const { return edge_index().size(1); }
  /// Returns whether sources and targets are different nodes, even if there are as many of each.
  [[nodiscard]] bool is_bipartite() const;
  /// Returns whether the targets are the first of the sources, as in a graph from `block`.
  [[nodiscard]] bool is_block() const;
  /// Returns the device of the edges, on which the features must be too.
  [[nodiscard]] c10::Device device() const { return edge_index().device(); }

  /// Returns the edges in their given order: int64 [2, E], with the sources in row 0. Don't write
  /// to it.
  [[nodiscard]] const at::Tensor& edge_index() const;

  /// Returns how many edges lead to each target: int64 [Nd].
  [[nodiscard]] at::Tensor in_degrees() const;

  /// Returns this graph on `device`. Keep the result. A block takes the plans that it has along,
  /// and any other graph is planned again there.
  [[nodiscard]] Graph to(c10::Device device) const;

  /// Returns a graph with the edges that are not loops, in order, followed by one loop for each
  /// target. It is made once and remembered. Throws for a bipartite graph.
  [[nodiscard]] Graph with_self_loops() const;

  /// Returns the rows of a per-edge tensor that belong to the edges that are not loops.
  [[nodiscard]] at::Tensor without_loop_rows(const at::Tensor& per_edge) const;

  /// Returns the opaque result of `hearth::graph_plan`, for callers of the registered ops.
  [[nodiscard]] const std::vector<at::Tensor>& plan() const;

 private:
  friend class detail::GraphCache;
  friend struct detail::GraphAccess;

  /// A graph of `edge_index` on the same nodes, checked as by the constructor. If the edges equal
  /// this graph's, the result shares its plan.
  [[nodiscard]] Graph with_edges(const at::Tensor& edge_index) const;

  struct State;
  explicit Graph(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

}  // namespace hearth
