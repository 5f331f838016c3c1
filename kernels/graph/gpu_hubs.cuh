// The kernels that combine the pieces of each hub, in order, and the sum of per-edge values by row.
#pragma once

#include "graph/gpu_items.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::graph {

/// `out[row] = sum of parts[piece]` over each hub's pieces, with a thread for each value.
template <class T>
struct SumHubPieces : FlatKernel {
  Adjacency adjacency;
  const void* parts;
  void* out;
  int64_t width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), 1, width);
    if (place.index >= adjacency.hubs) return;
    float total = 0;
    for (int64_t k = adjacency.hub_pieces[place.index]; k < adjacency.hub_pieces[place.index + 1];
         ++k) {
      total += read(parts, k * width + place.slot);
    }
    static_cast<T*>(out)[adjacency.hub_rows[place.index] * width + place.slot] =
        from_float<T>(total);
  }
};

/// A thread for each channel of each hub merges its pieces.
template <class T>
struct MergeHubs : FlatKernel {
  Adjacency adjacency;
  int64_t heads;
  int64_t channels;
  SoftmaxSums sums;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), heads, channels);
    if (place.index >= adjacency.hubs) return;
    const int64_t begin = adjacency.hub_pieces[place.index];
    const int64_t end = adjacency.hub_pieces[place.index + 1];
    OnlineSoftmax<float> softmax;
    float acc = 0;
    for (int64_t k = begin; k < end; ++k) {
      const OnlineSoftmax<float> piece{
          read(sums.piece_stats, kStats * k * heads + place.head),
          read(sums.piece_stats, (kStats * k + 1) * heads + place.head)};
      acc *= softmax.raise_max(piece.row_max, FastExp{});
      acc += softmax.merge(piece, FastExp{}) *
             read(sums.piece_rows, (k * heads + place.head) * channels + place.slot);
    }
    const int64_t row = adjacency.hub_rows[place.index];
    const float normalizer = softmax.normalizer();
    static_cast<T*>(sums.out)[(row * heads + place.head) * channels + place.slot] =
        from_float<T>(acc * normalizer);
    if (place.slot == 0) {
      float* stats = static_cast<float*>(sums.stats) + kStats * row * heads + place.head;
      stats[0] = softmax.row_max;
      stats[heads] = normalizer;
    }
  }
};

/// A thread for each head of each item.
struct SumEdgeValues : FlatKernel {
  Adjacency adjacency;
  EdgeSums p;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, 1);
    const Item item = item_at(adjacency, place.index);
    if (!item.valid) return;
    float total = 0;
    for (int64_t e = item.begin; e < item.end; ++e)
      total += read(p.values, p.positions[e] * p.heads + place.head);
    item.result(p.sums, p.piece_sums, p.heads)[place.head] = total;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph
