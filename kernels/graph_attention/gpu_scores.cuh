// How the GPU finds the scores of a target's edges, which forward and backward do alike.
//
// A lane group owns one head of one item, a pack to a lane, and sums each score among its lanes. A
// head that is wider than a wave is cut into slices with a group each. Every group then finds the
// whole score for itself, from rows that its neighbours have just brought into cache.
// The wave stays together until its longest item ends, which makes its shuffles cheap.
#pragma once

#include "graph/gpu_items.cuh"
#include "graph_attention/params.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention {

using namespace graph;
using namespace kernels::graph_attention;

/// The two usual cases get a build each, which needs about half the registers. They have one slice
/// and no edge features.
enum class Form : uint8_t { DotProduct, Additive, General };

template <Form F>
HEARTH_DEVICE bool is_additive(const Problem& p) {
  return F == Form::General ? p.is_additive() : F == Form::Additive;
}

template <Form F>
HEARTH_DEVICE bool has_edge_features(const Problem& p) {
  return F == Form::General && p.edge_dim > 0;
}

/// As `item_at`, with no edges in an item that is not valid, whose lanes stay for the shuffles.
HEARTH_DEVICE Item item_or_empty(const Adjacency& adjacency, int64_t index) {
  Item item = item_at(adjacency, index);
  if (!item.valid) item.end = item.begin;
  return item;
}

struct Slicing {
  int group_width;
  int slices;

  [[nodiscard]] HEARTH_INLINE int64_t lanes() const { return int64_t{group_width} * slices; }
};

/// `kEdgesAtOnce` edges of an item, from `first`.
struct Trip {
  HEARTH_DEVICE Trip(const Adjacency& adjacency, const Item& item, int64_t first, bool with_ids) {
    HEARTH_UNROLL
    for (int u = 0; u < kEdgesAtOnce; ++u) {
      const int64_t position = max<int64_t>(item.position(first, u), 0);
      neighbors[u] = adjacency.neighbors[position];
      ids[u] = with_ids ? adjacency.edge_ids[position] : 0;
    }
  }

  uint32_t neighbors[kEdgesAtOnce];
  int64_t ids[kEdgesAtOnce];
};

/// One pack for each edge of a trip.
template <int N>
struct TripRows {
  Pack<float, N> of[kEdgesAtOnce];

  HEARTH_DEVICE void add(const TripRows& other) {
    HEARTH_UNROLL
    for (int u = 0; u < kEdgesAtOnce; ++u) add_scaled(of[u], 1, other.of[u]);
  }
};

template <class T, int N>
HEARTH_DEVICE TripRows<N> gather(const Problem& p, const void* features, const Trip& trip,
                                 int64_t column) {
  const T* start = static_cast<const T*>(features) + column;
  const auto width = static_cast<uint32_t>(p.width());
  TripRows<N> rows;
  HEARTH_UNROLL
  for (int u = 0; u < kEdgesAtOnce; ++u)
    rows.of[u] = load_floats<N>(start + uint64_t{trip.neighbors[u]} * width);
  return rows;
}

template <int N>
HEARTH_DEVICE TripRows<N> project_edges(const Problem& p, const Trip& trip, int64_t column) {
  TripRows<N> rows{};
  const float* projection = static_cast<const float*>(p.edge_projection) + column;
  for (int64_t d = 0; d < p.edge_dim; ++d) {
    const Pack<float, N> weights = load_pack<N>(projection + d * p.projection_stride());
    HEARTH_UNROLL
    for (int u = 0; u < kEdgesAtOnce; ++u)
      add_scaled(rows.of[u], read(p.edge_attr, trip.ids[u] * p.edge_dim + d), weights);
  }
  return rows;
}

/// Dropout for one head.
class HeadDropout {
 public:
  HEARTH_DEVICE HeadDropout(const DropoutRate& rate, int64_t head)
      : is_on_(rate.seed != nullptr),
        scale_(static_cast<float>(rate.scale)),
        mask_(rate),
        head_key_(mask_.column_key(head)) {}

  [[nodiscard]] HEARTH_DEVICE float keep(int64_t id) const {
    if (!is_on_) return 1;
    return mask_.keeps(mask_.row_key(id) ^ head_key_) ? scale_ : 0;
  }

 private:
  bool is_on_;
  float scale_;
  DropoutMask mask_;
  uint32_t head_key_;
};

