// A layer's attention scores on the CPU: score[n, h] = <x[n, h], vector[h]>. Threads take nodes.
#pragma once

#include "gat/params.hpp"
#include "graph/cpu_batch.hpp"
#include "graph/cpu_tiles.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Calls `body(first, end)` in parallel, for each run of nodes that shares a partial sum.
template <class F>
HEARTH_INLINE void for_each_score_part(const gat::Scores& p, const F& body) {
  constexpr int64_t kTaskElements = 1 << 14;
  const int64_t task_nodes =
      round_up<int64_t>(kTaskElements / (p.heads * p.channels) + 1, gat::kScoreRows);
  parallel_row_tasks(ceil_div(p.nodes, task_nodes), [&](int64_t task, int) {
    const int64_t end = min((task + 1) * task_nodes, p.nodes);
    for (int64_t first = task * task_nodes; first < end; first += gat::kScoreRows)
      body(first, min(first + gat::kScoreRows, end));
  });
}

template <class T>
void scores_forward(const gat::Scores& given) {
  using A = Accumulator<T>;
  for_each_score_part(given, [&](int64_t first, int64_t end) {
    const gat::Scores p = given;  // A local copy, which no store below can alias.
    for (int side = 0; side < p.sides; ++side) {
      for_each_group<A>(p.heads, [&](int64_t head, auto size) {
        const A* vectors = static_cast<const A*>(p.side[side].vector) + head * p.channels;
        A* scores = static_cast<A*>(p.side[side].score);
        for (int64_t at = first * p.heads + head; at < end * p.heads; at += p.heads) {
          const T* x = static_cast<const T*>(p.x) + at * p.channels;
          store(scores + at, head_dots<size>(x, vectors, p.channels));
        }
      });
    }
  });
}

/// Backward for the nodes from `first` to before `end`, in `W` channels of a head from `column`.
template <class T, int Sides, int W>
HEARTH_INLINE void score_columns_backward(const gat::Scores& p, int64_t first, int64_t end,
                                          int64_t head, int64_t column) {
  using A = Accumulator<T>;
  const int64_t width = p.heads * p.channels;
  Vec<A, W> vectors[Sides];
  Vec<A, W> sums[Sides] = {};
  for (int side = 0; side < Sides; ++side)
    vectors[side] = load<W>(static_cast<const A*>(p.side[side].vector) + column);
  for (int64_t node = first; node < end; ++node) {
    const Vec<A, W> x = load<W>(static_cast<const T*>(p.x) + node * width + column);
    Vec<A, W> grad_x{};
    for (int side = 0; side < Sides; ++side) {
      const A grad = static_cast<const A*>(p.side[side].grad_score)[node * p.heads + head];
      grad_x += grad * vectors[side];
      sums[side] += grad * x;
    }
    store(static_cast<T*>(p.grad_x) + node * width + column, grad_x);
  }
  A* part = static_cast<A*>(p.vector_parts) + first / gat::kScoreRows * Sides * width;
  for (int side = 0; side < Sides; ++side) store(part + side * width + column, sums[side]);
}

/// Where the channels are no multiple of `W`, a head's last vector overlaps the one before it.
template <class T, int Sides, int W = kLanes<Accumulator<T>>>
void scores_backward(const gat::Scores& given) {
  if constexpr (W > 1) {
    if (given.channels < W) return scores_backward<T, Sides, (W > 4 ? W / 2 : 1)>(given);
  }
  for_each_score_part(given, [&](int64_t first, int64_t end) {
    const gat::Scores p = given;
    for (int64_t head = 0; head < p.heads; ++head) {
      for (int64_t c = 0; c < p.channels; c += W) {
        score_columns_backward<T, Sides, W>(p, first, end, head,
                                            head * p.channels + min(c, p.channels - W));
      }
    }
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
