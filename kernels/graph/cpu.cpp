// The parts of the traversal that are compiled once for each instruction set.
#include "graph/cpu_edge_values.hpp"
#include "graph/cpu_gather.hpp"
#include "graph/cpu_hubs.hpp"
#include "graph/cpu_tiles.hpp"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

/// Sums each of `products` across its lanes, a whole vector of edges at a time, into `dots`. These
/// are `stride` apart, and with `add` they hold the sums of earlier channels.
template <class V, class A>
HEARTH_INLINE void finish_dots(V* products, int edges, A* dots, int stride, bool add) {
  constexpr int W = kLanesOf<V>;
  for (int e = edges; e % W != 0; ++e) products[e] = V{};
  for (int e = 0; e < edges; e += W, dots += W * stride) {
    const V sums = sum_each<W>(products + e);
    if (stride == 1) {
      store(dots, add ? sums + load<W>(dots) : sums);
    } else {
      for (int k = 0; k < min(W, edges - e); ++k)
        dots[k * stride] = add ? sums[k] + dots[k * stride] : sums[k];
    }
  }
}

template <bool Dots, class T, int W, int Heads, int Vectors, bool Plain>
[[gnu::noinline]] void gather_tile(const Gather<T>& args, Tile<W, Heads, Vectors, Plain> tile) {
  using A = Accumulator<T>;
  using V = Vec<A, W>;
  constexpr int kSlots = Heads * Vectors;
  constexpr int kRowsAhead = 2;
  // A dot product ends in a sum across lanes, which is cheap only for several vectors at once. With
  // one head an edge has only one vector, so that waits for those of the other edges.
  constexpr bool kDotsWait = Dots && Heads == 1 && W > 1;
  V waiting[kDotsWait ? graph::kPieceEdges : 1];
  const Gather<T> g = args;  // A local copy, which no store below can alias.
  const Columns<T, W, kSlots, Plain> columns(tile, g.stride);
  const T* features = g.features + columns[0];
  const int rows = g.batch->rows;
  const int* starts = g.batch->starts;
  for (int row = 0; row < rows; ++row) {
    const int64_t later_row = min(row + kRowsAhead, rows - 1) * g.stride + columns[0];
    if (g.piece_out == nullptr) columns.prefetch_from(g.out + later_row);
    V acc[kSlots] = {};
    V own[kSlots];
    if constexpr (Dots) {
      columns.prefetch_from(g.own_features + later_row);
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s)
        own[s] = tile.without_overlap(s, load<W>(g.own_features + row * g.stride + columns[s]));
    }
    const int64_t end = starts[row + 1];
    for (int64_t e = starts[row]; e < end; ++e) {
      const T* neighbor = features + g.neighbors[e] * g.stride;
      const A* weights = g.weights + e * g.group + tile.head;
      if (g.upcoming != nullptr) columns.prefetch_from(features + g.upcoming[e] * g.stride);
      V products[Heads];
#pragma GCC unroll 8
      for (int s = 0; s < kSlots; ++s) {
        const V value = load<W>(neighbor + columns.from_first(s));
        acc[s] += weights[s / Vectors] * value;
        if constexpr (Dots) {
          V& product = products[s / Vectors];
          product = s % Vectors == 0 ? own[s] * value : product + own[s] * value;
        }
      }
      if constexpr (kDotsWait) {
        waiting[e] = products[0];
      } else if constexpr (Dots) {
        A* dots = g.dots + e * g.group + tile.head;
        const Vec<A, Heads> part = sum_each<Heads>(products);
        store(dots, tile.channel == 0 ? part : part + load<Heads>(dots));
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < kSlots; ++s) {
      if (g.piece_out != nullptr) {
        store(g.piece_out + columns[s], acc[s]);
      } else {
        if (g.normalizers != nullptr)
          acc[s] *= g.normalizers[row * g.group + tile.head + s / Vectors];
        store(g.out + row * g.stride + columns[s], acc[s]);
      }
    }
  }
  if constexpr (kDotsWait)
    finish_dots(waiting, g.batch->edges, g.dots + tile.head, g.group, tile.channel > 0);
}

template <class T>
void sum_pieces_as(const graph::Adjacency& adjacency, const void* parts, void* out, int64_t width) {
  using A = Accumulator<T>;
  constexpr int64_t kTaskHubs = 16;
  parallel_tasks(ceil_div(adjacency.hubs, kTaskHubs), [&](int64_t task, int) {
    const int64_t end = min((task + 1) * kTaskHubs, adjacency.hubs);
    for (int64_t hub = task * kTaskHubs; hub < end; ++hub) {
      for_each_vector<A>(width, [&](int64_t c, auto lanes) {
        Vec<A, lanes> total{};
        for (int64_t k = adjacency.hub_pieces[hub]; k < adjacency.hub_pieces[hub + 1]; ++k) {
          total += load<lanes>(static_cast<const A*>(parts) + k * width + c);
        }
        store(static_cast<T*>(out) + adjacency.hub_rows[hub] * width + c, total);
      });
    }
  });
}