/// A lane's place in a target's head, and its packs of that target's rows.
template <class T, int N, Form F, bool WithGrad>
class TargetLane {
 public:
  /// What a lane knows of a trip: its own packs, and the whole group's sums.
  struct Found {
    TripRows<N> keys;      ///< key + r
    TripRows<N> messages;  ///< m
    float scores[kEdgesAtOnce] = {};
    float dots[kEdgesAtOnce] = {};  ///< <g, m>, if `WithGrad`
  };

  HEARTH_DEVICE TargetLane(const Problem& p, Slicing slicing, const Place& place, int64_t target,
                           const void* grad_out)
      : p_(p),
        group_width_(slicing.group_width),
        rank_(static_cast<int>(place.slot) & (slicing.group_width - 1)),
        slices_(F == Form::General ? slicing.slices : 1),
        own_slice_(F == Form::General ? static_cast<int>(place.slot) / slicing.group_width : 0),
        head_column_(place.head * p.channels),
        target_(target),
        grad_out_(grad_out) {
    enter(own_slice_);
  }

  [[nodiscard]] HEARTH_DEVICE Found find(const Trip& trip) {
    Found found;
    // With several slices, a last turn returns to the lane's own.
    const int turns = slices_ == 1 ? 1 : slices_ + 1;
    for (int turn = 0; turn < turns; ++turn) {
      if (slices_ > 1) enter(turn < slices_ ? turn : own_slice_);
      load(trip, found);
      if (turn < slices_ && is_active) add_products(found);
    }
    HEARTH_UNROLL
    for (int bit = 1; bit < kWave; bit *= 2) {
      if (bit >= group_width_) continue;  // With a break, Clang 20 cannot unroll the loop.
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        found.scores[u] += WaveGroup<>::from_xor(bit, found.scores[u]);
        if constexpr (WithGrad) found.dots[u] += WaveGroup<>::from_xor(bit, found.dots[u]);
      }
    }
    return found;
  }

  /// <g, out> over the whole head.
  [[nodiscard]] HEARTH_DEVICE float dot_with_grad(const void* out) const {
    const int64_t start = target_ * p_.width() + head_column_;
    float total = 0;
    for (int64_t c = int64_t{rank_} * N; c < p_.channels; c += int64_t{group_width_} * N) {
      total += dot(load_floats<N>(static_cast<const T*>(grad_out_) + start + c),
                   load_floats<N>(static_cast<const T*>(out) + start + c));
    }
    return WaveGroup<>::sum(total, group_width_ - 1);
  }

  bool is_active = false;  ///< Spare lanes stay for the exchanges.
  int64_t column = 0;
  Pack<float, N> query{};  ///< Times the scale.
  Pack<float, N> att{};

 private:
  HEARTH_DEVICE void enter(int slice) {
    const int64_t channel = (int64_t{slice} * group_width_ + rank_) * N;
    is_active = channel < p_.channels;
    column = head_column_ + (is_active ? channel : 0);
    const int64_t at = target_ * p_.width() + column;
    query = load_floats<N>(static_cast<const T*>(p_.query) + at);
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) query[i] *= static_cast<float>(p_.scale);
    if (is_additive<F>(p_)) att = load_pack<N>(static_cast<const float*>(p_.att) + column);
    if constexpr (WithGrad) grad_ = load_floats<N>(static_cast<const T*>(grad_out_) + at);
  }

  HEARTH_DEVICE void load(const Trip& trip, Found& found) const {
    found.keys = gather<T, N>(p_, p_.key, trip, column);
    if (is_additive<F>(p_)) {
      found.messages = found.keys;
    } else {
      found.messages = gather<T, N>(p_, p_.value, trip, column);
    }
    if (!has_edge_features<F>(p_)) return;
    const TripRows<N> projected = project_edges<N>(p_, trip, column);
    found.keys.add(projected);
    if (!is_additive<F>(p_)) found.messages.add(projected);
  }

  HEARTH_DEVICE void add_products(Found& found) const {
    const auto slope = static_cast<float>(p_.negative_slope);
    HEARTH_UNROLL
    for (int u = 0; u < kEdgesAtOnce; ++u) {
      if (is_additive<F>(p_)) {
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) {
          const float sum = found.keys.of[u][i] + query[i];
          found.scores[u] += att[i] * (sum > 0 ? sum : sum * slope);
        }
      } else {
        found.scores[u] += dot(query, found.keys.of[u]);
      }
      if constexpr (WithGrad) found.dots[u] += dot(grad_, found.messages.of[u]);
    }
  }

  const Problem& p_;
  int group_width_;
  int rank_;
  int slices_;
  int own_slice_;
  int64_t head_column_;
  int64_t target_;
  const void* grad_out_;
  Pack<float, N> grad_{};
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph_attention
