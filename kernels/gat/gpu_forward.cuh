// Forward on the GPU: out[i] = the sum of softmax(z)[e] * x[j] over i's edges, as in params.hpp.
// A work item is a row of the edges grouped by target, or a piece of a hub.
// Each thread owns 16 bytes of one head of one item, so neighbouring threads read neighbouring
// bytes of a source's row. It keeps its head's online softmax by itself: that repeats a few
// exponentials in a kernel that waits on memory, and needs no exchange between lanes.
#pragma once

#include "gat/params.hpp"
#include "platform/gpu/gpu.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::gat {

using namespace kernels::gat;

/// Edges whose loads are in flight together.
inline constexpr int kEdgesAtOnce = 4;

/// Items are the pieces, which are the longest, and then the rows.
struct Item : Segment {
  int64_t piece;  ///< -1 for a whole row
  bool valid;     ///< False past the last item, and for a hub's own row.

  /// Where the results go: in `for_rows`, or for a piece in `for_pieces`.
  HEARTH_DEVICE float* result(void* for_rows, void* for_pieces, int64_t width) const {
    return piece < 0 ? static_cast<float*>(for_rows) + row * width
                     : static_cast<float*>(for_pieces) + piece * width;
  }
};

inline int64_t item_count(const Adjacency& adjacency) { return adjacency.pieces + adjacency.rows; }

HEARTH_DEVICE Item item_at(const Adjacency& adjacency, int64_t index) {
  if (index < adjacency.pieces) return {piece_segment(adjacency, index), index, true};
  const int64_t row = index - adjacency.pieces;
  if (row >= adjacency.rows) return {};
  const Segment whole{row, adjacency.offsets[row], adjacency.offsets[row + 1]};
  return {whole, -1, whole.end - whole.begin <= kPieceEdges};
}

/// A thread's coordinates in [index][head][slot]. The index names an item, a hub or a node, and the
/// slot tells apart the threads that share a head of it.
struct Place {
  HEARTH_DEVICE Place(int64_t thread, int64_t heads, int64_t slots)
      : index(thread / (heads * slots)),
        head(static_cast<uint32_t>(thread - index * heads * slots) / static_cast<uint32_t>(slots)),
        slot(thread - (index * heads + head) * slots) {}

  int64_t index;
  int64_t head;
  int64_t slot;
};

HEARTH_DEVICE float read(const void* array, int64_t index) {
  return static_cast<const float*>(array)[index];
}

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
      // Past the end, the last edge is loaded again and not used. That keeps the loads branch-free.
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t source = p.by_target.neighbors[min(first + u, item.end - 1)];
        rows[u] = load_pack<N>(static_cast<const T*>(p.x) + source * width + column);
        scores[u] = read(p.score_src, source * p.heads + place.head) + target_score;
        factors[u] = 1;
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (terms.any()) {
          const int64_t id = p.by_target.edge_ids[min(first + u, item.end - 1)];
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
    if (item.piece < 0) {
      store_floats(static_cast<T*>(f.out) + item.row * width + column, acc, normalizer);
    } else {
      store_floats(static_cast<float*>(f.piece_rows) + item.piece * width + column, acc);
    }
    if (place.slot == 0) {
      float* stats = item.result(f.stats, f.piece_stats, kStats * p.heads) + place.head;
      stats[0] = softmax.row_max;
      stats[p.heads] = item.piece < 0 ? normalizer : softmax.sum;
    }
  }
};

/// A thread for each channel of each hub merges its pieces.
template <class T>
struct MergeHubs : FlatKernel {
  Problem p;
  Forward f;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, p.channels);
    if (place.index >= p.by_target.hubs) return;
    const int64_t begin = p.by_target.hub_pieces[place.index];
    const int64_t end = p.by_target.hub_pieces[place.index + 1];
    OnlineSoftmax<float> softmax;
    float acc = 0;
    for (int64_t k = begin; k < end; ++k) {
      const OnlineSoftmax<float> piece{
          read(f.piece_stats, kStats * k * p.heads + place.head),
          read(f.piece_stats, (kStats * k + 1) * p.heads + place.head)};
      acc *= softmax.raise_max(piece.row_max, FastExp{});
      acc += softmax.merge(piece, FastExp{}) *
             read(f.piece_rows, (k * p.heads + place.head) * p.channels + place.slot);
    }
    const int64_t row = p.by_target.hub_rows[place.index];
    const float normalizer = softmax.normalizer();
    static_cast<T*>(f.out)[(row * p.heads + place.head) * p.channels + place.slot] =
        from_float<T>(acc * normalizer);
    if (place.slot == 0) {
      float* stats = static_cast<float*>(f.stats) + kStats * row * p.heads + place.head;
      stats[0] = softmax.row_max;
      stats[p.heads] = normalizer;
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
