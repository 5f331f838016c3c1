// Forward on the CPU: out = softmax(scale * Q Kᵀ + bias) V, as params.hpp has it. One thread takes
// a block of queries of one head through the key blocks that the plan lists. For each it computes
// the scores, advances the online softmax, rescales the output so far, and adds P V.
#pragma once

#include "attention/cpu_layouts.hpp"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

HEARTH_INLINE int64_t forward_scratch_per_thread(const attention::Problem& p) {
  constexpr int kRowBuffers = 4;  // q, the output, k and v
  return kBlockScores + kRowBuffers * padded_width(p) * kBlock;
}

/// The softmax of a block of queries so far, with a query in each lane.
template <class A>
struct alignas(64) BlockSoftmax {
  OnlineSoftmax<A, Vec<A>> vectors[kBlock / kLanes<A>];
  A factors[kBlock];  ///< What the output is to be multiplied by next.
};

/// Turns `scores` into exponentials, and rescales their sums where a maximum rose.
template <class A>
[[gnu::noinline]] void advance_softmax(const attention::Problem& p, const QueryBlock& q,
                                       const KeyBlock<A>& k, const BlockShape& shape,
                                       BlockSoftmax<A>& softmax, A* scores) {
  constexpr int W = kLanes<A>;
  using V = Vec<A>;
  const bool dropout = p.dropout.seed != nullptr;
  const auto keep_scale = static_cast<A>(p.dropout.scale);
  for (int i = 0; i < q.count; i += W) {
    OnlineSoftmax<A, V>& running = softmax.vectors[i / W];
    V row_max = running.row_max;
    V second_max = row_max;  // A second chain, to hide the latency of the first.
    for (const Rectangle& r : shape) {
      if (i < r.query_begin || i >= r.query_end) continue;
      for (int j = r.key_begin; j < r.key_end; j += 2) {
        row_max = max(row_max, load<W>(scores + j * kBlock + i));
        second_max = max(second_max, load<W>(scores + min(j + 1, r.key_end - 1) * kBlock + i));
      }
    }
    OnlineSoftmax<A, V> block{.row_max =
                                  max(row_max, second_max)};  // Summed apart, which rounds less.
    for (const Rectangle r : shape) {
      if (i < r.query_begin || i >= r.query_end) continue;
      for (int j = r.key_begin; j < r.key_end; ++j) {
        A* at = scores + j * kBlock + i;
        const V weight = block.add(load<W>(at), exp<V>);
        store(at, dropout ? weight * dropout_factors(q, k, i, j, keep_scale) : weight);
      }
    }
    const V rescale = running.raise_max(block.row_max, exp<V>);
    running.sum += block.sum;  // `merge`, whose factor would be 1.
    store(softmax.factors + i, rescale);
  }
}

template <class T, class Layout>
void attend_block(const attention::Problem& p, const attention::Forward& f, const QueryBlock& q,
                  Arena<Accumulator<T>> arena) {
  using A = Accumulator<T>;
  constexpr int W = kLanes<A>;
  const int64_t size = padded_width(p) * kBlock;
  A* scores = arena.take(kBlockScores);
  NextBlock<T> next(p, q);
  next.add_queries(p.q);
  next.add_keys(p.k);
  next.add_keys(p.v);
  next.add_queries(f.out);
  const Layout layout{p, q, arena.take(size), arena.take(size), next.ahead};
  A* rows = arena.take(2 * size);
  layout.load_queries(rows);
  fill_zeros(layout.output, size);
  if constexpr (std::is_same_v<Layout, WidthInLanes<T>>)
    fill_zeros(scores, kBlockScores);  // for the idle lanes
  BlockSoftmax<A> softmax{};

  KeyBlock<A> k;
  for (int64_t index = q.first_entry; index < q.end_entry; ++index) {
    const KeyEntry entry(p, index);
    k.template load<T>(p, q, entry.keys, rows);
    const BlockShape shape(entry, q.count);
    layout.multiply_keys(k, shape, scores);
    apply_bias_and_mask<T>(p, q, k, shape, scores);
    advance_softmax(p, q, k, shape, softmax, scores);
    if (index > q.first_entry) layout.scale_output(softmax.factors);
    if (shape.unseen != 0) k.values = k.without_hidden_nan(p, k.values, shape.unseen, rows + size);
    layout.add_values(k, shape, scores);
  }

  alignas(64) A row_maxima[kBlock];
  for (int i = 0; i < q.count; i += W) {
    store(row_maxima + i, softmax.vectors[i / W].row_max);
    store(softmax.factors + i, softmax.vectors[i / W].normalizer());
  }
  layout.scale_output(softmax.factors);
  layout.store_output(f.out, rows);
  for (int i = 0; i < q.count; ++i) {
    A* stats = static_cast<A*>(f.stats) + attention::kStats * p.query_index(q.b, q.h, q.at(i));
    stats[attention::kRowMax] = row_maxima[i];
    stats[attention::kNormalizer] = softmax.factors[i];
  }
}

/// Calls `body(block, thread)` for each block of queries. A task takes a few neighbours, which
/// share keys, and a head's last blocks go first, since under a causal mask they are the longest.
template <class F>
HEARTH_INLINE void for_each_query_block(const attention::Problem& p, const F& body) {
  const int64_t blocks = p.query_blocks();
  const int64_t total = p.batch * p.heads * blocks;
  constexpr int kTasksPerThread = 16;
  constexpr int64_t kMostPerTask = 32;
  const int64_t per_task = min(total / (kTasksPerThread * thread_count()) + 1, kMostPerTask);
  parallel_tasks(ceil_div(total, per_task), [&](int64_t task, int thread) {
    for (int64_t n = min((task + 1) * per_task, total) - 1; n >= task * per_task; --n) {
      // n counts through [batch][head][block, from the last], so a task's own blocks ascend.
      body(QueryBlock(p, n / blocks / p.heads, n / blocks % p.heads, blocks - 1 - n % blocks),
           thread);
    }
  });
}

template <class T>
void attention_forward(const attention::Problem& p, const attention::Forward& f) {
  for_each_query_block(p, [&](const QueryBlock& q, int thread) {
    const Arena<Accumulator<T>> arena{static_cast<Accumulator<T>*>(f.scratch) +
                                      thread * forward_scratch_per_thread(p)};
    if (WidthInLanes<T>::suits(p, q)) {
      attend_block<T, WidthInLanes<T>>(p, f, q, arena);
    } else {
      attend_block<T, QueriesInLanes<T>>(p, f, q, arena);
    }
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
