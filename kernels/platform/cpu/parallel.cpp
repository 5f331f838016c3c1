#include "platform/cpu/parallel.hpp"

#include <ATen/Parallel.h>

#include <atomic>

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

}  // namespace hearth::kernels::cpu
