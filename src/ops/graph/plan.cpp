#include "ops/graph/plan.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <limits>
#include <numeric>

#include "ops/dispatch.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::graph::kPieceEdges;

/// The rows of `edge_index`.
enum End : uint8_t { Source, Target };

struct Csr {
  Tensor offsets;
  Tensor neighbors;
  Tensor edge_ids;
};

/// How many pieces a hub of each degree is cut into. Other rows get 0 or 1.
Tensor pieces_of(const Tensor& degrees) {
  return degrees.add(kPieceEdges - 1).div(kPieceEdges, "floor");
}

HubCount count_hubs_on_host(const Tensor& offsets) {
  HubCount count;
  const auto* starts = offsets.const_data_ptr<int64_t>();
  const int64_t rows = offsets.numel() - 1;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t degree = starts[row + 1] - starts[row];
    if (degree <= kPieceEdges) continue;
    ++count.hubs;
    count.pieces += kernels::ceil_div<int64_t>(degree, kPieceEdges);
  }
  return count;
}

/// Appends the arrays of one side, in the order of `GraphPlan::Array`.
void append_side(std::vector<Tensor>& plan, const Csr& side, const HubCount& count) {
  plan.insert(plan.end(), {side.offsets, side.neighbors, side.edge_ids});
  if (count.hubs == 0) {
    plan.insert(plan.end(), {side.offsets.new_empty({0}), side.offsets.new_zeros({1}),
                             side.offsets.new_empty({0})});
    return;
  }
  const Tensor degrees = side.offsets.diff();
  const Tensor hub_rows = true_positions(degrees.gt(kPieceEdges), count.hubs);
  const Tensor pieces = pieces_of(degrees.index_select(0, hub_rows));
  plan.insert(plan.end(), {hub_rows, at::constant_pad_nd(pieces.cumsum(0), {1, 0}),
                           at::repeat_interleave(pieces, std::optional(count.pieces))});
}

std::vector<Tensor> assemble(const Csr& by_target, const Csr& by_source,
                             const Tensor& source_position_of_edge, const HubCounts& hubs) {
  std::vector<Tensor> plan;
  append_side(plan, by_target, hubs.by_target);
  append_side(plan, by_source, hubs.by_source);
  plan.push_back(source_position_of_edge.index_select(0, by_target.edge_ids));
  const Tensor piece_counts =
      by_target.offsets.new_empty({hubs.by_target.pieces, hubs.by_source.pieces, 0});
  plan.push_back(piece_counts);
  return plan;
}

/// int32 if it holds `most`, since that halves the work of a sort or a count.
at::ScalarType index_type_for(int64_t most) {
  return most <= std::numeric_limits<int32_t>::max() ? at::kInt : at::kLong;
}

/// The same plan as the counting sort gives, made on the tensor's own device. One stable sort
/// groups both sides: each edge is listed under its source, and again under `num_src` + its target.
std::vector<Tensor> plan_with_aten(const Tensor& edge_index, int64_t num_src, int64_t num_dst,
                                   const HubCounts& hubs) {
  const int64_t count = edge_index.size(1);
  const Tensor edges = edge_index.to(index_type_for(num_src + num_dst + 1));
  const auto [keys, order] = at::cat({edges[Source], edges[Target].add(num_src)})
                                 .sort(/*stable=*/std::optional(true), /*dim=*/0);
  const Tensor starts = at::searchsorted(keys, at::arange(num_src + num_dst + 1, keys.options()));
  const auto side = [&](int64_t row, int64_t first_key, int64_t nodes) {
    const Tensor ids = order.narrow(0, row * count, count).sub(row * count);
    return Csr{starts.narrow(0, first_key, nodes + 1).sub(row * count),
               edges[1 - row].index_select(0, ids).to(at::kInt), ids};
  };
  const Csr by_source = side(Source, 0, num_src);
  const Tensor positions = at::empty_like(by_source.edge_ids)
                               .scatter_(0, by_source.edge_ids, at::arange(count, order.options()));
  return assemble(side(Target, num_src, num_dst), by_source, positions, hubs);
}

