// A neighbourhood's sum and maximum for one instruction set. params.hpp has the mathematics.
#include "aggregate/params.hpp"
#include "graph/cpu_gather.hpp"
#include "graph/cpu_hubs.hpp"
#include "graph/cpu_tiles.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

using aggregate::Factors;
using aggregate::Rows;
using aggregate::RunningMax;

/// A maximum needs two registers a slot, and so does its backward.
constexpr int kMaxSlots = kVectorRegisters / 4;

template <class A>
HEARTH_INLINE A factor_at(const void* factors, int64_t index) {
  return factors != nullptr ? static_cast<const A*>(factors)[index] : 1;
}

template <class A>
HEARTH_INLINE void find_edge_weights(const Rows& p, const Factors& factors, const Batch& batch,
                                     A* weights) {
  // A piece takes its row's factor here, since the sum of the pieces knows of none.
  const A common = batch.piece >= 0 ? factor_at<A>(factors.of_row, batch.first_row) : 1;
  for (int e = 0; e < batch.edges; ++e) weights[e] = common;
  if (const A* of_neighbor = static_cast<const A*>(factors.of_neighbor)) {
    const int32_t* neighbors = p.adjacency.neighbors + batch.first_edge;
    for (int e = 0; e < batch.edges; ++e) weights[e] *= of_neighbor[neighbors[e]];
  }
  if (const A* of_edge = static_cast<const A*>(factors.of_edge)) {
    const int64_t* edge_ids = p.adjacency.edge_ids + batch.first_edge;
    for (int e = 0; e < batch.edges; ++e) weights[e] *= of_edge[edge_ids[e]];
  }
}

template <class T>
void sum_as(const Rows& p, const Factors& factors) {
  using A = Accumulator<T>;
  for_each_batch(p.adjacency, p.edges, p.width, [&](const Batch& batch) {
    A weights[graph::kPieceEdges];
    A row_factors[kBatchRows];
    find_edge_weights(p, factors, batch, weights);
    for (int row = 0; row < batch.rows; ++row)
      row_factors[row] = factor_at<A>(factors.of_row, batch.first_row + row);
    auto g = make_gather<T>({p.adjacency, p.edges, /*heads=*/1, p.width}, batch, /*head=*/0,
                            /*group=*/1, p.features, p.out, p.piece_rows);
    g.weights = weights;
    g.normalizers = row_factors;
    gather_sums(g);
  });
  sum_hub_pieces(p.adjacency, p.dtype, p.piece_rows, p.out, p.width);
}

template <class T>
void edge_dots_as(const aggregate::EdgeDots& p) {
  using A = Accumulator<T>;
  const graph::Adjacency& adjacency = p.plan.by_target;
  const T* x = static_cast<const T*>(p.x);
  for_each_batch(adjacency, p.plan.edges, p.width, [&](const Batch& batch) {
    const int32_t* sources = adjacency.neighbors + batch.first_edge;
    const int32_t* upcoming =
        batch.ahead(adjacency.neighbors, p.plan.edges, prefetch_distance(p.width * sizeof(T)));
    for (int row = 0; row < batch.rows; ++row) {
      const T* grad = static_cast<const T*>(p.grad_out) + (batch.first_row + row) * p.width;
      const A row_factor = factor_at<A>(p.factors.of_row, batch.first_row + row);
      for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e) {
        prefetch_row(x + upcoming[e] * p.width, p.width);
        static_cast<A*>(p.dots)[adjacency.edge_ids[batch.first_edge + e]] =
            head_dots<1>(grad, x + sources[e] * p.width, p.width) * row_factor *
            factor_at<A>(p.factors.of_neighbor, sources[e]);
      }
    }
  });
}

/// Stores one vector of a batch's result: a row's as `T`, and a piece's as it is.
template <class T, class V>
HEARTH_INLINE void store_result(const Rows& p, const Batch& batch, int64_t offset, V value) {
  if (batch.piece < 0) {
    store(static_cast<T*>(p.out) + batch.first_row * p.width + offset, value);
  } else {
    store(static_cast<Accumulator<T>*>(p.piece_rows) + batch.piece * p.width + offset, value);
  }
}

