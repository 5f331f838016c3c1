// Forward on the GPU, in one pass over the edges by target with an online softmax. params.hpp has
// the mathematics, and gpu_scores.cuh says how lanes share a head.
#pragma once

#include "graph_attention/gpu_scores.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention {

template <class T, int N, Form F>
struct Attend : FlatKernel {
  Problem p;
  Forward f;
  Slicing slicing;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, slicing.lanes());
    const Item item = item_or_empty(p.plan.by_target, place.index);
    TargetLane<T, N, F, /*WithGrad=*/false> lane(p, slicing, place, item.row, nullptr);
    const HeadDropout dropout(p.dropout, place.head);
    const bool with_ids =
        has_edge_features<F>(p) || p.dropout.seed != nullptr || f.attention != nullptr;
    OnlineSoftmax<float> softmax;
    Pack<float, N> total{};
    for (int64_t first = item.begin; any_lane(first < item.end); first += kEdgesAtOnce) {
      const Trip trip(p.plan.by_target, item, first, with_ids);
      const auto found = lane.find(trip);
      if (first >= item.end) continue;
      float row_max = softmax.row_max;
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) row_max = max(row_max, found.scores[u]);
      const float rescale = softmax.raise_max(row_max, FastExp{});
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) total[i] *= rescale;
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        const float weight = softmax.add(found.scores[u], FastExp{}) * dropout.keep(trip.ids[u]);
        add_scaled(total, weight, found.messages.of[u]);
        if (f.attention != nullptr && place.slot == 0)
          static_cast<float*>(f.attention)[trip.ids[u] * p.heads + place.head] = found.scores[u];
      }
    }
    if (!item.valid) return;
    const float normalizer = softmax.normalizer();
    if (lane.is_active)
      item.store<T>(f.sums.out, f.sums.piece_rows, p.width(), lane.column, total, normalizer);
    if (place.slot == 0) {
      float* stats = item.result(f.sums.stats, f.sums.piece_stats, kStats * p.heads) + place.head;
      stats[0] = softmax.row_max;
      stats[p.heads] = item.piece < 0 ? normalizer : softmax.sum;
    }
  }
};

/// Turns the scores that `Attend` left in `attention` into weights, with a thread for each.
struct FinishAttention : FlatKernel {
  Problem p;
  Forward f;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, 1);
    if (place.index >= p.plan.edges) return;
    const Edge edge = edge_at(p.plan, place.index);
    const int64_t stats = kStats * edge.target * p.heads + place.head;
    float& weight = static_cast<float*>(f.attention)[edge.id * p.heads + place.head];
    weight = fast_exp(weight - read(f.sums.stats, stats)) * read(f.sums.stats, stats + p.heads);
    if (p.is_additive()) weight *= HeadDropout(p.dropout, place.head).keep(edge.id);
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention
