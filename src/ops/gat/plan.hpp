// A graph's plan: its edges grouped by target and by source. kernels/gat/params.hpp has the arrays.
#pragma once

#include <vector>

#include "gat/params.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// Throws unless `edge_index` is a [2, E] integer tensor within the node counts.
void check_edges(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst);

/// The plan of edges that `check_edges` accepted.
std::vector<Tensor> plan_graph(const Tensor& edge_index, int64_t num_src, int64_t num_dst);

/// Names the tensors of a plan.
class GraphPlan {
 public:
  enum Side : uint8_t { ByTarget, BySource };
  enum Array : uint8_t { Offsets, Neighbors, EdgeIds, HubRows, HubPieces, PieceHubs, kArrays };
  static constexpr size_t kSize = 2 * kArrays + 2;

  /// Checks the count, types, sizes and device, but not the contents.
  GraphPlan(const ArgumentCheck& check, at::TensorList tensors);

  [[nodiscard]] const Tensor& get(Side side, Array array) const {
    return tensors_[static_cast<size_t>(side) * kArrays + array];
  }
  [[nodiscard]] const Tensor& source_positions() const { return tensors_[kSize - 2]; }
  [[nodiscard]] c10::SymInt rows(Side side) const { return get(side, Offsets).sym_size(0) - 1; }
  [[nodiscard]] c10::SymInt edges() const { return source_positions().sym_size(0); }
  [[nodiscard]] kernels::gat::Adjacency adjacency(Side side) const;

 private:
  at::TensorList tensors_;
};

}  // namespace hearth::detail
