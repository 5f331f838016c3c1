// Gives the passes a batch's rows in the accumulator type, with the edge features added in. Rows
// that need neither are read in place. The others are copied to the thread's scratch, which stays
// in cache.
#pragma once

#include "graph/cpu_gather.hpp"
#include "graph_attention/cpu_passes.hpp"
#include "graph_attention/params.hpp"
#include "platform/cpu/multiply.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

static_assert(graph_attention::kProjectionMultiple % kProductColumns == 0);

/// The values of scratch that one thread needs. A batch holds at most this many buffers at once.
HEARTH_INLINE int64_t staging_per_thread(const graph_attention::Problem& p) {
  constexpr int64_t kRowBuffers = 4;
  constexpr int64_t kEdgeBuffers = 3;
  const bool in_place = p.dtype == graph::accumulator_of(p.dtype) && p.edge_dim == 0;
  if (in_place) return kBatchRows * p.projection_stride();
  return (kRowBuffers * kBatchRows + kEdgeBuffers * graph::kPieceEdges) * p.projection_stride() +
         graph::kPieceEdges * p.edge_dim;
}

/// The neighbours' rows for the edges of a batch.
template <class A>
struct NeighborRows {
  const A* data;
  bool is_staged;  ///< If so, row e belongs to edge e.
  /// The first pass over each group of heads brings their rows into cache. This counts those heads.
  int64_t heads_in_cache = 0;
};

template <class A>
class Staging {
 public:
  Staging(const graph_attention::Problem& p, const graph::Adjacency& adjacency, const Batch& batch)
      : p_(p),
        adjacency_(adjacency),
        batch_(batch),
        free_(static_cast<A*>(p.staging) + batch.thread * staging_per_thread(p)) {}

  /// Scratch for a value in each channel of each of the batch's rows.
  A* row_buffer() { return take(batch_.rows * p_.projection_stride()); }

  /// The batch's own rows of `features`.
  const A* own(const void* features) {
    const int64_t first = batch_.first_row * p_.width();
    if (is_native()) return static_cast<const A*>(features) + first;
    A* rows = row_buffer();
    with_stored_type([&]<class T>(T) {
      copy(static_cast<const T*>(features) + first, rows, batch_.rows * p_.width());
    });
    return rows;
  }

  /// The projected edge features as [edge][projection_stride()], or null if there are none.
  const A* projected_edges() {
    if (p_.edge_dim == 0) return nullptr;
    const int64_t stride = p_.projection_stride();
    A* projected = take(batch_.edges * stride);
    A* attr = take(graph::kPieceEdges * p_.edge_dim);
    const int64_t* edge_ids = adjacency_.edge_ids + batch_.first_edge;
    for (int e = 0; e < batch_.edges; ++e)
      copy(static_cast<const A*>(p_.edge_attr) + edge_ids[e] * p_.edge_dim, attr + e * p_.edge_dim,
           p_.edge_dim);
    multiply(Product<A>{.rows = batch_.edges,
                        .columns = stride,
                        .depth = p_.edge_dim,
                        .a = attr,
                        .a_row = p_.edge_dim,
                        .a_column = 1,
                        .b = static_cast<const A*>(p_.edge_projection),
                        .b_row = stride,
                        .c = projected,
                        .c_row = stride});
    return projected;
  }

  /// The neighbours' rows of `features`, plus `projected` unless that is null.
  NeighborRows<A> neighbors(const void* features, const A* projected) {
    if (is_native() && projected == nullptr) return {static_cast<const A*>(features), false};
    A* rows = take(batch_.edges * p_.projection_stride());
    with_stored_type([&]<class T>(T) { stage(static_cast<const T*>(features), projected, rows); });
    return {rows, true};
  }

  /// Where the passes write the batch's part of a result. `finish` completes that.
  A* result(void* for_rows, void* for_pieces) {
    return is_native() || batch_.piece >= 0 ? batch_.result<A>(for_rows, for_pieces, p_.width())
                                            : row_buffer();
  }

