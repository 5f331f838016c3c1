// A probe of the tile product, which tells a wrong lane layout from a wrong kernel.
#include "platform/gpu/staging.cuh"
#include "platform/gpu/tile.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace {

/// out = (a bᵀ) c, by one wave, with each tile padded by zeros to the width of the widest panel.
template <class T>
struct TileProbe {
  using S = Stored<T>;
  using Tiles = Tile<T>;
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
    receive(copy);
    TileGrid<T, 1, 1> dots{};
    dots.template add_dots<kWidth>(
        kTile, [&](int, int d) { return Tiles::load_left(shared.rows + d, kStride); },
        [&](int, int d) { return Tiles::load_right(shared.rows + kTile * kStride + d, kStride); });
    TileGrid<T, 1, kWidth / kTile> totals{};
    totals.add_weighted(dots, shared.rows + 2 * kTile * kStride, kStride, kTile);
    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r)
      totals.store_weighted(r, out + Tiles::row(r) * kTile, kTile, 1);
  }
};

}  // namespace

void probe_tile(DType dtype, bool tf32, const void* operands, float* out, void* stream) {
  with_tile_type(dtype, tf32, [&]<class T>(T) {
    launch(TileProbe<T>{static_cast<const Stored<T>*>(operands), out}, 1, stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
