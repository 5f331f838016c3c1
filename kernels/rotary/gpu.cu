// The rotary embedding on the GPU. params.hpp has the mathematics. A thread takes `N` pairs of one
// token, which are two packs, through a few heads that share their sines and cosines.
#include "platform/gpu/gpu.cuh"
#include "rotary/params.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace rotary {

using namespace kernels::rotary;

inline constexpr int kHeadsPerThread = 4;

template <class T, int N, bool Halves>
struct Rotate : FlatKernel {
  Problem p;
  int threads_per_head;
  int head_lanes;  ///< A thread takes every `head_lanes`-th head.

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    int64_t token = thread_in(block);
    const int64_t pair = int64_t{pop_coordinate(token, threads_per_head)} * N;
    const int first_head = pop_coordinate(token, head_lanes);
    if (token >= p.tokens) return;
    const bool turns = pair < p.pairs;
    const int64_t first_channel = Halves && turns ? pair : 2 * pair;
    const int64_t distance = Halves && turns ? p.pairs : N;

    Rotation<float> rotations[N] = {};
    if (turns) {
      const auto position = p.signed_position<float>(token);
      const auto frequencies = load_pack<N>(static_cast<const float*>(p.frequencies) + pair);
      HEARTH_UNROLL
      for (int i = 0; i < N; ++i) rotations[i] = rotation_by(position * frequencies[i]);
    }
    for (int64_t head = first_head; head < p.heads; head += head_lanes) {
      const int64_t at = (token * p.heads + head) * p.width + first_channel;
      Pack<float, N> packs[2] = {load_floats<N>(static_cast<const T*>(p.x) + at),
                                 load_floats<N>(static_cast<const T*>(p.x) + at + distance)};
      if (turns && head < p.turned_heads) turn(rotations, packs);
      store_floats(static_cast<T*>(p.out) + at, packs[0]);
      store_floats(static_cast<T*>(p.out) + at + distance, packs[1]);
    }
  }

  HEARTH_DEVICE static void turn(const Rotation<float> (&rotations)[N],
                                 Pack<float, N> (&packs)[2]) {
    HEARTH_UNROLL
    for (int i = 0; i < N; ++i) {
      // Where the pair lies, counting through both packs.
      const int first = Halves ? i : 2 * i;
      const int second = Halves ? N + i : 2 * i + 1;
      const float a = packs[first / N][first % N];
      const float b = packs[second / N][second % N];
      packs[first / N][first % N] = a * rotations[i].cos - b * rotations[i].sin;
      packs[second / N][second % N] = b * rotations[i].cos + a * rotations[i].sin;
    }
  }
};

namespace {

void rotate(const Problem& p, void* stream) {
  // A pack's size is a power of two, so it divides both numbers if it divides their bitwise or.
  const int64_t alignment = p.pairs | (p.width / 2);
  with_packs(p.dtype, alignment, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const auto threads_per_head = static_cast<int>(p.width / 2 / N);
    const auto head_lanes = static_cast<int>(ceil_div<int64_t>(p.heads, kHeadsPerThread));
    const int64_t threads = p.tokens * head_lanes * threads_per_head;
    if (p.halves) {
      launch_threads(Rotate<T, N, true>{{}, p, threads_per_head, head_lanes}, threads, stream);
    } else {
      launch_threads(Rotate<T, N, false>{{}, p, threads_per_head, head_lanes}, threads, stream);
    }
  });
}

}  // namespace
}  // namespace rotary

const kernels::rotary::Kernels& rotary_kernels() {
  static const kernels::rotary::Kernels table{rotary::rotate};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
