// The least time in which a graph's rows can be read, for the benchmarks to compare with.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <bit>

namespace {

using at::Tensor;

template <int Lines>
uint32_t touch_lines(const float* data, int64_t width, const int32_t* rows, int64_t count) {
  constexpr int64_t kLine = 16;
  constexpr int64_t kAhead = 32;
  uint32_t bits = 0;
  for (int64_t e = 0; e < count; ++e) {
    const float* row = data + rows[e] * width;
    const float* upcoming = data + rows[std::min(e + kAhead, count - 1)] * width;
    for (int64_t c = 0; c < width; c += Lines * kLine) {
#pragma GCC unroll 8
      for (int64_t line = 0; line < Lines; ++line) {
        const int64_t at = std::min(c + line * kLine, width - 1);
        __builtin_prefetch(upcoming + at, 0, 2);
        bits ^= std::bit_cast<uint32_t>(row[at]);
      }
    }
  }
  return bits;
}

/// The floor of a gather: reads one number from each cache line of the rows `index` of `x`.
double touch_rows(const Tensor& x, const Tensor& index) {
  const int64_t width = x.stride(0);
  const auto touch = width > 64 ? touch_lines<8> : (width > 16 ? touch_lines<4> : touch_lines<1>);
  return at::parallel_reduce(
      0, index.numel(), 1024, 0.0,
      [&](int64_t begin, int64_t end, double total) {
        return total + touch(x.const_data_ptr<float>(), width,
                             index.const_data_ptr<int32_t>() + begin, end - begin);
      },
      std::plus<>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth_bridge, m) {
  m.def("touch_rows(Tensor x, Tensor index) -> float", touch_rows);
}