/// The degrees as [as given or with self loops][as source or target][node]. A bad index is counted
/// at the nearest node.
Tensor degrees_of(const Tensor& edges, const Tensor& is_not_loop, int64_t nodes, int64_t loops) {
  const std::array<int64_t, 3> shape{2, 2, edges.size(1)};
  const auto counts = edges.options().dtype(index_type_for(edges.size(1) + kPieceEdges));
  // With self loops, the given loops count for nothing, and the first nodes start from one.
  const Tensor weights = at::ones({2, 1, edges.size(1)}, counts);
  weights[1][0].copy_(is_not_loop);
  const Tensor added_loops = at::zeros({2, 2, nodes}, counts);
  added_loops[1].narrow(1, 0, loops).fill_(1);
  return added_loops.scatter_add(2, edges.clamp(0, nodes - 1).expand(shape), weights.expand(shape));
}

/// A counting sort of the edges by `rows`. `positions`, unless null, receives where each one went.
void counting_sort(const int64_t* rows, const int64_t* others, const Csr& side,
                   int64_t* positions) {
  const int64_t edges = side.edge_ids.numel();
  auto* offsets = side.offsets.mutable_data_ptr<int64_t>();
  auto* neighbors = side.neighbors.mutable_data_ptr<int32_t>();
  auto* edge_ids = side.edge_ids.mutable_data_ptr<int64_t>();
  for (int64_t e = 0; e < edges; ++e) ++offsets[rows[e]];
  std::partial_sum(offsets, offsets + side.offsets.numel(), offsets);
  // Filling each row from its end leaves `offsets` at the starts.
  for (int64_t e = edges - 1; e >= 0; --e) {
    const int64_t position = --offsets[rows[e]];
    neighbors[position] = static_cast<int32_t>(others[e]);
    edge_ids[position] = e;
    if (positions != nullptr) positions[e] = position;
  }
}

}  // namespace

bool is_host(c10::Device device) { return device.is_cpu() && !is_gpu(device); }

void check_edge_layout(const char* who, const Tensor& edge_index) {
  TORCH_CHECK(edge_index.defined() && edge_index.layout() == at::kStrided, who,
              ": edge_index must be a dense tensor of shape [2, E]");
  TORCH_CHECK(edge_index.scalar_type() == at::kLong || edge_index.scalar_type() == at::kInt, who,
              ": edge_index has type ", edge_index.scalar_type(), "; expected Long or Int");
  TORCH_CHECK(edge_index.dim() == 2 && edge_index.sym_size(0) == 2, who, ": edge_index has shape ",
              edge_index.sym_sizes(), "; expected [2, E], with the sources in row 0",
              edge_index.dim() == 2 && edge_index.sym_size(1) == 2 ? ": pass edge_index.t()" : "");
}

void check_edge_layout(const char* who, const Tensor& edge_index, int64_t num_src,
                       int64_t num_dst) {
  check_edge_layout(who, edge_index);
  for (const int64_t count : {num_src, num_dst}) {
    TORCH_CHECK(count >= 0 && count <= std::numeric_limits<int32_t>::max(), who,
                ": the node count is ", count, "; expected 0 to 2^31 - 1");
  }
}

void check_edge_values(const char* who, const Tensor& edge_index, int64_t num_src,
                       int64_t num_dst) {
  if (edge_index.size(1) == 0) return;
  for (int64_t row = 0; row < 2; ++row) {
    const int64_t count = row == 0 ? num_src : num_dst;
    const Tensor ids = edge_index[row];
    const auto [lowest, highest] = ids.aminmax();
    if (lowest.item<int64_t>() >= 0 && highest.item<int64_t>() < count) continue;
    const auto at = ids.lt(0).logical_or(ids.ge(count)).nonzero()[0].item<int64_t>();
    TORCH_CHECK(false, who, ": edge_index[", row, "][", at, "] is ", ids[at].item<int64_t>(),
                "; expected 0 <= index < ", count, ", the number of ",
                row == 0 ? "source" : "target", " nodes");
  }
}

