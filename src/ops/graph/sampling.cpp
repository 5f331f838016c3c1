// Neighbour sampling, a hop at a time. Threads draw the edges of the nodes that the last hop found,
// each node from a random stream of its own. One thread then numbers the new nodes in the order of
// the edges.
#include <ATen/ops/cat.h>
#include <hearth/ops/sampling.hpp>

#include <bit>
#include <numeric>

#include "ops/graph/access.hpp"
#include "ops/graph/plan.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth {
namespace detail {
namespace {

using kernels::graph::Adjacency;

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

/// How many steps ahead a loop asks for the memory that it will read at random.
constexpr int64_t kLookahead = 24;

/// SplitMix64 (Steele, Lea and Flood, 2014).
class RandomStream {
 public:
  explicit RandomStream(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t bits = state_ += kGoldenRatio;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  int64_t below(int64_t bound) {
    return static_cast<int64_t>(static_cast<__uint128_t>(next()) * static_cast<uint64_t>(bound) >>
                                64);
  }

 private:
  uint64_t state_;
};

/// Draws distinct numbers in time proportional to their count, by Floyd's algorithm.
class DistinctDraws {
 public:
  /// Writes `count` of the numbers below `bound`, with every such set equally likely.
  void draw(RandomStream random, int64_t bound, int64_t count, int64_t* drawn) {
    if (std::ssize(taken_) < bound) taken_.resize(bound);
    for (int64_t k = 0; k < count; ++k) {
      const int64_t last = bound - count + k;
      const int64_t choice = random.below(last + 1);
      drawn[k] = taken_[choice] != 0 ? last : choice;
      taken_[drawn[k]] = 1;
    }
    for (int64_t k = 0; k < count; ++k) taken_[drawn[k]] = 0;
  }

 private:
  std::vector<uint8_t> taken_;
};

/// Numbers the nodes of a batch in the order in which they are first seen, in an open hash table.
class NodeNumbers {
 public:
  explicit NodeNumbers(int64_t graph_nodes) : graph_nodes_(graph_nodes) {}

  /// Replaces each of `count` ids with its number.
  void renumber(int64_t* ids, int64_t count) {
    reserve(std::min(size() + count, graph_nodes_));
    for (int64_t k = 0; k < count; ++k) {
      __builtin_prefetch(&slots_[home_of(ids[std::min(k + kLookahead, count - 1)])]);
      Slot& slot = slot_for(ids[k]);
      if (slot.id == kFree) {
        slot = {static_cast<int32_t>(ids[k]), static_cast<int32_t>(size())};
        ids_.push_back(ids[k]);
      }
      ids[k] = slot.number;
    }
  }

  [[nodiscard]] int64_t size() const { return std::ssize(ids_); }
  [[nodiscard]] const std::vector<int64_t>& ids() const { return ids_; }

 private:
  static constexpr int32_t kFree = -1;

  struct Slot {
    int32_t id = kFree;
    int32_t number = 0;
  };

  [[nodiscard]] size_t home_of(int64_t id) const {
    return static_cast<uint64_t>(id) * kGoldenRatio >> shift_;
  }

