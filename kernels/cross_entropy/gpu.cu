// Cross-entropy on the GPU. params.hpp has the mathematics. A thread block takes a row. It reads
// the row once for an online softmax, and once more to overwrite it with its gradient.
#include "cross_entropy/params.hpp"
#include "platform/gpu/gpu.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace cross_entropy {

using namespace kernels::cross_entropy;

template <class T>
struct LossAndGradient {
  static constexpr int N = kPackSize<T>;
  static constexpr int kThreads = 512;
  static constexpr int kNarrowestWave = 32;

  struct Sums {
    OnlineSoftmax<float> softmax;
    float logits = 0;
  };

  struct Shared {
    float row_max[kThreads / kNarrowestWave];
    float sum[kThreads / kNarrowestWave];
    float logits[kThreads / kNarrowestWave];
  };

  HEARTH_INLINE static constexpr int threads(int /*wave*/) { return kThreads; }

  Problem p;

  HEARTH_DEVICE void operator()(int64_t row, Shared& shared) const {
    T* const z = static_cast<T*>(p.logits) + row * p.row_stride;
    float* const loss = static_cast<float*>(p.losses) + row;
    const int64_t target = p.targets[row];
    if (target == p.ignore_index || target < 0 || target >= p.classes) {
      fill(z, loss, target == p.ignore_index ? 0.0F : __builtin_nanf(""));
      return;
    }
    // Read before the barrier, after which other threads overwrite the row.
    const float target_logit = thread_index() == 0 ? load_floats<1>(z + target)[0] : 0.0F;
    const Sums sums = over_block(over_thread(z), shared);
    const RowTerms<float> terms{sums.softmax.row_max, __builtin_logf(sums.softmax.sum)};
    if (thread_index() == 0) *loss = terms.loss(p, target_logit, sums.logits);
    if (!p.writes_gradient) return;

    const float scale = p.scales != nullptr ? static_cast<const float*>(p.scales)[row] : 1.0F;
    const auto smoothing = static_cast<float>(p.smoothing);
    const float uniform = smoothing / static_cast<float>(p.classes);
    for (int64_t j = first_column(); j < p.classes; j += int64_t{kThreads} * N) {
      Pack<float, N> values = load_floats<N>(z + j);
      const auto target_in_pack = static_cast<int>(max<int64_t>(min<int64_t>(target - j, N), -1));
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) {
        const float probability = fast_exp(values[i] - terms.row_max - terms.log_sum);
        values[i] = probability - (i == target_in_pack ? 1 - smoothing : 0.0F) - uniform;
      }
      store_floats(z + j, values, scale);
    }
  }

  HEARTH_DEVICE static int64_t first_column() { return int64_t{thread_index()} * N; }

  HEARTH_DEVICE void fill(T* z, float* loss, float value) const {
    if (thread_index() == 0) *loss = value;
    Pack<float, N> values;
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) values[i] = value;
    for (int64_t j = first_column(); j < p.classes; j += int64_t{kThreads} * N)
      store_floats(z + j, values);
  }

  [[nodiscard]] HEARTH_DEVICE Sums over_thread(const T* z) const {
    Sums sums;
    for (int64_t j = first_column(); j < p.classes; j += int64_t{kThreads} * N) {
      Pack<float, N> values = load_floats<N>(z + j);
      const auto count = static_cast<int>(min<int64_t>(p.classes - j, N));
      float largest = kLowest<float>;
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) {
        sums.logits += i < count ? values[i] : 0.0F;
        values[i] = i < count ? values[i] : -__builtin_inff();
        largest = max(largest, values[i]);
      }
      sums.softmax.raise_max(largest, FastExp{});
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) sums.softmax.add(values[i], FastExp{});
    }
    return sums;
  }

  HEARTH_DEVICE static Sums over_wave(Sums sums) {
    sums.softmax.raise_max(WaveGroup<>::max(sums.softmax.row_max), FastExp{});
    sums.softmax.sum = WaveGroup<>::sum(sums.softmax.sum);
    sums.logits = WaveGroup<>::sum(sums.logits);
    return sums;
  }

  /// Every thread gets the same result.
  HEARTH_DEVICE static Sums over_block(const Sums& own, Shared& shared) {
    const Sums wave = over_wave(own);
    if (lane_index() == 0) {
      shared.row_max[wave_index()] = wave.softmax.row_max;
      shared.sum[wave_index()] = wave.softmax.sum;
      shared.logits[wave_index()] = wave.logits;
    }
    barrier();
    const int lane = lane_index();
    Sums of_one_wave;
    if (lane < kThreads / kWave)
      of_one_wave = {{shared.row_max[lane], shared.sum[lane]}, shared.logits[lane]};
    return over_wave(of_one_wave);
  }
};

namespace {

void rows(const Problem& p, void* stream) {
  with_type(p.dtype, [&]<class T>(T) { launch(LossAndGradient<T>{p}, p.rows, stream); });
}

}  // namespace
}  // namespace cross_entropy

const kernels::cross_entropy::Kernels& cross_entropy_kernels() {
  static const kernels::cross_entropy::Kernels table{cross_entropy::rows};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