EdgeCensus take_census(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst,
                       const Tensor& known) {
  if (edge_index.size(1) == 0) return {.same_as_known = known.defined()};
  const Tensor edges = edge_index.to(at::kLong);
  const Tensor is_not_loop = edges[Source].ne(edges[Target]);
  const Tensor pieces = pieces_of(degrees_of(
      edges, is_not_loop, std::max({num_src, num_dst, int64_t{1}}), std::min(num_src, num_dst)));
  const Tensor is_hub = pieces.gt(1);
  const auto [lowest, highest] = edges.aminmax(1);
  std::vector parts{lowest, highest, is_hub.sum(2).flatten(), pieces.mul(is_hub).sum(2).flatten(),
                    is_not_loop.sum().view(1)};
  if (known.defined()) parts.push_back(edges.ne(known).sum().view(1));
  // Where each part starts. The first two have a value for sources and one for targets. The next
  // two have such a pair as given, and another with self loops.
  enum : uint8_t { Lowest = 0, Highest = 2, Hubs = 4, Pieces = 8, NonLoops = 12, Changes = 13 };
  enum : uint8_t { AsGiven = 0, WithSelfLoops = 2 };
  const Tensor on_host = read_on_host(at::cat(parts));
  const auto* found = on_host.const_data_ptr<int64_t>();

  const int64_t* least = found + Lowest;
  const int64_t* most = found + Highest;
  if (std::min(least[Source], least[Target]) < 0 || most[Source] >= num_src ||
      most[Target] >= num_dst) {
    check_edge_values(who, edges, num_src, num_dst);
  }
  const auto hubs_at = [&](int pair) {
    const int64_t* hubs = found + Hubs + pair;
    const int64_t* piece_counts = found + Pieces + pair;
    return HubCounts{.by_source = {hubs[Source], piece_counts[Source]},
                     .by_target = {hubs[Target], piece_counts[Target]}};
  };
  return {.hubs = hubs_at(AsGiven),
          .hubs_with_self_loops = hubs_at(WithSelfLoops),
          .loops = edges.size(1) - found[NonLoops],
          .same_as_known = known.defined() && found[Changes] == 0};
}

void check_weight_shape(const char* who, const Tensor& edge_weight, const c10::SymInt& edges) {
  const bool column = edge_weight.dim() == 2 && edge_weight.sym_size(1) == 1;
  TORCH_CHECK((edge_weight.dim() == 1 || column) && edge_weight.sym_size(0) == edges, who,
              ": edge_weight has shape ", edge_weight.sym_sizes(), "; expected [", edges, "] or [",
              edges, ", 1], one value per edge");
}

Tensor true_positions(const Tensor& flags, int64_t count) {
  if (is_host(flags.device())) return flags.nonzero().flatten().contiguous();
  const Tensor ranks = flags.cumsum(0);
  return at::searchsorted(ranks, at::arange(1, count + 1, ranks.options()));
}

std::vector<Tensor> plan_graph(const Tensor& edge_index, int64_t num_src, int64_t num_dst,
                               const std::optional<HubCounts>& hubs) {
  if (!is_host(edge_index.device())) {
    return plan_with_aten(
        edge_index, num_src, num_dst,
        hubs ? *hubs : take_census("graph_plan", edge_index, num_src, num_dst).hubs);
  }
  const Tensor edges = dense(edge_index, at::kLong);
  const int64_t count = edges.size(1);
  const auto empty_side = [&](int64_t rows) {
    return Csr{at::zeros({rows + 1}, edges.options()),
               new_buffer({count}, edges.options().dtype(at::kInt)),
               new_buffer({count}, edges.options())};
  };
  const Csr by_target = empty_side(num_dst);
  const Csr by_source = empty_side(num_src);
  const Tensor positions = new_buffer({count}, edges.options());
  const auto* sources = edges.const_data_ptr<int64_t>();
  const int64_t* targets = sources + count;
  kernels::cpu::parallel_tasks(2, [&](int64_t side, int) {
    if (side == GraphPlan::ByTarget) {
      counting_sort(targets, sources, by_target, nullptr);
    } else {
      counting_sort(sources, targets, by_source, positions.mutable_data_ptr<int64_t>());
    }
  });
  return assemble(by_target, by_source, positions,
                  {count_hubs_on_host(by_source.offsets), count_hubs_on_host(by_target.offsets)});
}