template <class T>
void merge_softmax_hub(const graph::Adjacency& adjacency, int64_t heads, int64_t channels,
                       const graph::SoftmaxSums& sums, int64_t hub) {
  using A = Accumulator<T>;
  const int64_t row = adjacency.hub_rows[hub];
  const int64_t first = adjacency.hub_pieces[hub];
  const int64_t pieces = adjacency.hub_pieces[hub + 1] - first;
  for (int64_t h = 0; h < heads; ++h) {
    A* piece_stats = static_cast<A*>(sums.piece_stats) + first * graph::kStats * heads + h;
    OnlineSoftmax<A> softmax;
    for (int64_t k = 0; k < pieces; ++k)
      softmax.raise_max(piece_stats[graph::kStats * k * heads], exp<A>);
    for (int64_t k = 0; k < pieces; ++k) {
      A* stats = piece_stats + graph::kStats * k * heads;
      const OnlineSoftmax<A> piece{.row_max = stats[0], .sum = stats[heads]};
      stats[0] = softmax.merge(piece, exp<A>);  // The piece's factor replaces its maximum.
    }
    const A normalizer = softmax.normalizer();
    A* stats = static_cast<A*>(sums.stats) + row * graph::kStats * heads + h;
    stats[0] = softmax.row_max;
    stats[heads] = normalizer;
    const A* parts = static_cast<const A*>(sums.piece_rows) + (first * heads + h) * channels;
    T* out = static_cast<T*>(sums.out) + (row * heads + h) * channels;
    for_each_vector<A>(channels, [&](int64_t c, auto width) {
      Vec<A, width> total{};
      for (int64_t k = 0; k < pieces; ++k) {
        total +=
            piece_stats[graph::kStats * k * heads] * load<width>(parts + k * heads * channels + c);
      }
      store(out + c, total * normalizer);
    });
  }
}

template <class A>
void sum_values_as(const graph::Adjacency& adjacency, int64_t edges, const graph::EdgeSums& p) {
  constexpr int kEdgeValueLookahead = 128;
  const int64_t heads = p.heads;
  for_each_batch(adjacency, edges, heads, [&](const Batch& batch) {
    const int64_t* at = p.positions + batch.first_edge;
    const int64_t* upcoming = batch.ahead(p.positions, edges, kEdgeValueLookahead);
    A* sums = batch.result<A>(p.sums, p.piece_sums, heads);
    for_each_group<A>(heads, [&](int64_t head, auto size) {
      const A* column = static_cast<const A*>(p.values) + head;
      EdgeValues<A, size> values;
      const int count = batch.edges;
      for (int e = 0; e < count; ++e) {
        prefetch(column + upcoming[e] * heads);
        values.set(e, load<size>(column + at[e] * heads));
      }
      values.pad(count);
      for (int row = 0; row < batch.rows; ++row)
        store(sums + row * heads + head, values.row_sum(batch, row));
    });
  });
  sum_pieces_as<A>(adjacency, p.piece_sums, p.sums, heads);
}

}  // namespace

template <class T>
void gather_sums(const Gather<T>& g) {
  for_each_tile<Accumulator<T>>(g.group, g.channels,
                                [&](auto tile) { gather_tile</*Dots=*/false>(g, tile); });
}

template <class T>
void gather_sums_and_dots(const Gather<T>& g) {
  for_each_tile<Accumulator<T>>(g.group, g.channels,
                                [&](auto tile) { gather_tile</*Dots=*/true>(g, tile); });
}

template void gather_sums(const Gather<float>&);
template void gather_sums(const Gather<double>&);
template void gather_sums(const Gather<Half>&);
template void gather_sums(const Gather<BFloat16>&);
template void gather_sums_and_dots(const Gather<float>&);
template void gather_sums_and_dots(const Gather<double>&);
template void gather_sums_and_dots(const Gather<Half>&);
template void gather_sums_and_dots(const Gather<BFloat16>&);

void sum_hub_pieces(const graph::Adjacency& adjacency, DType dtype, const void* parts, void* out,
                    int64_t width) {
  with_type(dtype, [&]<class T>(T) { sum_pieces_as<T>(adjacency, parts, out, width); });
}

void merge_softmax_hubs(const graph::Adjacency& adjacency, DType dtype, int64_t heads,
                        int64_t channels, const graph::SoftmaxSums& sums) {
  parallel_tasks(adjacency.hubs, [&](int64_t hub, int) {
    with_type(dtype,
              [&]<class T>(T) { merge_softmax_hub<T>(adjacency, heads, channels, sums, hub); });
  });
}

void sum_edge_values(const graph::Adjacency& adjacency, int64_t edges, DType dtype,
                     const graph::EdgeSums& sums) {
  with_type(dtype, [&]<class T>(T) { sum_values_as<Accumulator<T>>(adjacency, edges, sums); });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
