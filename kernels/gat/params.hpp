// What the kernels of graph attention (GAT; Veličković et al., arXiv:1710.10903) are given. Every
// array is dense and row-major, and starts at a multiple of 16 bytes.
//
// For edge e from source j to target i, and each head:
//   z[e]   = leaky_relu(score_src[j] + score_dst[i] + edge_score[e])
//   a[e]   = exp(z[e] - max[i]) / sum[i]                  the softmax over i's edges
//   out[i] = sum of a[e] * keep[e] * edge_weight[e] * x[j]
// Backward recomputes a[e] from max and sum. With g the gradient of out:
//   da[e]  = keep[e] * (edge_weight[e] * <g[i], x[j]> + grad_attention[e])
//   dz[e]  = a[e] * (da[e] - delta[i]) * leaky_relu',     delta[i] = sum of a[e] * da[e]
// and delta[i] is <g[i], out[i]> plus the attention's share, so it needs no pass over x.
#pragma once

#include "graph/adjacency.hpp"
#include "platform/random.hpp"

namespace hearth::kernels::gat {

using graph::Adjacency;
using graph::kStats;

/// Arrays marked T hold `dtype`; the other untyped ones hold its accumulator type.
struct Problem {
  Adjacency by_target;
  Adjacency by_source;
  const int64_t* source_positions = nullptr;  ///< [edges] from `by_target` order to `by_source`'s
  int64_t edges = 0;
  int64_t heads = 0;
  int64_t channels = 0;
  DType dtype = DType::Float32;
  const void* x = nullptr;            ///< T [sources, heads, channels]
  const void* score_src = nullptr;    ///< [sources, heads]
  const void* score_dst = nullptr;    ///< [targets, heads]
  const void* edge_score = nullptr;   ///< [edges, heads], or null
  const void* edge_weight = nullptr;  ///< [edges], or null
  double negative_slope = 0;
  DropoutRate dropout;  ///< The mask's row is the edge id, and its column the head.
};

/// Backward gathers what an edge needs of its target and head in a record with these fields.
enum RecordField : uint8_t { RecordScore, RecordMax, RecordNormalizer, RecordDelta };
inline constexpr int kRecordFields = 4;

struct Forward {
  void* out = nullptr;          ///< T [targets, heads, channels]
  void* stats = nullptr;        ///< [targets, kStats, heads]; an empty row's normalizer is 0
  void* attention = nullptr;    ///< [edges, heads] a * keep, or null
  void* piece_rows = nullptr;   ///< scratch [target pieces, heads, channels]
  void* piece_stats = nullptr;  ///< scratch [target pieces, kStats, heads]: max and sum
};

struct Backward {
  const void* grad_out = nullptr;         ///< T [targets, heads, channels]
  const void* out = nullptr;              ///< T [targets, heads, channels]
  const void* stats = nullptr;            ///< from forward
  const void* grad_attention = nullptr;   ///< [edges, heads], or null
  const void* attention_delta = nullptr;  ///< [edges, heads] attention * its gradient, or null
  void* grad_x = nullptr;                 ///< T [sources, heads, channels]
  void* grad_score_src = nullptr;         ///< [sources, heads]
  void* grad_score_dst = nullptr;         ///< [targets, heads]
  void* grad_edge_score = nullptr;        ///< [edges, heads], or null
  void* grad_edge_weight = nullptr;       ///< [edges, heads], to be summed over heads, or null
  void* records = nullptr;                ///< scratch [targets, kRecordFields * heads]
  void* edge_dz = nullptr;                ///< scratch [edges, heads], in `by_source` order
  void* piece_rows = nullptr;             ///< scratch [source pieces, heads, channels]
  void* piece_sums = nullptr;             ///< scratch [the larger count of pieces, heads]
  void* part_sums = nullptr;              ///< scratch on the CPU [`scatter_parts`, targets, heads]
};

/// In how many parts the CPU scatters dz to the targets, or 0 if it gathers dz for each target.
/// It depends on the sizes alone, so that the number of threads does not change the result.
HEARTH_INLINE int64_t scatter_parts(const Problem& p) {
  constexpr int64_t kMostSumsInCache = 1 << 17;
  constexpr int64_t kLeastPartEdges = 1 << 15;
  constexpr int64_t kMostParts = 16;
  if (p.by_target.rows * p.heads > kMostSumsInCache) return 0;
  int64_t parts = 1;
  // Clearing and adding up a part's sums should cost less than its edges do.
  while (parts < kMostParts && p.edges / (2 * parts) >= max(p.by_target.rows, kLeastPartEdges))
    parts *= 2;
  return parts;
}

/// The attention vectors' gradients come as one partial sum for each this many nodes.
inline constexpr int kScoreRows = 16;

/// `score[n, h] = <x[n, h], vector[h]>`, for one or two attention vectors.
struct Scores {
  static constexpr int kSides = 2;

  struct Side {
    const void* vector = nullptr;      ///< [heads, channels]
    void* score = nullptr;             ///< Forward: [nodes, heads]
    const void* grad_score = nullptr;  ///< Backward: [nodes, heads]
  };

  DType dtype = DType::Float32;
  int64_t nodes = 0;
  int64_t heads = 0;
  int64_t channels = 0;
  int sides = 0;
  Side side[kSides] = {};
  const void* x = nullptr;       ///< T [nodes, heads, channels]
  void* grad_x = nullptr;        ///< Backward: T [nodes, heads, channels]
  void* vector_parts = nullptr;  ///< Backward: [ceil(nodes / kScoreRows), sides, heads, channels]
};

/// One build of the kernels. They write every element of every output, and need heads and channels
/// above zero. `stream` is the GPU stream, unused on the CPU.
struct Kernels {
  void (*forward)(const Problem&, const Forward&, void* stream);
  void (*backward)(const Problem&, const Backward&, void* stream);
};

}  // namespace hearth::kernels::gat

namespace hearth::kernels::gat_scores {

struct Kernels {
  void (*forward)(const gat::Scores&, void* stream);
  void (*backward)(const gat::Scores&, void* stream);
};

}  // namespace hearth::kernels::gat_scores
