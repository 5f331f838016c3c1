// Forward on the GPU: out[i] = the sum of softmax(z)[e] * x[j] over i's edges, as in params.hpp.
// Each thread owns 16 bytes of one head of one item, so neighbouring threads read neighbouring
// bytes of a source's row. It keeps its head's online softmax by itself: that repeats a few
// exponentials in a kernel that waits on memory, and needs no exchange between lanes.
#pragma once

#include "gat/params.hpp"
#include "graph/gpu_items.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::gat {

using namespace graph;
using namespace kernels::gat;

/// An edge's optional terms, for one head: its own score, its weight and its dropout factor.
class EdgeTerms {
 public:
  HEARTH_DEVICE EdgeTerms(const Problem& p, int64_t head)
      : p_(p), head_(head), mask_(p.dropout), head_key_(mask_.column_key(head)) {}

  [[nodiscard]] HEARTH_DEVICE bool any() const {
    return p_.edge_score != nullptr || p_.edge_weight != nullptr || p_.dropout.seed != nullptr;
  }
  [[nodiscard]] HEARTH_DEVICE float score(int64_t id) const {
    return p_.edge_score != nullptr ? read(p_.edge_score, id * p_.heads + head_) : 0;
  }
  [[nodiscard]] HEARTH_DEVICE float weight(int64_t id) const {
    return p_.edge_weight != nullptr ? read(p_.edge_weight, id) : 1;
  }
  [[nodiscard]] HEARTH_DEVICE float keep(int64_t id) const {
    if (p_.dropout.seed == nullptr) return 1;
    return mask_.keeps(mask_.row_key(id) ^ head_key_) ? dropout_scale_ : 0;
  }
  [[nodiscard]] HEARTH_DEVICE float slope(float z) const { return z > 0 ? 1 : slope_; }
  /// A select and not a product with `slope`, so that no FMA rounds it otherwise in backward.
  [[nodiscard]] HEARTH_DEVICE float leaky_relu(float z) const { return z > 0 ? z : z * slope_; }

 private:
  const Problem& p_;
  int64_t head_;
  DropoutMask mask_;
  uint32_t head_key_;
  float dropout_scale_ = static_cast<float>(p_.dropout.scale);
  float slope_ = static_cast<float>(p_.negative_slope);
};

template <class T, int N>
struct Aggregate : FlatKernel {
  Problem p;
  Forward f;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, p.channels / N);
    const Item item = item_at(p.by_target, place.index);
    if (!item.valid) return;
    const int64_t width = p.heads * p.channels;
    const int64_t column = place.head * p.channels + place.slot * N;
    const EdgeTerms terms(p, place.head);
    const float target_score = read(p.score_dst, item.row * p.heads + place.head);
    OnlineSoftmax<float> softmax;
    Pack<float, N> acc{};
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      Pack<T, N> rows[kEdgesAtOnce];
      float scores[kEdgesAtOnce];
      float factors[kEdgesAtOnce];
      float row_max = softmax.row_max;
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t source = p.by_target.neighbors[item.position(first, u)];
        rows[u] = load_pack<N>(static_cast<const T*>(p.x) + source * width + column);
        scores[u] = read(p.score_src, source * p.heads + place.head) + target_score;
        factors[u] = 1;
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (terms.any()) {
          const int64_t id = p.by_target.edge_ids[item.position(first, u)];
          scores[u] += terms.score(id);
          factors[u] = terms.keep(id) * terms.weight(id);
        }
        scores[u] = terms.leaky_relu(scores[u]);
        row_max = max(row_max, scores[u]);
      }
      const float rescale = softmax.raise_max(row_max, FastExp{});
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) acc[i] *= rescale;
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        const float weight = softmax.add(scores[u], FastExp{});
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) acc[i] += weight * factors[u] * to_float(rows[u][i]);
      }
    }
    const float normalizer = softmax.normalizer();
    item.store<T>(f.out, f.piece_rows, width, column, acc, normalizer);
    if (place.slot == 0) {
      float* stats = item.result(f.stats, f.piece_stats, kStats * p.heads) + place.head;
      stats[0] = softmax.row_max;
      stats[p.heads] = item.piece < 0 ? normalizer : softmax.sum;
    }
  }
};

/// A thread for each head of each item.
struct WriteAttention : FlatKernel {
  Problem p;
  Forward f;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, 1);
    const Item item = item_at(p.by_target, place.index);
    if (!item.valid) return;
    const EdgeTerms terms(p, place.head);
    const float target_score = read(p.score_dst, item.row * p.heads + place.head);
    const float row_max = read(f.stats, kStats * item.row * p.heads + place.head);
    const float normalizer = read(f.stats, (kStats * item.row + 1) * p.heads + place.head);
    for (int64_t e = item.begin; e < item.end; ++e) {
      const int64_t id = p.by_target.edge_ids[e];
      const float z = read(p.score_src, p.by_target.neighbors[e] * p.heads + place.head) +
                      target_score + terms.score(id);
      static_cast<float*>(f.attention)[id * p.heads + place.head] =
          fast_exp(terms.leaky_relu(z) - row_max) * normalizer * terms.keep(id);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::gat
