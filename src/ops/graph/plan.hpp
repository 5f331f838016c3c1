// A graph's plan: its edges in CSR form, by target and by source. kernels/graph/adjacency.hpp has
// the arrays, and says what hubs and pieces are.
#pragma once

#include <hearth/ops/graph.hpp>

#include <vector>

#include "graph/adjacency.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// The sizes of a plan's arrays that depend on the degrees, for one side.
struct HubCount {
  int64_t hubs = 0;
  int64_t pieces = 0;
};

struct HubCounts {
  HubCount by_source;
  HubCount by_target;
};

/// The counts that the host needs to size a plan, with and without self loops. They come from a
/// GPU in one read.
struct EdgeCensus {
  HubCounts hubs{};
  HubCounts hubs_with_self_loops{};
  int64_t loops = 0;
  bool same_as_known = false;  ///< Whether the edges equal `take_census`'s `known`.
};

/// Whether the host can read tensors on `device` without waiting.
bool is_host(c10::Device device);

/// Throws unless `edge_index` is a [2, E] integer tensor.
void check_edge_layout(const char* who, const Tensor& edge_index);
/// The same, and unless the node counts are in range.
void check_edge_layout(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst);

/// Throws unless each index is within its node count. It waits for a GPU several times.
void check_edge_values(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst);

/// Checks as `check_edge_values` does, and counts, with one wait. `known`, unless undefined, has
/// the same shape and device, and is compared with `edge_index`.
EdgeCensus take_census(const char* who, const Tensor& edge_index, int64_t num_src, int64_t num_dst,
                       const Tensor& known = {});

/// The plan of checked edges. Given `hubs`, it does not wait for a GPU.
std::vector<Tensor> plan_graph(const Tensor& edge_index, int64_t num_src, int64_t num_dst,
                               const std::optional<HubCounts>& hubs = {});

/// Throws unless `edge_weight` is [edges] or [edges, 1].
void check_weight_shape(const char* who, const Tensor& edge_weight, const c10::SymInt& edges);

/// The positions of the `count` true values of a vector, found without a wait.
Tensor true_positions(const Tensor& flags, int64_t count);

/// A view of a plan's list of tensors, which gives each its name.
class GraphPlan {
 public:
  enum Side : uint8_t { ByTarget, BySource };
  enum Array : uint8_t { Offsets, Neighbors, EdgeIds, HubRows, HubPieces, PieceHubs, kArrays };
  // Two more tensors follow the arrays of both sides.
  static constexpr size_t kSourcePositions = size_t{2} * kArrays;
  /// It has no elements, and the shape [pieces by target, pieces by source, 0]. That lets the
  /// lengths of the `PieceHubs` arrays be checked without reading from a device.
  static constexpr size_t kPieceCounts = kSourcePositions + 1;
  static constexpr size_t kSize = kPieceCounts + 1;

  /// Checks the count, types, sizes and device, but not the contents.
  GraphPlan(const ArgumentCheck& check, at::TensorList tensors);
  /// Plans `graph`, which must outlive this.
  explicit GraphPlan(const Graph& graph) : tensors_(graph.plan()) {}

  /// For `TracedPlanner`: the hubs and the pieces by target, and then by source.
  static constexpr int64_t kHubSizes = 4;
  static std::vector<int64_t> hub_sizes(at::TensorList plan);
  /// A plan without values.
  static std::vector<Tensor> empty(const Tensor& like, const c10::SymInt& num_src,
                                   const c10::SymInt& num_dst, const c10::SymInt& edges,
                                   c10::SymIntArrayRef hub_sizes);

  [[nodiscard]] const Tensor& get(Side side, Array array) const {
    return tensors_[index_of(side, array)];
  }
  [[nodiscard]] const Tensor& source_positions() const { return tensors_[kSourcePositions]; }
  [[nodiscard]] c10::SymInt rows(Side side) const { return get(side, Offsets).sym_size(0) - 1; }
  [[nodiscard]] c10::SymInt edges() const { return source_positions().sym_size(0); }
  [[nodiscard]] kernels::graph::Adjacency adjacency(Side side) const;
  [[nodiscard]] kernels::graph::Plan for_kernels() const;
  [[nodiscard]] at::TensorList tensors() const { return tensors_; }
  /// [targets], int64.
  [[nodiscard]] Tensor in_degrees() const;

 private:
  static size_t index_of(Side side, Array array) {
    return static_cast<size_t>(side) * kArrays + array;
  }

  at::TensorList tensors_;
};

}  // namespace hearth::detail
