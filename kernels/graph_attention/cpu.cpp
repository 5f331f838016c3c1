// GATv2's and the graph transformer's attention for one instruction set. params.hpp has the
// mathematics. Threads take batches of edges, and make a few passes over each while it is in cache.
#include "graph/cpu_hubs.hpp"
#include "graph/cpu_softmax.hpp"
#include "graph_attention/cpu_staging.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

using graph::kStats;
using graph_attention::Backward;
using graph_attention::Forward;
using graph_attention::kEdgeTerms;
using graph_attention::Problem;

/// The rows that give the scores and the messages of a batch by target. They are often the same.
template <class A>
class KeysAndValues {
 public:
  KeysAndValues(const Problem& p, Staging<A>& staging)
      : shared_(p.is_additive() && p.edge_dim == 0) {
    const A* projected = staging.projected_edges();
    keys_ = staging.neighbors(p.key, projected);
    if (shared_) return;
    values_ =
        p.is_additive() ? staging.neighbors(p.key, nullptr) : staging.neighbors(p.value, projected);
  }

  NeighborRows<A>& keys() { return keys_; }
  NeighborRows<A>& values() { return shared_ ? keys_ : values_; }

 private:
  bool shared_;
  NeighborRows<A> keys_{};
  NeighborRows<A> values_{};
};

/// Turns scores into exp(score - max). `stats` holds each row's max, and stands at the first row.
template <class A, int G>
HEARTH_INLINE void exponentiate(const Batch& batch, const A* stats, int64_t heads,
                                EdgeValues<A, G>& scores) {
  for (int row = 0; row < batch.rows; ++row) {
    const auto row_max = load<G>(stats + row * kStats * heads);
    for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e)
      scores.set(e, scores.get(e) - row_max);
  }
  for (int i = 0; i < batch.edges * G; i += kLanes<A>) scores.set_flat(i, exp(scores.flat(i)));
}

/// Turns scores into the softmax's weights, from the finished statistics of all rows.
template <class A, int G>
HEARTH_INLINE void normalize(const Batch& batch, const void* all_stats, int64_t heads, int64_t head,
                             EdgeValues<A, G>& scores) {
  const A* stats = static_cast<const A*>(all_stats) + batch.first_row * kStats * heads + head;
  exponentiate(batch, stats, heads, scores);
  for (int row = 0; row < batch.rows; ++row) {
    const auto normalizer = load<G>(stats + (row * kStats + 1) * heads);
    for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e)
      scores.set(e, scores.get(e) * normalizer);
  }
}

template <class A>
void forward_batch(const Problem& p, const Forward& f, const Batch& batch) {
  const graph::Adjacency& adjacency = p.plan.by_target;
  Staging<A> staging(p, adjacency, batch);
  const A* queries = staging.own(p.query);
  KeysAndValues<A> rows(p, staging);
  A* out = staging.result(f.sums.out, f.sums.piece_rows);
  for_each_group<A>(p.heads, [&](int64_t head, auto size) {
    constexpr int G = size;
    EdgeValues<A, G> weights;
    weights.pad(batch.edges);
    find_scores(staging.pass(queries, rows.keys(), head, G), weights.data);
    if (A* attention = static_cast<A*>(f.attention)) {
      const int64_t* edge_ids = adjacency.edge_ids + batch.first_edge;
      for (int e = 0; e < batch.edges; ++e)
        store(attention + edge_ids[e] * p.heads + head, weights.get(e));
    }
    A* stats = batch.result<A>(f.sums.stats, f.sums.piece_stats, kStats * p.heads) + head;
    for (int row = 0; row < batch.rows; ++row)
      store(stats + row * kStats * p.heads, weights.row_max(batch, row));
    exponentiate(batch, stats, p.heads, weights);
    A normalizers[kBatchRows * G];
    find_normalizers(batch, weights, p.heads, stats, normalizers);
    apply_dropout(p.dropout, adjacency, batch, head, weights);
    staging.sum(rows.values(), head, G, weights.data, normalizers, out);
  });
  staging.finish(out, f.sums.out);
}

/// Forward has left the scores in `attention`, since a hub's statistics were not yet known.
template <class A>
void finish_attention(const Problem& p, const Forward& f, const Batch& batch) {
  const int64_t* edge_ids = p.plan.by_target.edge_ids + batch.first_edge;
  for_each_group<A>(p.heads, [&](int64_t head, auto size) {
    constexpr int G = size;
    A* attention = static_cast<A*>(f.attention) + head;
    EdgeValues<A, G> weights;
    weights.pad(batch.edges);
    for (int e = 0; e < batch.edges; ++e)
      weights.set(e, load<G>(attention + edge_ids[e] * p.heads));
    normalize(batch, f.sums.stats, p.heads, head, weights);
    if (p.is_additive()) apply_dropout(p.dropout, p.plan.by_target, batch, head, weights);
    for (int e = 0; e < batch.edges; ++e) store(attention + edge_ids[e] * p.heads, weights.get(e));
  });
}

