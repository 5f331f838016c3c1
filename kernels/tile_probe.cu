// A probe of the tile product, which tells a wrong lane layout from a wrong kernel.
#include "platform/gpu/tile.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

/// out = (a bᵀ) c, by one wave. It takes every step of the tile interface once.
template <class T>
struct TileProbe {
  struct alignas(16) Shared {
    T operands[3][kTile * kTile];
  };
  HEARTH_INLINE static constexpr int threads(int wave) { return wave; }

  const T* operands;
  float* out;

  HEARTH_DEVICE void operator()(int64_t /*block*/, Shared& shared) const {
    using Tiles = Tile<T>;
    for (int i = thread_index(); i < 3 * kTile * kTile; i += kWave) {
      shared.operands[i / (kTile * kTile)][i % (kTile * kTile)] = operands[i];
    }
    barrier();
    typename Tiles::Sum first{};
    typename Tiles::Sum second{};
    Tiles::multiply(Tiles::load_left(shared.operands[0], kTile),
                    Tiles::load_right_transposed(shared.operands[1], kTile), first);
    Tiles::multiply(Tiles::to_left(first), Tiles::load_right(shared.operands[2], kTile), second);
    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r) {
      HEARTH_UNROLL
      for (int c = 0; c < Tiles::kColumns; ++c)
        out[Tiles::row(r) * kTile + Tiles::column(c)] = second(r, c);
    }
  }
};

}  // namespace

void probe_tile(DType dtype, const void* operands, float* out, void* stream) {
  with_type(dtype, [&]<class T>(T) {
    launch(TileProbe<T>{static_cast<const T*>(operands), out}, 1, stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
