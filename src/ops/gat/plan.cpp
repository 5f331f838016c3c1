#include "ops/gat/plan.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <array>
#include <limits>
#include <numeric>

#include "ops/dispatch.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::gat::kPieceEdges;

struct Grouping {
  Tensor offsets;
  Tensor neighbors;
  Tensor edge_ids;
};

void append_side(std::vector<Tensor>& plan, const Grouping& side) {
  const Tensor degrees = side.offsets.diff();
  const Tensor hub_rows = degrees.gt(kPieceEdges).nonzero().flatten().contiguous();
  const Tensor pieces =
      degrees.index_select(0, hub_rows).add(kPieceEdges - 1).div(kPieceEdges, "floor");
  plan.insert(plan.end(),
              {side.offsets, side.neighbors, side.edge_ids, hub_rows,
               at::constant_pad_nd(pieces.cumsum(0), {1, 0}), at::repeat_interleave(pieces)});
}

std::vector<Tensor> assemble(const Grouping& by_target, const Grouping& by_source,
                             const Tensor& source_position_of_edge) {
  std::vector<Tensor> plan;
  append_side(plan, by_target);
  append_side(plan, by_source);
  plan.push_back(source_position_of_edge.index_select(0, by_target.edge_ids));
  // No other size tells how many pieces there are, so the shape of an empty tensor repeats that.
  plan.push_back(plan[0].new_empty({plan[GraphPlan::PieceHubs].size(0),
                                    plan[GraphPlan::kArrays + GraphPlan::PieceHubs].size(0), 0}));
  return plan;
}

Grouping group_with_aten(const Tensor& rows, const Tensor& others, int64_t count) {
  const auto [sorted, edge_ids] = rows.sort(/*stable=*/std::optional(true), /*dim=*/0);
  return {at::searchsorted(sorted, at::arange(count + 1, rows.options())),
          others.index_select(0, edge_ids).to(at::kInt), edge_ids};
}

/// A counting sort of the edges by `rows`. `positions`, unless null, receives where each one went.
void count_and_place(const int64_t* rows, const int64_t* others, const Grouping& side,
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

std::vector<Tensor> graph_plan(const Tensor& edge_index, int64_t num_src, int64_t num_dst) {
  check_edges("graph_plan", edge_index, num_src, num_dst);
  return plan_graph(edge_index, num_src, num_dst);
}

}  // namespace

void check_edges(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst) {
  TORCH_CHECK(edge_index.defined() && edge_index.layout() == at::kStrided, who,
              ": edge_index must be a dense tensor of shape [2, E]");
  TORCH_CHECK(edge_index.scalar_type() == at::kLong || edge_index.scalar_type() == at::kInt, who,
              ": edge_index has type ", edge_index.scalar_type(), "; expected Long or Int");
  TORCH_CHECK(edge_index.dim() == 2 && edge_index.size(0) == 2, who, ": edge_index has shape ",
              edge_index.sizes(), "; expected [2, E], with the sources in row 0",
              edge_index.dim() == 2 && edge_index.size(1) == 2 ? ": pass edge_index.t()" : "");
  const std::array counts{num_src, num_dst};
  for (int64_t row = 0; row < 2; ++row) {
    const int64_t count = counts[row];
    TORCH_CHECK(count >= 0 && count <= std::numeric_limits<int32_t>::max(), who,
                ": the node count is ", count, "; expected 0 to 2^31 - 1");
    if (edge_index.size(1) == 0) continue;
    const Tensor ids = edge_index[row];
    const auto [lowest, highest] = ids.aminmax();
    if (lowest.item<int64_t>() >= 0 && highest.item<int64_t>() < count) continue;
    const auto at = ids.lt(0).logical_or(ids.ge(count)).nonzero()[0].item<int64_t>();
    TORCH_CHECK(false, who, ": edge_index[", row, "][", at, "] is ", ids[at].item<int64_t>(),
                "; expected 0 <= index < ", count, ", the number of ",
                row == 0 ? "source" : "target", " nodes");
  }
}

/// The same plan as the CPU's counting sort gives, made on the tensor's own device.
static std::vector<Tensor> plan_graph_with_aten(const Tensor& edge_index, int64_t num_src,
                                                int64_t num_dst) {
  const Tensor edges = edge_index.to(at::kLong).contiguous();
  const Grouping by_source = group_with_aten(edges[0], edges[1], num_src);
  const Tensor positions =
      at::empty_like(by_source.edge_ids)
          .scatter_(0, by_source.edge_ids, at::arange(edges.size(1), edges.options()));
  return assemble(group_with_aten(edges[1], edges[0], num_dst), by_source, positions);
}

std::vector<Tensor> plan_graph(const Tensor& edge_index, int64_t num_src, int64_t num_dst) {
  if (!edge_index.is_cpu() || is_gpu(edge_index.device()))
    return plan_graph_with_aten(edge_index, num_src, num_dst);
  const Tensor edges = dense(edge_index, at::kLong);
  const int64_t count = edges.size(1);
  const auto empty_side = [&](int64_t rows) {
    return Grouping{at::zeros({rows + 1}, edges.options()),
                    new_buffer({count}, edges.options().dtype(at::kInt)),
                    new_buffer({count}, edges.options())};
  };
  const Grouping by_target = empty_side(num_dst);
  const Grouping by_source = empty_side(num_src);
  const Tensor positions = new_buffer({count}, edges.options());
  const auto* sources = edges.const_data_ptr<int64_t>();
  const int64_t* targets = sources + count;
  kernels::cpu::parallel_tasks(2, [&](int64_t side, int) {
    if (side == GraphPlan::ByTarget) {
      count_and_place(targets, sources, by_target, nullptr);
    } else {
      count_and_place(sources, targets, by_source, positions.mutable_data_ptr<int64_t>());
    }
  });
  return assemble(by_target, by_source, positions);
}

GraphPlan::GraphPlan(const ArgumentCheck& check, at::TensorList tensors) : tensors_(tensors) {
  constexpr const char* kAdvice = "; pass the result of graph_plan unchanged";
  TORCH_CHECK(tensors.size() == kSize, check.op(), ": the plan has ", tensors.size(),
              " tensors, not ", kSize, kAdvice);
  for (size_t i = 0; i < kSize; ++i) {
    check.placed("the graph", tensors[i]);
    const at::ScalarType type = i % kArrays == Neighbors && i + 1 < kSize ? at::kInt : at::kLong;
    TORCH_CHECK(tensors[i].scalar_type() == type && tensors[i].dim() == (i + 1 == kSize ? 3 : 1) &&
                    tensors[i].is_contiguous(),
                check.op(), ": tensor ", i, " of the plan has the wrong type or layout", kAdvice);
  }
  for (const Side side : {ByTarget, BySource}) {
    const auto size = [&](Array array) { return get(side, array).sym_size(0); };
    TORCH_CHECK(size(Offsets) >= 1 && size(Neighbors) == edges() && size(EdgeIds) == edges() &&
                    size(HubPieces) == size(HubRows) + 1 &&
                    size(PieceHubs) == tensors.back().sym_size(side) &&
                    tensors.back().sym_size(2) == 0,
                check.op(), ": the sizes of the plan's tensors disagree", kAdvice);
  }
}

kernels::gat::Adjacency GraphPlan::adjacency(Side side) const {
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

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def("graph_plan(Tensor edge_index, int num_src, int num_dst) -> Tensor[]");
  m.impl("graph_plan", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(graph_plan));
}

}  // namespace hearth::detail
