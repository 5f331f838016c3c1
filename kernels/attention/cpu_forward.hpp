// Forward on the CPU. A task is one block of queries of one head, and visits its listed key blocks.
#pragma once

#include "attention/cpu_layouts.hpp"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

HEARTH_INLINE int64_t forward_scratch_per_thread(const attention::Problem& p) {
  return kSquare + 4 * padded_width(p) * kBlock;
}

/// The softmax of a block of queries so far, with a query in each lane.
template <class A>
struct alignas(64) BlockSoftmax {
  OnlineSoftmax<A, Vec<A>> vectors[kBlock / kLanes<A>];
  A factors[kBlock];  ///< What the totals are to be multiplied by next.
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
    V top = running.top;
    V other = top;  // A second chain, to hide the latency of the first.
    for (const Rectangle& r : shape) {
      if (i < r.left || i >= r.right) continue;
      for (int j = r.top; j < r.bottom; j += 2) {
        top = max(top, load<W>(scores + j * kBlock + i));
        other = max(other, load<W>(scores + min(j + 1, r.bottom - 1) * kBlock + i));
      }
    }
    OnlineSoftmax<A, V> block{.top = max(top, other)};  // Summed apart, which rounds less.
    for (const Rectangle r : shape) {
      if (i < r.left || i >= r.right) continue;
      for (int j = r.top; j < r.bottom; ++j) {
        A* at = scores + j * kBlock + i;
        const V e = block.add(load<W>(at), exp<V>);
        store(at, dropout ? e * keep_factors(q, k, i, j, keep_scale) : e);
      }
    }
    const V shrink = running.raise(block.top, exp<V>);
    running.sum += block.sum;
    store(softmax.factors + i, shrink);
  }
}

template <class T, class Layout>
void attend_block(const attention::Problem& p, const attention::Forward& f, const QueryBlock& q,
                  Arena<Accumulator<T>> arena) {
  using A = Accumulator<T>;
  constexpr int W = kLanes<A>;
  const int64_t size = padded_width(p) * kBlock;
  A* scores = arena.take(kSquare);
  const Layout layout{p, q, arena.take(size), arena.take(size)};
  A* rows = arena.take(2 * size);
  layout.load_queries(rows);
  fill_zeros(layout.totals, size);
  if constexpr (std::is_same_v<Layout, WidthInLanes<T>>)
    fill_zeros(scores, kSquare);  // for the idle lanes
  BlockSoftmax<A> softmax{};

  const attention::BlockLists& lists = p.plan.by_query;
  const int64_t list = p.plan.query_list(q.b, q.h, q.index);
  KeyBlock<A> k;
  for (int64_t entry = lists.offsets[list]; entry < lists.offsets[list + 1]; ++entry) {
    k.template load<T>(p, q.b, q.h / p.group(), lists.blocks[entry], rows);
    const BlockShape shape(p.plan, lists.patterns[entry], k.count, q.count);
    layout.multiply_keys(k, shape, scores);
    finish_scores<T>(p, q, k, shape, scores);
    advance_softmax(p, q, k, shape, softmax, scores);
    layout.scale_totals(softmax.factors);
    if (shape.unseen != 0) k.values = k.summable(p, k.values, shape.unseen, rows + size);
    layout.add_values(k, shape, scores);
  }

  alignas(64) A tops[kBlock];
  for (int i = 0; i < q.count; i += W) {
    store(tops + i, softmax.vectors[i / W].top);
    store(softmax.factors + i, softmax.vectors[i / W].normalizer());
  }
  layout.scale_totals(softmax.factors);
  layout.store_totals(f.out, rows);
  A* stats = static_cast<A*>(f.stats) + 2 * p.query_index(q.b, q.h, q.first);
  for (int i = 0; i < q.count; ++i) {
    stats[2 * i] = tops[i];
    stats[2 * i + 1] = softmax.factors[i];
  }
}

/// Calls `body(block, thread)` for each block of queries. A task takes a few neighbours, which
/// share keys, and a head's last blocks go first, since under a causal mask they are the longest.
template <class F>
HEARTH_INLINE void for_each_query_block(const attention::Problem& p, const F& body) {
  const int64_t blocks = p.query_blocks();
  const int64_t total = p.batch * p.heads * blocks;
  const int64_t run = min<int64_t>(total / (16 * thread_count()) + 1, 32);
  parallel_tasks(ceil_div(total, run), [&](int64_t task, int thread) {
    for (int64_t n = task * run; n < min((task + 1) * run, total); ++n) {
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