GraphPlan::GraphPlan(const ArgumentCheck& check, at::TensorList tensors) : tensors_(tensors) {
  constexpr const char* kAdvice = "; pass the result of graph_plan unchanged";
  TORCH_CHECK(tensors.size() == kSize, check.op(), ": the plan has ", tensors.size(),
              " tensors, not ", kSize, kAdvice);
  for (size_t i = 0; i < kSize; ++i) {
    check.placed("the graph", tensors[i]);
    const at::ScalarType type =
        i < kSourcePositions && i % kArrays == Neighbors ? at::kInt : at::kLong;
    const int64_t dimensions = i == kPieceCounts ? 3 : 1;
    TORCH_CHECK(tensors[i].scalar_type() == type && tensors[i].dim() == dimensions &&
                    (!holds_data(tensors[i]) || tensors[i].is_contiguous()),
                check.op(), ": tensor ", i, " of the plan has the wrong type or layout", kAdvice);
  }
  for (const Side side : {ByTarget, BySource}) {
    const auto size = [&](Array array) { return get(side, array).sym_size(0); };
    TORCH_CHECK(size(Offsets) >= 1 && size(Neighbors) == edges() && size(EdgeIds) == edges() &&
                    size(HubPieces) == size(HubRows) + 1 &&
                    size(PieceHubs) == tensors[kPieceCounts].sym_size(side) &&
                    tensors[kPieceCounts].sym_size(2) == 0,
                check.op(), ": the sizes of the plan's tensors disagree", kAdvice);
  }
}

std::vector<int64_t> GraphPlan::hub_sizes(at::TensorList plan) {
  std::vector<int64_t> sizes;
  for (const Side side : {ByTarget, BySource}) {
    for (const Array array : {HubRows, PieceHubs})
      sizes.push_back(plan[index_of(side, array)].size(0));
  }
  return sizes;
}

std::vector<Tensor> GraphPlan::empty(const Tensor& like, const c10::SymInt& num_src,
                                     const c10::SymInt& num_dst, const c10::SymInt& edges,
                                     c10::SymIntArrayRef hub_sizes) {
  const auto longs = [&](c10::SymIntArrayRef sizes) {
    return like.new_empty_symint(sizes, at::kLong);
  };
  const auto hubs = [&](Side side) { return hub_sizes[size_t{2} * side]; };
  const auto pieces = [&](Side side) { return hub_sizes[size_t{2} * side + 1]; };
  std::vector<Tensor> plan;
  for (const Side side : {ByTarget, BySource}) {
    const c10::SymInt& rows = side == ByTarget ? num_dst : num_src;
    plan.insert(plan.end(),
                {longs({rows + 1}), like.new_empty_symint({edges}, at::kInt), longs({edges}),
                 longs({hubs(side)}), longs({hubs(side) + 1}), longs({pieces(side)})});
  }
  plan.insert(plan.end(), {longs({edges}), longs({pieces(ByTarget), pieces(BySource), 0})});
  return plan;
}

kernels::graph::Adjacency GraphPlan::adjacency(Side side) const {
  const auto longs = [&](Array array) { return get(side, array).const_data_ptr<int64_t>(); };
  return {.rows = get(side, Offsets).size(0) - 1,
          .hubs = get(side, HubRows).size(0),
          .pieces = get(side, PieceHubs).size(0),
          .offsets = longs(Offsets),
          .neighbors = get(side, Neighbors).const_data_ptr<int32_t>(),
          .edge_ids = longs(EdgeIds),
          .hub_rows = longs(HubRows),
          .hub_pieces = longs(HubPieces),
          .piece_hubs = longs(PieceHubs)};
}

kernels::graph::Plan GraphPlan::for_kernels() const {
  return {adjacency(ByTarget), adjacency(BySource), source_positions().const_data_ptr<int64_t>(),
          source_positions().numel()};
}

Tensor GraphPlan::in_degrees() const {
  record_stream(get(ByTarget, Offsets));
  return get(ByTarget, Offsets).diff();
}

}  // namespace hearth::detail
