// Backward on the GPU, in the three passes that cpu_backward.hpp lists: `WriteRecords`, `Propagate`
// and `SumEdgeValues`. params.hpp has the formulas for dz and delta. A lane group owns one head of
// one item, and sums that head's dot products among its lanes. Every result has one writer, so
// there are no atomics.
#pragma once

#include "gat/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::gat {

/// What an edge needs of its target, for one head, in one load.
struct alignas(16) Record {
  float score;
  float row_max;
  float normalizer;
  float delta;
};

template <class T, int N>
struct WriteRecords : FlatKernel {
  Problem p;
  Backward b;
  int group_width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const LaneGroup group{group_width};
    const Place place(thread_in(block), p.heads, group_width);
    if (place.index >= p.by_target.rows) return;
    const int64_t at = place.index * p.heads + place.head;
    float delta = 0;
    for (int64_t c = place.slot * N; c < p.channels; c += int64_t{group_width} * N) {
      delta += dot(load_floats<N>(static_cast<const T*>(b.grad_out) + at * p.channels + c),
                   load_floats<N>(static_cast<const T*>(b.out) + at * p.channels + c));
    }
    delta = group.sum(delta);
    if (place.slot != 0) return;
    if (b.attention_delta != nullptr) delta += read(b.grad_score_dst, at);
    const int64_t stats = 2 * place.index * p.heads + place.head;
    static_cast<Record*>(b.records)[at] = {read(p.score_dst, at), read(b.stats, stats),
                                           read(b.stats, stats + p.heads), delta};
  }
};

/// The gather of grad_out. A head that is wider than its group takes several sweeps over the edges;
/// dz is linear in the dot product, so each sweep adds its share.
///
/// The loop takes `kEdgesAtOnce` edges at a time, and every lane reads its channels of each. An
/// edge's scalars are the same for the whole group, so a team of `Team` neighbouring lanes divides
/// that work: each edge has one owner in the team, and shuffles pass on what the owner finds. The
/// wave stays together until its longest item ends, which makes those shuffles cheap.
template <class T, int N, int Team>
struct Propagate : FlatKernel {
  static constexpr int kEdgesPerLane = kEdgesAtOnce / Team;  ///< Lane r owns edges r, r + Team, ...
  using Lanes = WaveGroup<Team>;

  Problem p;
  Backward b;
  int group_width;

