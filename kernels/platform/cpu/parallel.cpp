#include "platform/cpu/parallel.hpp"

#include <ATen/Parallel.h>

#include <atomic>
#include <thread>
#include <vector>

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

void run_tasks_in_shares(int64_t count, void (*run)(const void*, int64_t, int),
                         const void* context) {
  constexpr size_t kCacheLineBytes = 64;
  struct alignas(kCacheLineBytes) Share {
    std::atomic<int64_t> taken{0};
  };
  const int64_t threads = min<int64_t>(count, thread_count());
  std::vector<Share> shares(threads);
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t first = owner * count / threads;
      const int64_t size = (owner + 1) * count / threads - first;
      std::atomic<int64_t>& taken = shares[owner].taken;
      if (taken.load(std::memory_order_relaxed) >= size) continue;
      for (int64_t n = taken++; n < size; n = taken++)
        run(context, first + n, static_cast<int>(thread));
    }
  });
}

void wait_for_count(const int64_t* counter, int64_t count) {
  // A turn lasts microseconds, which is less than it takes to wake a thread that sleeps.
  while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) std::this_thread::yield();
}

// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes it.
void set_count(int64_t* counter, int64_t count) {
  __atomic_store_n(counter, count, __ATOMIC_RELEASE);
}

}  // namespace hearth::kernels::cpu