/// Turns `dots`, which holds <g, m>, into ds times the scale, and writes each edge's terms.
template <class A, int G>
[[gnu::noinline]] void score_gradients(const Problem& p, const Backward& b, const Batch& batch,
                                       int64_t head, const A* grads, const A* outs,
                                       const EdgeValues<A, G>& weights, EdgeValues<A, G>& dots) {
  const int64_t heads = p.heads;
  const int64_t* edge_ids = p.plan.by_target.edge_ids + batch.first_edge;
  const int64_t* positions = p.plan.source_positions + batch.first_edge;
  const int64_t* upcoming = batch.ahead(p.plan.source_positions, p.plan.edges, kScoreLookahead);
  const A* grad_attention = static_cast<const A*>(b.grad_attention);
  A* terms = static_cast<A*>(b.edge_terms) + head;
  const bool dropout = p.dropout.seed != nullptr;
  EdgeValues<A, G> keep;
  if (dropout) dropout_factors(p.dropout, edge_ids, batch.edges, head, keep);
  const auto scale = static_cast<A>(p.scale);
  for (int row = 0; row < batch.rows; ++row) {
    const int64_t at = row * p.width() + head * p.channels;
    auto delta = head_dots<G>(grads + at, outs + at, p.channels);
    if (grad_attention != nullptr)
      delta += load<G>(static_cast<const A*>(b.attention_delta.sums) +
                       (batch.first_row + row) * heads + head);
    for (int e = batch.starts[row]; e < batch.starts[row + 1]; ++e) {
      prefetch(terms + upcoming[e] * kEdgeTerms * heads);
      const auto a = weights.get(e);
      const auto kept = dropout ? a * keep.get(e) : a;
      auto ds = kept * dots.get(e) - a * delta;
      if (grad_attention != nullptr)
        ds += (p.is_additive() ? kept : a) * load<G>(grad_attention + edge_ids[e] * heads + head);
      dots.set(e, ds * scale);
      store(terms + positions[e] * kEdgeTerms * heads, kept);
      store(terms + (positions[e] * kEdgeTerms + 1) * heads, ds * scale);
    }
  }
}

template <class A>
void backward_by_target(const Problem& p, const Backward& b, const Batch& batch) {
  Staging<A> staging(p, p.plan.by_target, batch);
  const A* queries = staging.own(p.query);
  const A* grads = staging.own(b.grad_out);
  const A* outs = staging.own(b.out);
  KeysAndValues<A> rows(p, staging);
  A* grad_query = staging.result(b.grad_query, b.piece_rows);
  for_each_group<A>(p.heads, [&](int64_t head, auto size) {
    constexpr int G = size;
    EdgeValues<A, G> weights;
    weights.pad(batch.edges);
    find_scores(staging.pass(queries, rows.keys(), head, G), weights.data);
    normalize(batch, b.stats, p.heads, head, weights);
    EdgeValues<A, G> ds;
    Pass<A> dots = staging.pass(grads, rows.values(), head, G);
    dots.att = nullptr;
    dots.factor = 1;
    find_scores(dots, ds.data);
    score_gradients(p, b, batch, head, grads, outs, weights, ds);
    if (!p.is_additive()) return staging.sum(rows.keys(), head, G, ds.data, nullptr, grad_query);
    const int64_t column = head * p.channels;
    sum_slopes(staging.pass(queries, rows.keys(), head, G),
               {.ds = ds.data,
                .addend = nullptr,
                .out = grad_query + column,
                .att_part = static_cast<A*>(b.att_parts) + batch.task * p.width() + column});
  });
  staging.finish(grad_query, b.grad_query);
}

template <class A>
void backward_by_source(const Problem& p, const Backward& b, const Batch& batch) {
  const bool additive = p.is_additive();
  Staging<A> staging(p, p.plan.by_source, batch);
  NeighborRows<A> grads = staging.neighbors(b.grad_out, nullptr);
  NeighborRows<A> queries =
      staging.neighbors(p.query, additive ? staging.projected_edges() : nullptr);
  const A* keys = additive ? staging.own(p.key) : nullptr;
  A* grad_key = staging.result(b.grad_key, b.piece_rows);
  A* grad_value =
      additive ? staging.row_buffer() : staging.result(b.grad_value, b.piece_value_rows);
  for_each_group<A>(p.heads, [&](int64_t head, auto size) {
    constexpr int G = size;
    const A* terms =
        static_cast<const A*>(b.edge_terms) + batch.first_edge * kEdgeTerms * p.heads + head;
    EdgeValues<A, G> kept;
    EdgeValues<A, G> ds;
    for (int e = 0; e < batch.edges; ++e) {
      kept.set(e, load<G>(terms + e * kEdgeTerms * p.heads));
      ds.set(e, load<G>(terms + (e * kEdgeTerms + 1) * p.heads));
    }
    staging.sum(grads, head, G, kept.data, nullptr, grad_value);
    if (!additive) return staging.sum(queries, head, G, ds.data, nullptr, grad_key);
    const int64_t column = head * p.channels;
    sum_slopes(staging.pass(keys, queries, head, G), {.ds = ds.data,
                                                      .addend = grad_value + column,
                                                      .out = grad_key + column,
                                                      .att_part = nullptr});
  });
  staging.finish(grad_key, b.grad_key);
  if (!additive) staging.finish(grad_value, b.grad_value);
}