  void finish(const A* result, void* for_rows) const {
    if (is_native() || batch_.piece >= 0) return;
    with_stored_type([&]<class T>(T) {
      copy(result, static_cast<T*>(for_rows) + batch_.first_row * p_.width(),
           batch_.rows * p_.width());
    });
  }

  /// The next pass over `rows`, for `group` heads from `head`.
  Pass<A> pass(const A* own, NeighborRows<A>& rows, int64_t head, int group) {
    const int64_t column = head * p_.channels;
    const bool additive = p_.is_additive();
    return {.batch = &batch_,
            .channels = p_.channels,
            .stride = p_.width(),
            .group = group,
            .own = own != nullptr ? own + column : nullptr,
            .features = rows.data + column,
            .neighbors = rows.is_staged ? kInOrder.at : adjacency_.neighbors + batch_.first_edge,
            .upcoming = upcoming(rows, head + group),
            .att = additive ? static_cast<const A*>(p_.att) + column : nullptr,
            .factor = static_cast<A>(additive ? p_.negative_slope : p_.scale)};
  }

  /// A pass that writes each row's sum of `weights` times `rows` to `out`. `normalizers` multiply
  /// the sums of whole rows.
  void sum(NeighborRows<A>& rows, int64_t head, int group, const A* weights, const A* normalizers,
           A* out) {
    const Pass<A> from = pass(nullptr, rows, head, group);
    Gather<A> g{};
    g.batch = &batch_;
    g.neighbors = from.neighbors;
    g.upcoming = from.upcoming;
    g.channels = from.channels;
    g.stride = from.stride;
    g.group = group;
    g.weights = weights;
    g.normalizers = normalizers;
    g.features = from.features;
    (batch_.piece < 0 ? g.out : g.piece_out) = out + head * p_.channels;
    gather_sums(g);
  }

 private:
  struct InOrder {
    constexpr InOrder() {
      for (int e = 0; e < graph::kPieceEdges; ++e) at[e] = e;
    }
    int32_t at[graph::kPieceEdges] = {};
  };
  static constexpr InOrder kInOrder{};

  [[nodiscard]] bool is_native() const { return p_.dtype == graph::accumulator_of(p_.dtype); }

  template <class F>
  void with_stored_type(const F& body) const {
    with_type(p_.dtype, [&]<class T>(T type) {
      if constexpr (std::is_same_v<Accumulator<T>, A>) body(type);
    });
  }

  A* take(int64_t count) {
    free_ += count;
    return free_ - count;
  }

  template <class From, class To>
  static void copy(const From* from, To* to, int64_t count) {
    for_each_vector<A>(count, [&](int64_t i, auto lanes) { store(to + i, load<lanes>(from + i)); });
  }

  template <class T>
  void stage(const T* features, const A* projected, A* rows) const {
    const int64_t width = p_.width();
    const int64_t stride = p_.projection_stride();
    const int32_t* ids = adjacency_.neighbors + batch_.first_edge;
    const int32_t* ahead =
        batch_.ahead(adjacency_.neighbors, p_.plan.edges, prefetch_distance(width * sizeof(T)));
    for (int e = 0; e < batch_.edges; ++e) {
      prefetch_row(features + ahead[e] * width, width);
      const T* from = features + ids[e] * width;
      for_each_vector<A>(width, [&](int64_t c, auto lanes) {
        const auto value = load<lanes>(from + c);
        store(rows + e * width + c,
              projected != nullptr ? value + load<lanes>(projected + e * stride + c) : value);
      });
    }
  }

  const int32_t* upcoming(NeighborRows<A>& rows, int64_t end_head) const {
    if (rows.is_staged || rows.heads_in_cache >= end_head) return nullptr;
    rows.heads_in_cache = end_head;
    return batch_.ahead(adjacency_.neighbors, p_.plan.edges,
                        prefetch_distance(p_.width() * sizeof(A)));
  }

  const graph_attention::Problem& p_;
  const graph::Adjacency& adjacency_;
  const Batch& batch_;
  A* free_;
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
