// What the attention kernels are given. The algorithm is FlashAttention-2 (Dao, arXiv:2307.08691),
// over only those blocks of scores that the mask keeps.
//
// For query i and the keys j that the mask keeps:
//   s[i][j] = scale * <q[i], k[j]> + bias[i][j]
//   p[i][j] = exp(s[i][j] - max[i]) / sum[i]
//   out[i]  = sum of p[i][j] * keep[i][j] * v[j]
// where keep is dropout's factor. Forward finds max and sum by an online softmax over blocks of
// keys. Backward recomputes p from them. With g the gradient of out, and delta[i] = <g[i], out[i]>:
//   ds[i][j] = p[i][j] * (keep[i][j] * <g[i], v[j]> - delta[i])
//   dq[i] = scale * sum of ds[i][j] k[j],   dk[j] = scale * sum of ds[i][j] q[i],
//   dv[j] = sum of p[i][j] * keep[i][j] * g[i]
// A weight of zero does not cancel NaN or infinity, so the kernels keep the rows of keys that no
// query sees out of these sums.
#pragma once

#include "platform/random.hpp"
#include "platform/scalar.hpp"

namespace hearth::kernels::attention {

/// Queries and keys go in blocks of this many, so that one word holds a row of a block's mask.
inline constexpr int kBlock = 64;
/// The CPU skips the empty parts of a block in strips of this many queries or keys.
inline constexpr int kStrip = 16;
inline constexpr int kMaxGpuHeadSize = 256;
/// A GPU counts queries, keys and the entries of a plan in 32 bits.
inline constexpr int64_t kMaxGpuLength = 1 << 30;
/// Without a bias, a GPU takes the row maximum before it applies the scale, which must then be
/// at least this. A lower scale runs with a bias.
inline constexpr double kLeastGpuScale = 1e-20;
/// Up to this many queries, as in decoding, a GPU thread block takes the queries of several heads
/// of a group, and long lists of keys are split among thread blocks (Flash-Decoding).
inline constexpr int kFewQueries = 16;

/// The head size of the narrowest GPU build that holds `width`.
HEARTH_INLINE constexpr int gpu_head_size(int64_t width) {
  return width <= 64 ? 64 : width <= 128 ? 128 : kMaxGpuHeadSize;
}

/// A pattern is the bit mask of a block that is kept only in part. This stands in for the index of
/// one where the whole block is kept.
inline constexpr int kFull = -1;

/// `Plan::bits` holds each pattern twice, in `kBlock` words each time: by query, and then by key.
inline constexpr int kPatternSides = 2;
inline constexpr int kByQuery = 0;
inline constexpr int kByKey = 1;

/// The blocks that are not empty, in CSR form. Each block of queries has a list of blocks of keys
/// in ascending order, or the reverse. An entry is one item of a list.
struct BlockLists {
  const int64_t* offsets = nullptr;   ///< [planes * blocks + 1]
  const int32_t* blocks = nullptr;    ///< [entries]
  const int32_t* patterns = nullptr;  ///< [entries] kFull, or an index into `Plan::bits`
};

/// A mask at given lengths, as a block-sparse matrix. A plane is the mask of one sample and head.
struct Plan {
  BlockLists by_query;
  BlockLists by_key;
  /// [patterns, kPatternSides, kBlock]: for each query a bit for each key, then for each key a bit
  /// for each query. Keys past the end are off, and queries past the end repeat the last one.
  const uint64_t* bits = nullptr;
  int64_t entries = 0;
  int64_t batch = 1;  ///< 1 where the mask is the same for all.
  int64_t heads = 1;  ///< Likewise.
  int64_t query_blocks = 0;
  /// How many blocks of a call's queries share each of the plan's. Above 1 if Lq broadcasts.
  int64_t repeats = 1;