template <class T, int W, int Slots, bool Plain>
[[gnu::noinline]] void max_tile(const Rows& p, const aggregate::Ties& ties, const Batch& batch,
                                Tile<W, 1, Slots, Plain> tile) {
  using A = Accumulator<T>;
  using V = Vec<A, W>;
  const int64_t width = p.width;
  const Columns<T, W, Slots, Plain> columns(tile, width);
  const T* x = static_cast<const T*>(p.features);
  const int32_t* sources = p.adjacency.neighbors + batch.first_edge;
  const int32_t* upcoming =
      batch.ahead(p.adjacency.neighbors, p.edges, 2 * prefetch_distance(width * sizeof(T)));
  A* counts = batch.result<A>(ties.of_rows, ties.of_pieces, width);
  const V one = splat<V>(A{1});
  for (int row = 0; row < batch.rows; ++row) {
    RunningMax<A, V> best[Slots];
    const int end = batch.starts[row + 1];
    for (int e = batch.starts[row]; e < end; ++e) {
      columns.prefetch_in(x + upcoming[e] * width);
#pragma GCC unroll 8
      for (int s = 0; s < Slots; ++s)
        best[s].add(load<W>(x + sources[e] * width + columns[s]), one);
    }
    const bool is_empty = batch.starts[row] == end;
#pragma GCC unroll 8
    for (int s = 0; s < Slots; ++s) {
      store_result<T>(p, batch, row * width + columns[s], is_empty ? V{} : best[s].value);
      store(counts + row * width + columns[s], max(best[s].ties, one));
    }
  }
}

template <class T>
void merge_maxima(const Rows& p, const aggregate::Ties& ties, int64_t hub) {
  using A = Accumulator<T>;
  const int64_t row = p.adjacency.hub_rows[hub];
  for_each_vector<A>(p.width, [&](int64_t c, auto lanes) {
    RunningMax<A, Vec<A, lanes>> best;
    for (int64_t k = p.adjacency.hub_pieces[hub]; k < p.adjacency.hub_pieces[hub + 1]; ++k) {
      best.add(load<lanes>(static_cast<const A*>(p.piece_rows) + k * p.width + c),
               load<lanes>(static_cast<const A*>(ties.of_pieces) + k * p.width + c));
    }
    store(static_cast<T*>(p.out) + row * p.width + c, best.value);
    store(static_cast<A*>(ties.of_rows) + row * p.width + c,
          max(best.ties, splat<Vec<A, lanes>>(A{1})));
  });
}

template <class T, int W, int Slots, bool Plain>
[[gnu::noinline]] void max_backward_tile(const Rows& p, const aggregate::MaxBackward& b,
                                         const Batch& batch, Tile<W, 1, Slots, Plain> tile) {
  using A = Accumulator<T>;
  using V = Vec<A, W>;
  const int64_t width = p.width;
  const Columns<T, W, Slots, Plain> columns(tile, width);
  const Columns<A, W, Slots, Plain> share_columns(tile, width);
  const T* maxima = static_cast<const T*>(p.features);
  const A* shares = static_cast<const A*>(b.shares);
  const T* x = static_cast<const T*>(b.x) + batch.first_row * width;
  const int32_t* targets = p.adjacency.neighbors + batch.first_edge;
  const int32_t* upcoming =
      batch.ahead(p.adjacency.neighbors, p.edges, prefetch_distance(width * sizeof(T)));
  for (int row = 0; row < batch.rows; ++row) {
    V own[Slots];
    V total[Slots] = {};
#pragma GCC unroll 8
    for (int s = 0; s < Slots; ++s) own[s] = load<W>(x + row * width + columns[s]);
    const int end = batch.starts[row + 1];
    for (int e = batch.starts[row]; e < end; ++e) {
      columns.prefetch_in(maxima + upcoming[e] * width);
      share_columns.prefetch_in(shares + upcoming[e] * width);
#pragma GCC unroll 8
      for (int s = 0; s < Slots; ++s) {
        const int64_t at = targets[e] * width + columns[s];
        const V share = load<W>(shares + at);
        total[s] += load<W>(maxima + at) == own[s] ? share : V{};
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < Slots; ++s) store_result<T>(p, batch, row * width + columns[s], total[s]);
  }
}

/// Calls `body(batch, tile)` over the whole graph.
template <class T, class F>
void for_each_max_tile(const Rows& p, const F& body) {
  for_each_batch(p.adjacency, p.edges, p.width, [&](const Batch& batch) {
    for_each_tile<Accumulator<T>, kMaxSlots, /*MostHeads=*/1>(
        1, p.width, [&](auto tile) { body(batch, tile); });
  });
}

void sum(const Rows& p, const Factors& factors, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { sum_as<T>(p, factors); });
}

void edge_dots(const aggregate::EdgeDots& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { edge_dots_as<T>(p); });
}

void maximum(const Rows& p, const aggregate::Ties& ties, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    for_each_max_tile<T>(p,
                         [&](const Batch& batch, auto tile) { max_tile<T>(p, ties, batch, tile); });
    parallel_tasks(p.adjacency.hubs, [&](int64_t hub, int) { merge_maxima<T>(p, ties, hub); });
  });
}

void max_backward(const Rows& p, const aggregate::MaxBackward& b, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    for_each_max_tile<T>(
        p, [&](const Batch& batch, auto tile) { max_backward_tile<T>(p, b, batch, tile); });
  });
  sum_hub_pieces(p.adjacency, p.dtype, p.piece_rows, p.out, p.width);
}

}  // namespace

extern const aggregate::Kernels aggregate_kernels{sum, edge_dots, maximum, max_backward};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
