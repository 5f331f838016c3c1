// Backward on the GPU, in the two passes that params.hpp describes. The first shares a head among
// lanes as forward does. The second needs no sums across lanes, so its threads work alone.
#pragma once

#include "graph_attention/gpu_scores.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention {

/// An edge's terms for one head lie together, and move as one pack.
using Terms = Pack<float, kEdgeTerms>;
enum Term : uint8_t { Kept, ScoreGradient };

HEARTH_DEVICE float* terms_at(const Problem& p, const Backward& b, int64_t source_position,
                              int64_t head) {
  return static_cast<float*>(b.edge_terms) + (source_position * p.heads + head) * kEdgeTerms;
}

template <class T, int N, Form F>
struct BackwardByTarget : FlatKernel {
  Problem p;
  Backward b;
  Slicing slicing;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, slicing.lanes());
    const Item item = item_or_empty(p.plan.by_target, place.index);
    TargetLane<T, N, F, /*WithGrad=*/true> lane(p, slicing, place, item.row, b.grad_out);
    const HeadDropout dropout(p.dropout, place.head);
    const bool with_ids =
        has_edge_features<F>(p) || p.dropout.seed != nullptr || b.grad_attention != nullptr;
    const float row_max = read(b.stats, kStats * item.row * p.heads + place.head);
    const float normalizer = read(b.stats, (kStats * item.row + 1) * p.heads + place.head);
    float delta = lane.dot_with_grad(b.out);
    if (b.grad_attention != nullptr)
      delta += read(b.attention_delta.sums, item.row * p.heads + place.head);
    Sums sums{};
    for (int64_t first = item.begin; any_lane(first < item.end); first += kEdgesAtOnce) {
      const Trip trip(p.plan.by_target, item, first, with_ids);
      const auto found = lane.find(trip);
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        const float a = fast_exp(found.scores[u] - row_max) * normalizer;
        const float kept = a * dropout.keep(trip.ids[u]);
        float ds = kept * found.dots[u] - a * delta;
        if (b.grad_attention != nullptr)
          ds += (is_additive<F>(p) ? kept : a) *
                read(b.grad_attention, trip.ids[u] * p.heads + place.head);
        ds *= static_cast<float>(p.scale);
        if (place.slot == 0)
          store_pack(terms_at(p, b, p.plan.source_positions[first + u], place.head),
                     Terms{{kept, ds}});
        add_edge(sums, ds, found.keys.of[u], lane.query);
      }
    }
    if (!item.valid || !lane.is_active) return;
    if (is_additive<F>(p)) {
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) sums.query[i] *= lane.att[i];
      store_pack(static_cast<float*>(b.att_parts) + place.index * p.width() + lane.column,
                 sums.att);
    }
    item.store<T>(b.grad_query, b.piece_rows, p.width(), lane.column, sums.query);
  }

  struct Sums {
    Pack<float, N> query;
    Pack<float, N> att;
  };

  HEARTH_DEVICE void add_edge(Sums& sums, float ds, const Pack<float, N>& key,
                              const Pack<float, N>& query) const {
    if (!is_additive<F>(p)) return add_scaled(sums.query, ds, key);
    const float below_zero = ds * static_cast<float>(p.negative_slope);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      const float u = key[i] + query[i];
      const float term = u > 0 ? ds : below_zero;
      sums.query[i] += term;
      sums.att[i] += term * u;
    }
  }
};

/// The gradient of u = key + query for additive scores, where `key` includes r.
template <int N>
HEARTH_DEVICE Pack<float, N> gradient_of_sum(const Problem& p, float ds, const Pack<float, N>& key,
                                             const Pack<float, N>& query,
                                             const Pack<float, N>& att) {
  const float below_zero = ds * static_cast<float>(p.negative_slope);
  Pack<float, N> gradient;
  HEARTH_UNROLL
  for (int i = 0; i < N; ++i) gradient[i] = (key[i] + query[i] > 0 ? ds : below_zero) * att[i];
  return gradient;
}

template <class T, int N, Form F>
struct BackwardBySource : FlatKernel {
  Problem p;
  Backward b;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, p.channels / N);
    const Item item = item_at(p.plan.by_source, place.index);
    if (!item.valid) return;
    const int64_t column = place.head * p.channels + place.slot * N;
    const bool additive = is_additive<F>(p);
    const bool projects = additive && has_edge_features<F>(p);
    Pack<float, N> key{};
    Pack<float, N> att{};
    if (additive) {
      key = load_floats<N>(static_cast<const T*>(p.key) + item.row * p.width() + column);
      att = load_pack<N>(static_cast<const float*>(p.att) + column);
    }
    Pack<float, N> grad_key{};
    Pack<float, N> grad_value{};
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      const Trip trip(p.plan.by_source, item, first, /*with_ids=*/projects);
      const TripRows<N> grads = gather<T, N>(p, b.grad_out, trip, column);
      const TripRows<N> queries = gather<T, N>(p, p.query, trip, column);
      Terms terms[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u)
        terms[u] = load_pack<kEdgeTerms>(terms_at(p, b, item.position(first, u), place.head));
      TripRows<N> keys{};
      if (projects) keys = project_edges<N>(p, trip, column);
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        const float ds = terms[u][ScoreGradient];
        add_scaled(grad_value, terms[u][Kept], grads.of[u]);
        if (additive) {
          add_scaled(keys.of[u], 1, key);
          add_scaled(grad_key, 1, gradient_of_sum(p, ds, keys.of[u], queries.of[u], att));
        } else {
          add_scaled(grad_key, ds, queries.of[u]);
        }
      }
    }
    if (additive) {
      add_scaled(grad_key, 1, grad_value);
    } else {
      item.store<T>(b.grad_value, b.piece_value_rows, p.width(), column, grad_value);
    }
    item.store<T>(b.grad_key, b.piece_rows, p.width(), column, grad_key);
  }
};

/// A thread for each pack of each edge of a chunk.
template <class T, int N>
struct EdgeGradients : FlatKernel {
  Problem p;
  Backward b;
  EdgeChunk chunk;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, p.channels / N);
    if (place.index >= chunk.count) return;
    const Edge edge = edge_at(p.plan, chunk.first + place.index);
    const int64_t column = place.head * p.channels + place.slot * N;
    const auto row_of = [&](const void* features, int64_t node) {
      return load_floats<N>(static_cast<const T*>(features) + node * p.width() + column);
    };
    const Terms terms = load_pack<kEdgeTerms>(terms_at(p, b, edge.source_position, place.head));
    float* row = static_cast<float*>(chunk.rows) + place.index * p.width() + column;
    Pack<float, N> gradient{};
    if (p.is_additive()) {
      Pack<float, N> key = row_of(p.key, edge.source);
      add_scaled(key, 1, load_pack<N>(row));
      gradient = gradient_of_sum(p, terms[ScoreGradient], key, row_of(p.query, edge.target),
                                 load_pack<N>(static_cast<const float*>(p.att) + column));
    } else {
      add_scaled(gradient, terms[ScoreGradient], row_of(p.query, edge.target));
      add_scaled(gradient, terms[Kept], row_of(b.grad_out, edge.target));
    }
    store_pack(row, gradient);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention
