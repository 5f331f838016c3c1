// A number of threads for one scope of a test.
#pragma once

#include <ATen/Parallel.h>

namespace hearth::testing {

/// Sets LibTorch's intra-op thread count. When the scope ends, the count from before it is back,
/// whatever the test has set in between.
class ThreadCount {
 public:
  explicit ThreadCount(int count) { at::set_num_threads(count); }
  ~ThreadCount() { at::set_num_threads(before_); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;

 private:
  int before_ = at::get_num_threads();
};

}  // namespace hearth::testing
