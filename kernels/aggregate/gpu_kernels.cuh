// A neighbourhood's sum and maximum on the GPU. params.hpp has the mathematics. Each thread owns
// one pack of one item, so neighbouring threads read neighbouring bytes of a neighbour's row.
#pragma once

#include "aggregate/params.hpp"
#include "graph/gpu_items.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::aggregate {

using namespace graph;
using namespace kernels::aggregate;

HEARTH_DEVICE float factor_at(const void* factors, int64_t index) {
  return factors != nullptr ? read(factors, index) : 1;
}

/// A thread's item and its columns in that.
template <int N>
struct Share {
  HEARTH_DEVICE Share(const Rows& p, int64_t thread) : Share(p, Place(thread, 1, p.width / N)) {}
  HEARTH_DEVICE Share(const Rows& p, const Place& place)
      : item(item_at(p.adjacency, place.index)), column(place.slot * N) {}

  Item item;
  int64_t column;
};

template <class T, int N>
struct Sum : FlatKernel {
  Rows p;
  Factors factors;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const auto [item, column] = Share<N>(p, thread_in(block));
    if (!item.valid) return;
    Pack<float, N> total{};
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      Pack<T, N> rows[kEdgesAtOnce];
      float weights[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t neighbor = p.adjacency.neighbors[item.position(first, u)];
        rows[u] = load_pack<N>(static_cast<const T*>(p.features) + neighbor * p.width + column);
        weights[u] = factor_at(factors.of_neighbor, neighbor);
      }
      if (factors.of_edge != nullptr) {
        HEARTH_UNROLL
        for (int u = 0; u < kEdgesAtOnce; ++u)
          weights[u] *= read(factors.of_edge, p.adjacency.edge_ids[item.position(first, u)]);
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u < item.end) add_scaled(total, weights[u], to_floats(rows[u]));
      }
    }
    // A piece takes its row's factor too, since the sum of the pieces knows of none.
    const float row_factor = factor_at(factors.of_row, item.row);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) total[i] *= row_factor;
    item.template store<T>(p.out, p.piece_rows, p.width, column, total);
  }
};

/// A lane group for each edge. Neighbouring edges share their target, whose row stays in cache.
template <class T, int N>
struct DotEdges : FlatKernel {
  EdgeDots p;
  int group_width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), 1, group_width);
    if (place.index >= p.plan.edges) return;
    const Edge edge = edge_at(p.plan, place.index);
    float total = 0;
    for (int64_t c = place.slot * N; c < p.width; c += int64_t{group_width} * N) {
      total += dot(load_floats<N>(static_cast<const T*>(p.grad_out) + edge.target * p.width + c),
                   load_floats<N>(static_cast<const T*>(p.x) + edge.source * p.width + c));
    }
    total = LaneGroup{group_width}.sum(total);
    if (place.slot != 0) return;
    static_cast<float*>(p.dots)[edge.id] = total * factor_at(p.factors.of_row, edge.target) *
                                           factor_at(p.factors.of_neighbor, edge.source);
  }
};

template <class T, int N>
struct Max : FlatKernel {
  Rows p;
  Ties ties;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const auto [item, column] = Share<N>(p, thread_in(block));
    if (!item.valid) return;
    RunningMax<float> best[N];
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      Pack<T, N> rows[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t source = p.adjacency.neighbors[item.position(first, u)];
        rows[u] = load_pack<N>(static_cast<const T*>(p.features) + source * p.width + column);
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) best[i].add(to_float(rows[u][i]), first + u < item.end ? 1 : 0);
      }
    }
    Pack<float, N> values;
    Pack<float, N> counts;
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      values[i] = item.begin < item.end ? best[i].value : 0;
      counts[i] = max(best[i].ties, 1.0F);
    }
    item.template store<T>(p.out, p.piece_rows, p.width, column, values);
    store_floats(item.result(ties.of_rows, ties.of_pieces, p.width) + column, counts);
  }
};

/// A thread for each channel of each hub.
template <class T>
struct MergeMaxima : FlatKernel {
  Rows p;
  Ties ties;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), 1, p.width);
    if (place.index >= p.adjacency.hubs) return;
    RunningMax<float> best;
    const int64_t end = p.adjacency.hub_pieces[place.index + 1];
    for (int64_t k = p.adjacency.hub_pieces[place.index]; k < end; ++k) {
      const int64_t at = k * p.width + place.slot;
      best.add(read(p.piece_rows, at), read(ties.of_pieces, at));
    }
    const int64_t at = p.adjacency.hub_rows[place.index] * p.width + place.slot;
    static_cast<T*>(p.out)[at] = from_float<T>(best.value);
    static_cast<float*>(ties.of_rows)[at] = max(best.ties, 1.0F);
  }
};

template <class T, int N>
struct ShareMaxima : FlatKernel {
  Rows p;
  MaxBackward b;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const auto [item, column] = Share<N>(p, thread_in(block));
    if (!item.valid) return;
    const auto own = load_floats<N>(static_cast<const T*>(b.x) + item.row * p.width + column);
    Pack<float, N> total{};
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      Pack<T, N> maxima[kEdgesAtOnce];
      Pack<float, N> shares[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t at = p.adjacency.neighbors[item.position(first, u)] * p.width + column;
        maxima[u] = load_pack<N>(static_cast<const T*>(p.features) + at);
        shares[u] = load_pack<N>(static_cast<const float*>(b.shares) + at);
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) total[i] += to_float(maxima[u][i]) == own[i] ? shares[u][i] : 0;
      }
    }
    item.template store<T>(p.out, p.piece_rows, p.width, column, total);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::aggregate