  [[nodiscard]] HEARTH_INLINE int64_t plane(int64_t b, int64_t h) const {
    return (batch > 1 ? b : 0) * heads + (heads > 1 ? h : 0);
  }
  /// The index into `by_query.offsets`.
  [[nodiscard]] HEARTH_INLINE int64_t query_list(int64_t b, int64_t h, int64_t block) const {
    return plane(b, h) * query_blocks + (repeats > 1 ? 0 : block);
  }
};

/// Fills a list of keys that has fewer than `kBlock`.
inline constexpr int32_t kNoKey = -1;
inline constexpr int kSegmentEntries = 16;

/// The same mask as a `Plan`, with its entries packed into fewer, fuller blocks. Its blocks of
/// queries are cut from another order of the queries, and an entry is up to `kBlock` keys from
/// anywhere. Within one list of entries, no key comes twice. A list is cut into segments of
/// `kSegmentEntries` entries, and the keys of a segment lie after those of the segment before it.
struct PackedPlan {
  const int32_t* query_order = nullptr;  ///< [planes, queries]. Null if there is no such plan.
  BlockLists by_query;                   ///< Its `blocks` are indices into `key_lists`.
  const int32_t* key_lists = nullptr;    ///< [lists, kBlock]
  const uint64_t* bits = nullptr;        ///< [patterns, kBlock]: for each key, a bit for each query

  [[nodiscard]] HEARTH_INLINE bool exists() const { return query_order != nullptr; }
};

/// [batch, heads, length, width], with the last dimension dense. Strides count elements.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;

  template <class T>
  [[nodiscard]] HEARTH_INLINE T* row(int64_t b, int64_t h, int64_t index) const {
    return static_cast<T*>(data) + b * batch_stride + h * head_stride + index * row_stride;
  }
};

/// Views hold `dtype`, and the untyped arrays its accumulator type. The bias may hold either.
struct Problem {
  Plan plan;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  DType dtype = DType::Float32;
  bool tf32 = false;  ///< Whether a GPU may round float32 operands to TF32.
  bool bias_has_accumulator_type = true;
  View q;
  View k;
  View v;
  View bias;  ///< Its data may be null, and any stride 0.
  int64_t bias_key_stride = 0;
  double scale = 1;
  DropoutRate dropout;     ///< The mask's row is `query_index`, and its column the key.
  PackedPlan packed = {};  ///< The CPU follows this one if it exists. There is then no bias.

  /// How many query heads share a key head.
  [[nodiscard]] HEARTH_INLINE int64_t group() const { return heads / key_heads; }
  [[nodiscard]] HEARTH_INLINE int64_t query_blocks() const {
    return ceil_div<int64_t>(queries, kBlock);
  }
  [[nodiscard]] HEARTH_INLINE int64_t key_blocks() const { return ceil_div<int64_t>(keys, kBlock); }
  [[nodiscard]] HEARTH_INLINE int64_t query_index(int64_t b, int64_t h, int64_t query) const {
    return (b * heads + h) * queries + query;
  }

  /// Which block of `Backward::grad_scores` belongs to an entry of `plan.by_query`.
  [[nodiscard]] HEARTH_INLINE int64_t score_block(int64_t b, int64_t h, int64_t block,
                                                  int64_t entry) const {
    // Samples, heads and blocks of queries that share a list of the plan each need their own copy.
    const int64_t copy = (plan.batch > 1 ? 0 : b) * (heads / plan.heads) + (plan.heads > 1 ? 0 : h);
    return (copy * plan.repeats + (plan.repeats > 1 ? block : 0)) * plan.entries + entry;
  }
};

/// What forward saves of each query's softmax, in this order.
inline constexpr int kRowMax = 0;
inline constexpr int kNormalizer = 1;  ///< 1 / sum, or 0 for a query without a key.
inline constexpr int kStats = 2;

struct Forward {
  View out;
  /// [batch, heads, queries, kStats]. Only the same build can read them: a GPU's row maximum may
  /// be a little low, and lacks the scale if there is no bias.
  void* stats = nullptr;
  void* scratch = nullptr;
};

struct Backward {
  View grad_out;
  View out;
  const void* stats = nullptr;
  View grad_q;
  View grad_k;
  View grad_v;
  /// Null, or zeros that receive ds: [batch / plan.batch, heads / plan.heads, plan.repeats,
  /// plan.entries, kBlock queries, kBlock keys].
  void* grad_scores = nullptr;
  void* scratch = nullptr;
};

/// One build of the kernels. They need every size above zero, and write all of every output. On a
/// GPU, the rows of all views but the bias start and end at multiples of 16 bytes, with strides
/// below `kMaxStagedStride`.
struct Kernels {
  /// The values of scratch memory that a call from this thread needs.
  int64_t (*scratch_size)(const Problem&, bool backward);
  void (*forward)(const Problem&, const Forward&, void* stream);
  void (*backward)(const Problem&, const Backward&, void* stream);
};

}  // namespace hearth::kernels::attention
