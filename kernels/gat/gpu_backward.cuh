// Backward on the GPU, in the CPU's three passes. A lane group owns one head of one item, and sums
// that head's dot products among its lanes. Every result has one writer, so there are no atomics.
#pragma once

#include "gat/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

/// What an edge needs of its target, for one head, in one load.
struct alignas(16) Record {
  float score;
  float top;
  float scale;
  float delta;
};

/// `out[row] = sum of parts[piece]` over each hub's pieces, with a thread for each value.
template <class T>
struct SumHubPieces : FlatKernel {
  gat::Adjacency adjacency;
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

/// `grad_score_dst[i] = sum of values[positions[k]]` over target i's edges k.
struct SumByTarget : FlatKernel {
  gat::Problem p;
  gat::Backward b;
  const void* values;
  const int64_t* positions;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, 1);
    const Item item = item_at(p.by_target, place.index);
    if (!item.valid) return;
    float total = 0;
    for (int64_t e = item.begin; e < item.end; ++e)
      total += read(values, positions[e] * p.heads + place.head);
    item.result(b.grad_score_dst, b.piece_sums, p.heads)[place.head] = total;
  }
};

template <class T, int N>
struct WriteRecords : FlatKernel {
  gat::Problem p;
  gat::Backward b;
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
template <class T, int N>
struct Propagate : FlatKernel {
  gat::Problem p;
  gat::Backward b;
  int group_width;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Place place(thread_in(block), p.heads, group_width);
    const Item item = item_at(p.by_source, place.index);
    if (!item.valid) return;
    float dz_sum = 0;
    for (int64_t first = 0; first < p.channels; first += int64_t{group_width} * N) {
      dz_sum += sweep(item, place, first);
    }
    if (place.slot == 0) item.result(b.grad_score_src, b.piece_sums, p.heads)[place.head] = dz_sum;
  }

  HEARTH_DEVICE static void put(void* array, int64_t index, float value, bool add) {
    if (array != nullptr)
      static_cast<float*>(array)[index] = add ? read(array, index) + value : value;
  }

  [[nodiscard]] HEARTH_DEVICE float sweep(const Item& item, const Place& place,
                                          int64_t first_channel) const {
    const int64_t width = p.heads * p.channels;
    const int64_t channel = first_channel + place.slot * N;
    const bool active = channel < p.channels;  // Spare lanes stay for the exchanges.
    const bool later = first_channel > 0;
    const int64_t column = place.head * p.channels + (active ? channel : 0);
    const EdgeTerms terms(p, place.head);
    const bool by_id = terms.any() || b.grad_attention != nullptr;
    const float own_score = read(p.score_src, item.row * p.heads + place.head);
    const auto own = load_floats<N>(static_cast<const T*>(p.x) + item.row * width + column);
    Pack<float, N> total{};
    float dz_sum = 0;
    for (int64_t first = item.begin; first < item.end; first += kEdgesAtOnce) {
      Pack<T, N> rows[kEdgesAtOnce];
      Record records[kEdgesAtOnce];
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        const int64_t target = p.by_source.neighbors[min(first + u, item.end - 1)];
        rows[u] = load_pack<N>(static_cast<const T*>(b.grad_out) + target * width + column);
        records[u] = static_cast<const Record*>(b.records)[target * p.heads + place.head];
      }
      HEARTH_UNROLL
      for (int u = 0; u < kEdgesAtOnce; ++u) {
        if (first + u >= item.end) continue;
        const int64_t id = by_id ? p.by_source.edge_ids[first + u] : 0;
        const Record& record = records[u];
        const float z = own_score + record.score + terms.score(id);
        const float a = fast_exp(terms.leaky_relu(z) - record.top) * record.scale;
        const float kept = a * terms.keep(id);
        const float weight = kept * terms.weight(id);
        const auto g = to_floats(rows[u]);
        HEARTH_UNROLL
        for (int i = 0; i < N; ++i) total[i] += weight * g[i];
        const float product = LaneGroup{group_width}.sum(active ? dot(g, own) : 0);
        if (place.slot != 0) continue;
        const int64_t at = id * p.heads + place.head;
        float offset = a * record.delta;
        if (b.grad_attention != nullptr) offset -= kept * read(b.grad_attention, at);
        const float dz = (weight * product - (later ? 0 : offset)) * terms.slope(z);
        dz_sum += dz;
        put(b.edge_dz, (first + u) * p.heads + place.head, dz, later);
        put(b.grad_edge_score, at, dz, later);
        put(b.grad_edge_weight, at, kept * product, later);
      }
    }
    if (active && item.piece < 0)
      store_floats(static_cast<T*>(b.grad_x) + item.row * width + column, total);
    if (active && item.piece >= 0)
      store_floats(static_cast<float*>(b.piece_rows) + item.piece * width + column, total);
    return dz_sum;
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