  /// What a lane knows of an edge that it owns.
  struct OwnEdge {
    int64_t id;
    float kept;        ///< a * keep
    float weight;      ///< a * keep * edge_weight
    float delta_term;  ///< dz = (weight * <g, x> - delta_term) * slope
    float slope;
  };

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, group_width);
    const Item item = item_at(p.by_source, place.index);
    float dz_sum = 0;
    for (int64_t first = 0; first < p.channels; first += int64_t{group_width} * N) {
      dz_sum += sweep(item, place, first);
    }
    dz_sum = Lanes::sum(dz_sum);
    if (item.valid && place.slot == 0)
      item.result(b.grad_score_src, b.piece_sums, p.heads)[place.head] = dz_sum;
  }

  HEARTH_DEVICE static void store_or_add(void* array, int64_t index, float value, bool add) {
    if (array != nullptr)
      static_cast<float*>(array)[index] = add ? read(array, index) + value : value;
  }

  /// The value of edge `u`, from the lane that owns it.
  template <class V>
  HEARTH_DEVICE static V broadcast_from_owner(int u, V value) {
    if constexpr (Team == 1) return value;
    return bit_cast<V>(Lanes::from(u % Team, bit_cast<float>(value)));
  }

  /// Sums each edge's `values` over the group, and leaves those of the lane's own edges first.
  /// A step within the team hands half of the edges to the other lane, and takes the other half.
  HEARTH_DEVICE void reduce_scatter(float (&values)[kEdgesAtOnce]) const {
    HEARTH_UNROLL
    for (int bit = 1; bit < Team; bit *= 2) {
      const bool odd = (Lanes::rank() & bit) != 0;
      HEARTH_UNROLL
      for (int k = 0; k < kEdgesAtOnce / (2 * bit); ++k) {
        const float first = values[2 * k];
        const float second = values[2 * k + 1];
        values[k] = (odd ? second : first) + Lanes::from_xor(bit, odd ? first : second);
      }
    }
    // Only a team of full size can be part of a wider group, whose teams are summed here.
    if constexpr (kEdgesPerLane == 1) values[0] = WaveGroup<>::sum(values[0], group_width - Team);
  }

  [[nodiscard]] HEARTH_DEVICE OwnEdge own_edge(int64_t position, uint32_t target, int64_t head,
                                               float source_score, const EdgeTerms& terms) const {
    const Record record = static_cast<const Record*>(
        b.records)[uint64_t{target} * static_cast<uint32_t>(p.heads) + head];
    const bool by_id = terms.any() || b.grad_attention != nullptr;
    const int64_t id = by_id ? p.by_source.edge_ids[position] : 0;
    const float z = source_score + record.score + terms.score(id);
    const float a = fast_exp(terms.leaky_relu(z) - record.row_max) * record.normalizer;
    const float kept = a * terms.keep(id);
    float delta_term = a * record.delta;
    if (b.grad_attention != nullptr)
      delta_term -= kept * read(b.grad_attention, id * p.heads + head);
    return {id, kept, kept * terms.weight(id), delta_term, terms.slope(z)};
  }

  /// Returns the sum of dz over the edges that this lane owns.
  [[nodiscard]] HEARTH_DEVICE float sweep(const Item& item, const Place& place,
                                          int64_t first_channel) const {
    const int64_t width = p.heads * p.channels;
    const int64_t channel = first_channel + place.slot * N;
    const bool active = item.valid && channel < p.channels;  // Spare lanes stay for the exchanges.
    const bool is_later_sweep = first_channel > 0;
    const int64_t column = place.head * p.channels + (active ? channel : 0);
    const T* grad_out = static_cast<const T*>(b.grad_out) + column;
    const EdgeTerms terms(p, place.head);
    const float source_score = read(p.score_src, item.row * p.heads + place.head);
    const auto source_x = load_floats<N>(static_cast<const T*>(p.x) + item.row * width + column);
    Pack<float, N> total{};
    float dz_sum = 0;
    int edges_left = item.valid ? static_cast<int>(item.end - item.begin) : 0;
    for (int64_t first = item.begin + Lanes::rank(); any_lane(edges_left > 0);
         first += kEdgesAtOnce, edges_left -= kEdgesAtOnce) {
      const auto is_edge = [&](int k) { return k * Team + Lanes::rank() < edges_left; };
      uint32_t targets[kEdgesPerLane] = {};
      HEARTH_UNROLL
      for (int k = 0; k < kEdgesPerLane; ++k) {
        if (is_edge(k)) targets[k] = p.by_source.neighbors[first + k * Team];
      }
      // Past the end, target 0 is loaded and not used. That keeps the loads branch-free.
      Pack<T, N> rows[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const uint64_t target = broadcast_from_owner(u, targets[u / Team]);
        rows[u] = load_pack<N>(grad_out + target * static_cast<uint32_t>(width));
      }
      OwnEdge edges[kEdgesPerLane] = {};
      HEARTH_UNROLL
      for (int k = 0; k < kEdgesPerLane; ++k) {
        if (is_edge(k))
          edges[k] = own_edge(first + k * Team, targets[k], place.head, source_score, terms);
      }
      float products[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const auto g = to_floats(rows[u]);
        const float weight = broadcast_from_owner(u, edges[u / Team].weight);
        products[u] = active ? dot(g, source_x) : 0;
        if (u >= edges_left) continue;
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) total[i] += weight * g[i];
      }
      reduce_scatter(products);
      HEARTH_UNROLL
      for (int k = 0; k < kEdgesPerLane; ++k) {
        if (!is_edge(k) || place.slot >= Team) continue;
        const OwnEdge& edge = edges[k];
        const float dz =
            (edge.weight * products[k] - (is_later_sweep ? 0 : edge.delta_term)) * edge.slope;
        dz_sum += dz;
        store_or_add(b.edge_dz, (first + k * Team) * p.heads + place.head, dz, is_later_sweep);
        store_or_add(b.grad_edge_score, edge.id * p.heads + place.head, dz, is_later_sweep);
        store_or_add(b.grad_edge_weight, edge.id * p.heads + place.head, edge.kept * products[k],
                     is_later_sweep);
      }
    }
    if (active) item.store<T>(b.grad_x, b.piece_rows, width, column, total);
    return dz_sum;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::gat
