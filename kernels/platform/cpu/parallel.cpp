#include "platform/cpu/parallel.hpp"

#include <ATen/Parallel.h>

#include <atomic>
#include <thread>

namespace hearth::kernels::cpu {

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void run_tasks(int64_t count, void (*run)(const void*, int64_t, int), const void* context) {
  std::atomic<int64_t> next{0};
  at::parallel_for(0, min<int64_t>(count, thread_count()), 1, [&](int64_t thread, int64_t) {
    for (int64_t task = next++; task < count; task = next++) {
      run(context, task, static_cast<int>(thread));
    }
  });
}

void wait_for_turn(const int64_t* turn, int64_t mine) {
  // A turn lasts microseconds, which is less than it takes to wake a thread that sleeps.
  while (__atomic_load_n(turn, __ATOMIC_ACQUIRE) != mine) std::this_thread::yield();
}

// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes it.
void end_turn(int64_t* turn) { __atomic_fetch_add(turn, 1, __ATOMIC_RELEASE); }

}  // namespace hearth::kernels::cpu
