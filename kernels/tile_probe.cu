// A probe of the MMA, which tells a wrong lane layout from a wrong kernel.
#include "platform/gpu/staging.cuh"
#include "platform/gpu/tile.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

/// out = (a bᵀ) c, by one wave, with each tile padded by zeros to the width of the widest panel.
template <class T>
struct TileProbe {
  using S = Stored<T>;
  using Mma = MmaFor<T>;
  static constexpr int kWidth = 64;
  static constexpr int kStride = staged_stride<S>(kWidth);

  struct alignas(16) Shared {
    S rows[3 * kTile * kStride];
  };
  HEARTH_INLINE static constexpr int threads(int wave) { return wave; }

  const S* operands;
  float* out;

  HEARTH_DEVICE void operator()(int64_t /*block*/, Shared& shared) const {
    TileCopy<S, 3 * kTile, kWidth, kWave> copy;
    copy.begin(shared.rows, operands, kTile, 3 * kTile, kTile);
    copy.commit();
    wait_for_tiles(copy);
    AccumulatorGrid<T, 1, 1> dots{};
    dots.template add_dots<kWidth>(
        kTile, [&](int, int d) { return Mma::load_a(shared.rows + d, kStride); },
        [&](int, int d) { return Mma::load_b(shared.rows + kTile * kStride + d, kStride); });
    AccumulatorGrid<T, 1, kWidth / kTile> totals{};
    totals.add_weighted(dots, shared.rows + 2 * kTile * kStride, kStride, kTile);
    HEARTH_UNROLL
    for (int r = 0; r < Mma::kRows; ++r)
      totals.store_weighted(r, out + Mma::row(r) * kTile, kTile, 1);
  }
};

}  // namespace

void probe_tile(DType dtype, bool tf32, const void* operands, float* out, void* stream) {
  with_tile_type(dtype, tf32, [&]<class T>(T) {
    launch(TileProbe<T>{static_cast<const Stored<T>*>(operands), out}, 1, stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
