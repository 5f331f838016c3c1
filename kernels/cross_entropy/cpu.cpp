// Cross-entropy for one instruction set. params.hpp has the mathematics. A task is a run of rows,
// and a row stays in cache over its three passes: the maximum, the sum and the gradient.
#include "cross_entropy/params.hpp"
#include "platform/cpu/for_each_row.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

template <class T, class A = Accumulator<T>>
A largest_of(const T* row, int64_t count) {
  auto lanes = splat<Vec<A>>(kLowest<A>);
  A largest = kLowest<A>;
  for_each_vector<A>(count, [&](int64_t j, auto n) {
    if constexpr (decltype(n)::value == 1) {
      largest = max(largest, load<1>(row + j));
    } else {
      lanes = max(lanes, load<n>(row + j));
    }
  });
  A each[kLanes<A>];
  store(each, lanes);
  for (const A value : each) largest = max(largest, value);
  return largest;
}

/// `sum_over` in blocks, so that the many small terms of a long row are not lost beside the sum.
template <class A, class F>
HEARTH_INLINE A sum_in_blocks(int64_t count, const F& term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    total += sum_over<A>(min(kBlock, count - first),
                         [&](int64_t j, auto n) { return term(first + j, n); });
  }
  return static_cast<A>(total);
}

template <class T>
void cross_entropy_row(const cross_entropy::Problem& p, int64_t row) {
  using A = Accumulator<T>;
  T* const z = static_cast<T*>(p.logits) + row * p.row_stride;
  A& loss = static_cast<A*>(p.losses)[row];
  const int64_t target = p.targets[row];
  const int64_t classes = p.classes;
  if (target == p.ignore_index || target < 0 || target >= classes) {
    loss = target == p.ignore_index ? 0 : static_cast<A>(__builtin_nan(""));
    for (int64_t j = 0; j < classes; ++j) store(z + j, loss);
    return;
  }

  const A row_max = largest_of(z, classes);
  const A sum =
      sum_in_blocks<A>(classes, [&](int64_t j, auto n) { return exp(load<n>(z + j) - row_max); });
  const A sum_of_logits = p.smoothing == 0 ? 0 : sum_in_blocks<A>(classes, [&](int64_t j, auto n) {
    return load<n>(z + j);
  });
  const auto log_sum = static_cast<A>(__builtin_log(sum));
  const A target_logit = load<1>(z + target);
  loss = cross_entropy::RowTerms<A>{row_max, log_sum}.loss(p, target_logit, sum_of_logits);
  if (!p.writes_gradient) return;

  const A scale = p.scales != nullptr ? static_cast<const A*>(p.scales)[row] : 1;
  const auto uniform = static_cast<A>(p.smoothing / static_cast<double>(classes));
  const auto probability = [&](auto logit) { return exp(logit - row_max - log_sum); };
  for_each_vector<A>(classes, [&](int64_t j, auto n) {
    store(z + j, (probability(load<n>(z + j)) - uniform) * scale);
  });
  store(z + target,
        (probability(target_logit) - static_cast<A>(1 - p.smoothing) - uniform) * scale);
}

void cross_entropy_rows(const cross_entropy::Problem& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    for_each_row(p.rows, p.classes, [&](int64_t row) { cross_entropy_row<T>(p, row); });
  });
}

}  // namespace

extern const cross_entropy::Kernels cross_entropy_kernels{cross_entropy_rows};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
