// Work sharing for CPU kernels, on LibTorch's intra-op threads.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::cpu {

/// How many threads `parallel_tasks` can use when called from here.
int thread_count();

void run_tasks(int64_t count, void (*run)(const void* context, int64_t task, int thread),
               const void* context);

void run_tasks_in_shares(int64_t count, void (*run)(const void* context, int64_t task, int thread),
                         const void* context);

template <class F>
void call_task(const void* body, int64_t task, int thread) {
  (*static_cast<const F*>(body))(task, thread);
}

/// Calls `body(task, thread)` once for each task below `count`, with `thread < thread_count()`.
/// Threads take the next task as they come free, so put the long ones first.
template <class F>
HEARTH_INLINE void parallel_tasks(int64_t count, const F& body) {
  run_tasks(count, call_task<F>, &body);
}

/// The same for tasks that cover consecutive rows of a tensor. Each thread starts on its own share
/// of them, as in LibTorch's ops, and then helps the others. So from one op to the next, the rows
/// of a small tensor stay in the same core's cache.
template <class F>
HEARTH_INLINE void parallel_row_tasks(int64_t count, const F& body) {
  run_tasks_in_shares(count, call_task<F>, &body);
}

/// Lets the tasks of one `parallel_tasks` take turns: one waits until another has set `counter` to
/// at least `count`. A task may wait only for tasks with lower numbers, which are sure to have
/// started. `parallel_row_tasks` gives no such guarantee, so its tasks must never wait.
void wait_for_count(const int64_t* counter, int64_t count);
void set_count(int64_t* counter, int64_t count);

}  // namespace hearth::kernels::cpu