  Slot& slot_for(int64_t id) {
    size_t at = home_of(id);
    while (slots_[at].id != id && slots_[at].id != kFree) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  /// The table is never more than half full.
  void reserve(int64_t nodes) {
    const size_t capacity = std::bit_ceil(static_cast<size_t>(2 * nodes + 2));
    if (capacity <= slots_.size()) return;
    slots_.assign(capacity, {});
    shift_ = 64 - std::countr_zero(capacity);
    ids_.reserve(nodes);
    for (int64_t k = 0; k < size(); ++k)
      slot_for(ids_[k]) = {static_cast<int32_t>(ids_[k]), static_cast<int32_t>(k)};
  }

  int64_t graph_nodes_;
  std::vector<int64_t> ids_;
  std::vector<Slot> slots_;
  int shift_ = 0;
};

/// The edges of one hop, grouped by target.
struct Hop {
  Tensor edges;     ///< [2, E]. The targets are numbers, and the sources are still ids.
  Tensor edge_ids;  ///< [E], if asked for.
};

/// Where the edges of each of `count` nodes start in the hop, and where the last ones end.
std::vector<int64_t> edge_starts(const Adjacency& graph, const int64_t* ids, int64_t count,
                                 int64_t fanout) {
  std::vector<int64_t> starts(count + 1);
  for (int64_t k = 0; k < count; ++k) {
    __builtin_prefetch(graph.offsets + ids[std::min(k + kLookahead, count - 1)]);
    const int64_t degree = graph.offsets[ids[k] + 1] - graph.offsets[ids[k]];
    starts[k + 1] = starts[k] + (fanout == kAllNeighbors ? degree : std::min(degree, fanout));
  }
  return starts;
}

/// Draws the incoming edges of the nodes from number `first` on.
Hop draw_hop(const Adjacency& graph, const NodeNumbers& nodes, int64_t first, int64_t fanout,
             bool with_edge_ids, uint64_t seed) {
  const int64_t* ids = nodes.ids().data() + first;
  const int64_t count = nodes.size() - first;
  const std::vector<int64_t> starts = edge_starts(graph, ids, count, fanout);
  Hop hop{.edges = new_buffer({2, starts.back()}, at::kLong),
          .edge_ids = with_edge_ids ? new_buffer({starts.back()}, at::kLong) : Tensor()};
  auto* sources = hop.edges.mutable_data_ptr<int64_t>();
  int64_t* targets = sources + starts.back();
  auto* edge_ids = static_cast<int64_t*>(write_pointer(hop.edge_ids));

  constexpr int64_t kTaskNodes = 256;
  std::vector<DistinctDraws> draws(kernels::cpu::thread_count());
  kernels::cpu::parallel_tasks(kernels::ceil_div(count, kTaskNodes), [&](int64_t task, int thread) {
    const int64_t begin = task * kTaskNodes;
    const int64_t end = std::min(begin + kTaskNodes, count);
    // `sources` first takes the edges' positions in the graph, so that their reads can overlap.
    for (int64_t k = begin; k < end; ++k) {
      const int64_t row = graph.offsets[ids[k]];
      const int64_t degree = graph.offsets[ids[k] + 1] - row;
      const int64_t drawn = starts[k + 1] - starts[k];
      int64_t* positions = sources + starts[k];
      if (drawn < degree) {
        draws[thread].draw(RandomStream(derived_seed(seed, ids[k])), degree, drawn, positions);
      } else {
        std::iota(positions, positions + drawn, 0);
      }
      for (int64_t e = 0; e < drawn; ++e) {
        positions[e] += row;
        __builtin_prefetch(graph.neighbors + positions[e]);
        if (edge_ids != nullptr) __builtin_prefetch(graph.edge_ids + positions[e]);
        targets[starts[k] + e] = first + k;
      }
    }
    for (int64_t e = starts[begin]; e < starts[end]; ++e) {
      if (edge_ids != nullptr) edge_ids[e] = graph.edge_ids[sources[e]];
      sources[e] = graph.neighbors[sources[e]];
    }
  });
  return hop;
}

void check_fanout(const char* who, const std::vector<int64_t>& fanout) {
  TORCH_CHECK(!fanout.empty(), who,
              ": fanout is empty; expected a number of neighbours for each layer");
  for (size_t hop = 0; hop < fanout.size(); ++hop) {
    TORCH_CHECK(fanout[hop] >= 1 || fanout[hop] == kAllNeighbors, who, ": fanout[", hop, "] is ",
                fanout[hop], "; expected at least 1, or -1 for all neighbours");
  }
}

}  // namespace

uint64_t derived_seed(uint64_t seed, uint64_t index) {
  return RandomStream(RandomStream(seed).next() + index * kGoldenRatio).next();
}

Tensor checked_seed_nodes(const char* who, const Graph& graph, const Tensor& seed_nodes,
                          const std::vector<int64_t>& fanout) {
  check_fanout(who, fanout);
  TORCH_CHECK(graph.device().is_cpu(), who, ": the graph is on ", graph.device(),
              "; keep it on the CPU, and move each batch");
  TORCH_CHECK(!graph.is_bipartite() && !graph.is_block(), who,
              ": the graph is bipartite or a block; expected one whose sources and targets are the "
              "same nodes");
  TORCH_CHECK(seed_nodes.defined() && seed_nodes.layout() == at::kStrided, who,
              ": seed_nodes must be a dense vector of ids");
  const at::ScalarType type = seed_nodes.scalar_type();
  TORCH_CHECK(type == at::kLong || type == at::kInt, who, ": seed_nodes has type ", type,
              "; expected Long or Int", type == at::kBool ? ": pass mask.nonzero().flatten()" : "");
  TORCH_CHECK(seed_nodes.dim() == 1, who, ": seed_nodes has shape ", seed_nodes.sizes(),
              "; expected a vector of ids");
  const Tensor ids =
      seed_nodes.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true).contiguous();
  const auto* first = ids.const_data_ptr<int64_t>();
  std::vector<int64_t> numbers(first, first + ids.numel());
  for (int64_t k = 0; k < ids.numel(); ++k) {
    TORCH_CHECK(first[k] >= 0 && first[k] < graph.num_dst(), who, ": seed_nodes[", k, "] is ",
                first[k], "; expected 0 <= id < ", graph.num_dst(), ", the number of nodes");
  }
  NodeNumbers(graph.num_dst()).renumber(numbers.data(), ids.numel());
  for (int64_t k = 0; k < ids.numel(); ++k) {
    TORCH_CHECK(numbers[k] == k, who, ": seed_nodes[", numbers[k], "] and seed_nodes[", k,
                "] are both ", first[k], "; expected distinct ids");
  }
  return ids;
}

}  // namespace detail

SampledBatch sample_neighbors(const Graph& graph, const at::Tensor& seed_nodes,
                              const SampleNeighborsOptions& options, uint64_t seed) {
  using at::Tensor;
  const c10::InferenceMode usable_in_training(false);
  const Tensor seeds =
      detail::checked_seed_nodes("sample_neighbors", graph, seed_nodes, options.fanout);
  const auto by_target = detail::GraphPlan(graph).adjacency(detail::GraphPlan::ByTarget);
  detail::NodeNumbers nodes(graph.num_dst());
  nodes.renumber(seeds.mutable_data_ptr<int64_t>(), seeds.numel());

  std::vector<int64_t> found{
      0, nodes.size()};  // The count of nodes before each hop's targets, and after.
  std::vector<Tensor> edges;
  std::vector<Tensor> edge_ids;
  for (const int64_t fanout : options.fanout) {
    detail::Hop hop = detail::draw_hop(by_target, nodes, found[edges.size()], fanout,
                                       options.with_edge_ids, seed);
    nodes.renumber(hop.edges.mutable_data_ptr<int64_t>(), hop.edges.size(1));
    found.push_back(nodes.size());
    edges.push_back(std::move(hop.edges));
    edge_ids.push_back(std::move(hop.edge_ids));
  }

  SampledBatch batch{.blocks = {},
                     .nodes = detail::new_buffer({nodes.size()}, at::kLong),
                     .edge_ids = options.with_edge_ids ? at::cat(edge_ids) : Tensor()};
  std::ranges::copy(nodes.ids(), batch.nodes.mutable_data_ptr<int64_t>());
  for (size_t hops = edges.size(); hops > 0; --hops) {
    const Graph block = detail::GraphAccess::sampled_block(
        graph, batch.nodes.narrow(0, 0, found[hops + 1]),
        at::cat(at::TensorList(edges).slice(0, hops), 1), found[hops]);
    static_cast<void>((options.plan_self_loops ? block.with_self_loops() : block).plan());
    batch.blocks.push_back(block);
  }
  return batch;
}

SampledBatch SampledBatch::to(c10::Device device) const {
  SampledBatch moved{.blocks = {},
                     .nodes = nodes.to(device),
                     .edge_ids = edge_ids.defined() ? edge_ids.to(device) : edge_ids};
  moved.blocks.reserve(blocks.size());
  for (const Graph& block : blocks) moved.blocks.push_back(block.to(device));
  return moved;
}

}  // namespace hearth
