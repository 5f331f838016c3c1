// Work sharing for CPU kernels, on LibTorch's intra-op threads.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels::cpu {

/// How many threads `parallel_tasks` can use when called from here.
int thread_count();

void run_tasks(int64_t count, void (*run)(const void* context, int64_t task, int thread),
               const void* context);

/// Calls `body(task, thread)` once for each task below `count`, with `thread < thread_count()`.
/// Threads take the next task as they come free, so put the long ones first.
template <class F>
HEARTH_INLINE void parallel_tasks(int64_t count, const F& body) {
  run_tasks(
      count,
      [](const void* context, int64_t task, int thread) {
        (*static_cast<const F*>(context))(task, thread);
      },
      &body);
}

/// Lets tasks of one `parallel_tasks` take turns at something. `turn` counts the turns that are
/// over. A task may wait only for tasks with lower numbers, which are sure to have started.
void wait_for_turn(const int64_t* turn, int64_t mine);
void end_turn(int64_t* turn);

}  // namespace hearth::kernels::cpu
