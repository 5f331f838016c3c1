// The registered ops that plan a graph. All but `graph_plan` itself remember recent graphs.
#include <ATen/ops/arange.h>

#include <list>
#include <mutex>

#include "ops/graph/access.hpp"
#include "ops/graph/plan.hpp"
#include "ops/planner.hpp"

namespace hearth::detail {
namespace {

/// The graphs of the last few edge tensors. Each call compares values, since a tensor can change
/// without its version counter noticing. A graph whose tensor is gone is dropped by the next call.
class RecentGraphs {
 public:
  /// Never destroyed: at exit, a GPU's runtime may be gone before its tensors.
  static RecentGraphs& get() {
    static auto* const graphs = new RecentGraphs;
    return *graphs;
  }

  Graph graph_of(const Tensor& edge_index, int64_t num_src, int64_t num_dst) {
    constexpr size_t kMostGraphs = 64;  // A heterogeneous graph has one for each type of edge.
    check_edge_layout("Graph", edge_index);
    const std::scoped_lock lock(mutex_);
    const auto may_be_same = [&](const Entry& entry) {
      return (entry.data == edge_index.const_data_ptr() || entry.storage.expired()) &&
             entry.graph.num_src() == num_src && entry.graph.num_dst() == num_dst &&
             entry.graph.num_edges() == edge_index.size(1);
    };
    const auto known = std::ranges::find_if(entries_, may_be_same);
    const Graph graph = known == entries_.end()
                            ? GraphAccess::overlapping(edge_index, num_src, num_dst)
                            : GraphAccess::with_edges(known->graph, edge_index);
    if (known != entries_.end()) entries_.erase(known);
    entries_.remove_if([](const Entry& entry) { return entry.storage.expired(); });
    entries_.push_front(
        {graph, edge_index.storage().getWeakStorageImpl(), edge_index.const_data_ptr()});
    if (entries_.size() > kMostGraphs) entries_.pop_back();
    return graph;
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.clear();
  }

 private:
  struct Entry {
    Graph graph;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* data;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  ///< The latest comes first.
};

/// The planner's numbers, which are the arguments of `_planned_edges`.
enum PlanNumber : uint8_t { NumSrc, NumDst, SelfLoops, WithEdges };

/// The plan. With `SelfLoops` it is that of `Graph::with_self_loops`. With `WithEdges` too, that
/// graph's edges follow, and the positions of the given edges that it keeps.
std::vector<Tensor> plan_recent_graph(const Tensor& edge_index, at::IntArrayRef numbers) {
  const Graph given = RecentGraphs::get().graph_of(edge_index, numbers[NumSrc], numbers[NumDst]);
  if (numbers[SelfLoops] == 0) return given.plan();
  const Graph looped = given.with_self_loops();
  std::vector<Tensor> tensors = looped.plan();
  if (numbers[WithEdges] == 0) return tensors;
  const Tensor kept = GraphAccess::non_loops(given);
  tensors.push_back(looped.edge_index());
  tensors.push_back(kept.defined() ? kept
                                   : at::arange(given.num_edges(), looped.edge_index().options()));
  return tensors;
}

std::vector<int64_t> hubs_and_edges(at::TensorList plan) {
  std::vector<int64_t> sizes = GraphPlan::hub_sizes(plan);
  sizes.push_back(plan[GraphPlan::kSourcePositions].size(0));
  return sizes;
}

std::vector<Tensor> empty_looped_plan(const Tensor& edge_index, c10::SymIntArrayRef numbers,
                                      c10::SymIntArrayRef sizes) {
  const c10::SymInt& edges = sizes.back();
  std::vector<Tensor> tensors =
      GraphPlan::empty(edge_index, numbers[NumSrc], numbers[NumDst], edges, sizes);
  if (numbers[WithEdges] == 0) return tensors;
  const c10::SymInt kept = edges - numbers[NumSrc].min(numbers[NumDst]);
  TORCH_SYM_CHECK(kept.sym_ge(0), "a graph has at least the loops that were added");
  tensors.push_back(edge_index.new_empty_symint({2, edges}, at::kLong));
  tensors.push_back(edge_index.new_empty_symint({kept}, at::kLong));
  return tensors;
}

const TracedPlanner kGraphPlanner(
    {.name = "graph_plan",
     .size_count = GraphPlan::kHubSizes,
     .make = plan_recent_graph,
     .sizes_of = GraphPlan::hub_sizes,
     .empty = [](const Tensor& edge_index, c10::SymIntArrayRef numbers, c10::SymIntArrayRef sizes) {
       return GraphPlan::empty(edge_index, numbers[NumSrc], numbers[NumDst], edge_index.sym_size(1),
                               sizes);
     }});

const TracedPlanner kLoopedGraphPlanner({.name = "looped_graph_plan",
                                         .size_count = GraphPlan::kHubSizes + 1,
                                         .make = plan_recent_graph,
                                         .sizes_of = hubs_and_edges,
                                         .empty = empty_looped_plan});

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
std::vector<Tensor> planned_edges(const Tensor& edge_index, c10::SymInt num_src,
                                  c10::SymInt num_dst, bool self_loops, bool with_edges) {
  return plan_recent_graph(edge_index, {num_src.expect_int(), num_dst.expect_int(),
                                        int64_t{self_loops}, int64_t{with_edges}});
}

std::vector<Tensor> traced_planned_edges(const Tensor& edge_index, c10::SymInt num_src,
                                         c10::SymInt num_dst, bool self_loops, bool with_edges) {
  check_edge_layout("Graph", edge_index);
  const TracedPlanner& planner = self_loops ? kLoopedGraphPlanner : kGraphPlanner;
  return planner(edge_index, {num_src, num_dst, int64_t{self_loops}, int64_t{with_edges}});
}

std::vector<Tensor> graph_plan(const Tensor& edge_index, c10::SymInt num_src, c10::SymInt num_dst) {
  const int64_t sources = num_src.expect_int();
  const int64_t targets = num_dst.expect_int();
  check_edge_layout("graph_plan", edge_index, sources, targets);
  if (is_host(edge_index.device())) check_edge_values("graph_plan", edge_index, sources, targets);
  return plan_graph(edge_index, sources, targets);
}

std::vector<Tensor> traced_graph_plan(const Tensor& edge_index, c10::SymInt num_src,
                                      c10::SymInt num_dst) {
  check_edge_layout("graph_plan", edge_index);
  return kGraphPlanner(edge_index, {num_src, num_dst, /*self_loops=*/0, /*with_edges=*/0});
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  define_planner(m, "graph_plan(Tensor edge_index, SymInt num_src, SymInt num_dst) -> Tensor[]",
                 graph_plan, traced_graph_plan);
  define_planner(m,
                 "_planned_edges(Tensor edge_index, SymInt num_src, SymInt num_dst, "
                 "bool self_loops, bool with_edges) -> Tensor[]",
                 planned_edges, traced_planned_edges);
  m.def("_clear_graph_plans() -> ()", [] { RecentGraphs::get().clear(); });
}

}  // namespace hearth::detail
