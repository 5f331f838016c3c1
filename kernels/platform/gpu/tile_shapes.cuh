// The tile shapes of each architecture, for every kernel that is built on MMAs.
#pragma once

#include "platform/gpu/architecture.cuh"

namespace hearth::kernels::gpu {

/// The waves in a block of those kernels.
inline constexpr int kTileWaves = 4;

/// The build option HEARTH_TILE_SHAPES, for timing other shapes against the table's: `narrow` gives
/// each wave of attention 16 rows, and `short` halves its step.
enum class ShapeChoice : uint8_t { Table, Narrow, Short };
#ifdef HEARTH_SHAPE_CHOICE
inline constexpr ShapeChoice kShapeChoice = ShapeChoice::HEARTH_SHAPE_CHOICE;
#else
inline constexpr ShapeChoice kShapeChoice = ShapeChoice::Table;
#endif

/// Which rows of the tables serve a type on a card.
enum class TileFamily : uint8_t { Ampere, AmpereTf32, Turing, Cdna, Rdna, Plain };

template <class T>
HEARTH_INLINE constexpr TileFamily tile_family(Architecture architecture) {
  if (unit_for<T>(architecture) == MatrixUnit::None) return TileFamily::Plain;
  switch (architecture) {
    case Architecture::Ampere:
      return std::is_same_v<T, Tf32> ? TileFamily::AmpereTf32 : TileFamily::Ampere;
    case Architecture::Turing: return TileFamily::Turing;
    case Architecture::Cdna: return TileFamily::Cdna;
    default: return TileFamily::Rdna;
  }
}

enum class AttentionPass : uint8_t { Forward, FewQueries, QueryGradients, KeyGradients };

/// Where a thread block keeps the rows that it owns, as attention/gpu_block.cuh explains them.
/// `Global` reads them again in every step, through the caches.
enum class Placement : uint8_t { Registers, Shared, Global };

struct AttentionShape {
  int row_tiles;  ///< Tiles of 16 own rows, for each wave.
  int step;       ///< The streamed rows that are staged at a time.
  int columns;    ///< Of the result. Wider heads take several blocks, which repeat the scores.
  Placement placement;

  [[nodiscard]] HEARTH_INLINE constexpr int rows() const { return kTileWaves * row_tiles * kTile; }
};

/// `width` is 64, 128 or 256.
template <class T>
HEARTH_INLINE constexpr AttentionShape attention_shape(Architecture architecture,
                                                       AttentionPass pass, int width) {
  constexpr Placement R = Placement::Registers;
  constexpr Placement S = Placement::Shared;
  constexpr Placement G = Placement::Global;
  // By family, then a line for each width. Each is {row_tiles, step, columns, placement}.
  // clang-format off
  constexpr AttentionShape kShapes[6][3][4] = {
      // Forward        Few queries      dq               dk and dv
      {{{2, 64,  64, R}, {1, 64,  64, R}, {2, 32,  64, R}, {2, 32,  64, S}},   // Ampere
       {{2, 64, 128, S}, {1, 64, 128, R}, {1, 32, 128, R}, {1, 32, 128, S}},
       {{1, 32, 256, S}, {1, 32, 256, R}, {1, 16, 256, S}, {1, 16, 128, S}}},
      {{{2, 32,  64, S}, {1, 32,  64, R}, {1, 32,  64, S}, {1, 32,  64, S}},   // Ampere, TF32
       {{1, 32, 128, S}, {1, 32, 128, R}, {1, 16, 128, S}, {1, 16, 128, S}},
       {{1, 16, 256, S}, {1, 16, 128, G}, {1, 16, 128, G}, {1, 16,  64, G}}},
      {{{2, 32,  64, R}, {1, 32,  64, R}, {1, 32,  64, R}, {1, 32,  64, S}},   // Turing
       {{1, 32, 128, R}, {1, 32, 128, R}, {1, 16, 128, R}, {1, 16, 128, S}},
       {{1, 16, 256, S}, {1, 16, 128, R}, {1, 16, 128, G}, {1, 16,  64, G}}},
      {{{2, 64,  64, R}, {1, 64,  64, R}, {2, 32,  64, R}, {2, 32,  64, R}},   // CDNA
       {{2, 32, 128, R}, {1, 32, 128, R}, {2, 16, 128, R}, {1, 32, 128, R}},
       {{1, 16, 256, R}, {1, 16, 256, R}, {1, 16, 256, R}, {1, 16, 256, R}}},
      {{{2, 32,  64, S}, {1, 32,  64, R}, {1, 32,  64, S}, {1, 32,  64, S}},   // RDNA
       {{1, 32, 128, S}, {1, 32, 128, R}, {1, 16, 128, S}, {1, 16, 128, S}},
       {{1, 16, 128, S}, {1, 16, 128, G}, {1, 16, 128, G}, {1, 16,  64, G}}},
      {{{2, 16,  64, S}, {1, 16,  64, G}, {1, 16,  64, S}, {1, 16,  64, S}},   // Plain FMA
       {{1, 16, 128, S}, {1, 16, 128, G}, {1, 16, 128, G}, {1, 16,  64, G}},
       {{1, 16, 128, G}, {1, 16, 128, G}, {1, 16, 128, G}, {1, 16,  64, G}}}};
  // clang-format on
  const int family = static_cast<int>(tile_family<T>(architecture));
  const int line = width / 128;
  AttentionShape shape = kShapes[family][line][static_cast<int>(pass)];
  if (kShapeChoice == ShapeChoice::Narrow) shape.row_tiles = 1;
  if (kShapeChoice == ShapeChoice::Short && shape.step > kTile) shape.step /= 2;
  return shape;
}

struct GemmShape {
  int row_tiles;    ///< For each wave.
  int depth_bytes;  ///< Of each row, staged at a time.
};

template <class T>
HEARTH_INLINE constexpr GemmShape gemm_shape(Architecture architecture) {
  // In the order of `TileFamily`.
  constexpr GemmShape kShapes[6] = {{4, 128}, {4, 128}, {4, 64}, {4, 64}, {2, 64}, {2, 64}};
  return kShapes[static_cast<int>(tile_family<T>(architecture))];
}

}  // namespace hearth::kernels::gpu