template <class T>
void edge_gradient(const Problem& p, const Backward& b, int64_t position, Accumulator<T>* row) {
  using A = Accumulator<T>;
  const graph::Edge edge = edge_at(p.plan, position);
  const A* terms =
      static_cast<const A*>(b.edge_terms) + edge.source_position * kEdgeTerms * p.heads;
  const T* query = static_cast<const T*>(p.query) + edge.target * p.width();
  const T* key = static_cast<const T*>(p.key) + edge.source * p.width();
  const T* grad = static_cast<const T*>(b.grad_out) + edge.target * p.width();
  const auto slope = static_cast<A>(p.negative_slope);
  for (int64_t head = 0; head < p.heads; ++head) {
    const A kept = terms[head];
    const A ds = terms[p.heads + head];
    for_each_vector<A>(p.channels, [&](int64_t channel, auto lanes) {
      const int64_t c = head * p.channels + channel;
      if (p.is_additive()) {
        const auto u = load<lanes>(key + c) + load<lanes>(row + c) + load<lanes>(query + c);
        store(row + c, ds * leaky_slope(u, slope) * load<lanes>(static_cast<const A*>(p.att) + c));
      } else {
        store(row + c, ds * load<lanes>(query + c) + kept * load<lanes>(grad + c));
      }
    });
  }
}

/// Calls `body(A{}, batch)` over one side of the graph, with the accumulator type.
template <class F>
void traverse(const Problem& p, const graph::Adjacency& adjacency, const F& body) {
  for_each_batch(adjacency, p.plan.edges, p.width(), [&](const Batch& batch) {
    p.dtype == DType::Float64 ? body(double{}, batch) : body(float{}, batch);
  });
}

graph_attention::Workspace workspace(const Problem& p) {
  return {.staging = thread_count() * staging_per_thread(p),
          .att_parts = Tasks(p.plan.by_target, p.plan.edges, p.width()).count};
}

void forward(const Problem& p, const Forward& f, void* /*stream*/) {
  const graph::Adjacency& by_target = p.plan.by_target;
  traverse(p, by_target, [&]<class A>(A, const Batch& batch) { forward_batch<A>(p, f, batch); });
  merge_softmax_hubs(by_target, p.dtype, p.heads, p.channels, f.sums);
  if (f.attention == nullptr) return;
  traverse(p, by_target, [&]<class A>(A, const Batch& batch) { finish_attention<A>(p, f, batch); });
}

void backward(const Problem& p, const Backward& b, void* /*stream*/) {
  const graph::Adjacency& by_target = p.plan.by_target;
  const graph::Adjacency& by_source = p.plan.by_source;
  if (b.grad_attention != nullptr)
    sum_edge_values(by_target, p.plan.edges, p.dtype, b.attention_delta);
  traverse(p, by_target,
           [&]<class A>(A, const Batch& batch) { backward_by_target<A>(p, b, batch); });
  sum_hub_pieces(by_target, p.dtype, b.piece_rows, b.grad_query, p.width());
  traverse(p, by_source,
           [&]<class A>(A, const Batch& batch) { backward_by_source<A>(p, b, batch); });
  sum_hub_pieces(by_source, p.dtype, b.piece_rows, b.grad_key, p.width());
  if (!p.is_additive())
    sum_hub_pieces(by_source, p.dtype, b.piece_value_rows, b.grad_value, p.width());
}

void edge_gradients(const Problem& p, const Backward& b, const graph_attention::EdgeChunk& chunk,
                    void* /*stream*/) {
  constexpr int64_t kTaskEdges = graph::kPieceEdges;
  parallel_tasks(ceil_div(chunk.count, kTaskEdges), [&](int64_t task, int) {
    with_type(p.dtype, [&]<class T>(T) {
      for (int64_t e = task * kTaskEdges; e < min((task + 1) * kTaskEdges, chunk.count); ++e)
        edge_gradient<T>(p, b, chunk.first + e,
                         static_cast<Accumulator<T>*>(chunk.rows) + e * p.width());
    });
  });
}

}  // namespace

extern const graph_attention::Kernels graph_attention_kernels{workspace, forward, backward,
                                                              edge_gradients};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
