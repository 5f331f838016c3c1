// What the kernels are given for graph attention whose scores need both ends' features: GATv2
// (Brody et al., arXiv:2105.14491) and the graph transformer (Shi et al., arXiv:2009.03509). Every
// array is dense and row-major, and starts at a multiple of 16 bytes.
//
// For edge e from source j to target i, and each head, with r[e] = edge_attr[e] edge_projection:
//   dot product:  s[e] = scale * <query[i], key[j] + r[e]>               m[e] = value[j] + r[e]
//   additive:     s[e] = <att, leaky_relu(u[e])>,  u[e] = key[j] + r[e] + query[i],  m[e] = key[j]
//   a[e]   = exp(s[e] - max[i]) / sum[i]                                 the softmax over i's edges
//   out[i] = the sum of a[e] * keep[e] * m[e]
// Backward recomputes a[e] from max and sum. With g the gradient of out:
//   ds[e]  = a[e] * (keep[e] * <g[i], m[e]> - delta[i]),                 delta[i] = <g[i], out[i]>
// Its first pass takes the edges by target. That gives the gradients of query and att, and leaves
// a * keep and ds for each edge and head. Its second pass takes them by source, for key and value.
#pragma once

#include "graph/adjacency.hpp"
#include "platform/random.hpp"

namespace hearth::kernels::graph_attention {

/// The rows of `edge_projection` are padded to a multiple of this.
inline constexpr int64_t kProjectionMultiple = 16;

/// The values in a GPU lane's pack, in every type. With eight, the rows of four edges would spill.
inline constexpr int kLaneValues = 4;

/// Arrays marked T hold `dtype`; the other untyped ones hold its accumulator type.
struct Problem {
  graph::Plan plan;
  int64_t heads = 0;
  int64_t channels = 0;
  int64_t edge_dim = 0;  ///< 0 without edge features.
  DType dtype = DType::Float32;
  const void* query = nullptr;            ///< T [targets, heads, channels]
  const void* key = nullptr;              ///< T [sources, heads, channels]
  const void* value = nullptr;            ///< T [sources, heads, channels], for dot products
  const void* att = nullptr;              ///< [heads, channels], for additive scores
  const void* edge_attr = nullptr;        ///< [edges, edge_dim]
  const void* edge_projection = nullptr;  ///< [edge_dim, projection_stride()]
  double scale = 1;
  double negative_slope = 0;
  DropoutRate dropout;      ///< The mask's row is the edge id, and its column the head.
  void* staging = nullptr;  ///< scratch [Workspace::staging]

  [[nodiscard]] HEARTH_INLINE bool is_additive() const { return att != nullptr; }
  [[nodiscard]] HEARTH_INLINE int64_t width() const { return heads * channels; }
  [[nodiscard]] HEARTH_INLINE int64_t projection_stride() const {
    return round_up(width(), kProjectionMultiple);
  }
};

/// The sizes that a back end chooses.
struct Workspace {
  int64_t staging = 0;
  int64_t att_parts = 0;
};

struct Forward {
  graph::SoftmaxSums sums;
  /// [edges, heads], or null. As in PyG it is a * keep for additive scores, and a for dot products.
  void* attention = nullptr;
};

/// What backward's first pass leaves for each edge and head: a * keep, and then ds times the scale.
inline constexpr int kEdgeTerms = 2;

struct Backward {
  const void* grad_out = nullptr;        ///< T [targets, heads, channels]
  const void* out = nullptr;             ///< T [targets, heads, channels]
  const void* stats = nullptr;           ///< from forward
  const void* grad_attention = nullptr;  ///< [edges, heads], or null
  /// With `grad_attention`: sums its product with the attention by target, which adds to delta.
  graph::EdgeSums attention_delta;
  void* grad_query = nullptr;        ///< T [targets, heads, channels]
  void* grad_key = nullptr;          ///< T [sources, heads, channels]
  void* grad_value = nullptr;        ///< T [sources, heads, channels], for dot products
  void* att_parts = nullptr;         ///< [Workspace::att_parts, heads, channels], given as zeros
  void* edge_terms = nullptr;        ///< scratch [edges, kEdgeTerms * heads], in `by_source` order
  void* piece_rows = nullptr;        ///< scratch [the larger count of pieces, heads, channels]
  void* piece_value_rows = nullptr;  ///< scratch [source pieces, heads, channels], for dot products
};

/// A run of edges in `by_target` order. After `backward`, `edge_gradients` writes the gradient of
/// each one's r to `rows`. For additive scores, `rows` must hold r itself before.
struct EdgeChunk {
  int64_t first = 0;
  int64_t count = 0;
  void* rows = nullptr;  ///< [count, heads, channels]
};

/// One build of the kernels. They need heads and channels above zero.
struct Kernels {
  Workspace (*workspace)(const Problem&);
  void (*forward)(const Problem&, const Forward&, void* stream);
  void (*backward)(const Problem&, const Backward&, void* stream);
  void (*edge_gradients)(const Problem&, const Backward&, const EdgeChunk&, void* stream);
};

}  // namespace hearth::kernels::graph_attention
