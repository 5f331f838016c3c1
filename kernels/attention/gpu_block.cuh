// What forward and backward share on the GPU. A thread block owns some rows of one side (queries,
// or keys for dk and dv), and keeps their results in accumulators. It streams the rows of the other
// side that the plan lists through shared memory, a step at a time. Each of its waves takes a share
// of the own rows. Scores never leave the registers, where they lie as [own row][streamed row].
#pragma once

#include "attention/gpu_walk.cuh"
#include "platform/gpu/staging.cuh"
#include "platform/gpu/tile.cuh"
#include "platform/gpu/tile_shapes.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

/// Calls `body(T{}, width)` with the narrowest build that holds a head.
template <class F>
void with_variant(const Problem& p, const F& body) {
  if (p.width > kMaxGpuHeadSize)
    throw std::runtime_error("the head size is too large for the GPU kernel");
  with_tile_type(p.dtype, p.tf32, [&](auto type) {
    switch (gpu_head_size(p.width)) {
      case 64: return body(type, std::integral_constant<int, 64>{});
      case 128: return body(type, std::integral_constant<int, 128>{});
      default: return body(type, std::integral_constant<int, kMaxGpuHeadSize>{});
    }
  });
}

/// The score of an entry that the mask drops.
inline constexpr float kMaskedScore = -__builtin_huge_valf();

/// The problem's factors in float32.
struct Factors {
  float scale;
  /// Turns a score into an exponent of two: log2(e). Without a bias the kernels' scores are the
  /// bare dot products, and this includes the scale.
  float to_log2;
  float dropout_scale;

  static Factors of(const Problem& p) {
    return {static_cast<float>(p.scale),
            static_cast<float>((p.bias.data != nullptr ? 1 : p.scale) * kLog2E),
            static_cast<float>(p.dropout.scale)};
  }
};

/// The exponential of a difference of the kernels' scores.
struct ScoreExp {
  float to_log2;
  HEARTH_DEVICE float operator()(float x) const { return fast_exp2(x * to_log2); }
};

/// A row of a [batch, heads, length, width] array. Past the end it is the last row, not `inside`.
struct Place {
  int head;
  int index;
  bool inside;
};

/// The rows that a wave owns. With `Packed` they run on through the queries of the following heads.
template <bool Packed>
struct OwnRows {
  int64_t b;
  int head;
  int first;
  int count;  ///< The rows that all thread blocks own together.

  [[nodiscard]] HEARTH_DEVICE Place place(const Problem& p, int row) const {
    const int unclamped = no_hoist(first) + row;
    const int index = min(unclamped, count - 1);
    const int queries = static_cast<int>(p.queries);
    if constexpr (Packed) return {head + index / queries, index % queries, unclamped < count};
    return {head, index, unclamped < count};
  }
};

/// The sizes of one pass. `Width` bounds the head size.
template <class T, int Width, AttentionPass Pass>
struct Tiling {
  using S = Stored<T>;
  using Mma = MmaFor<T>;
  static constexpr bool kBackward = Pass >= AttentionPass::QueryGradients;
  static constexpr bool kOwnsKeys = Pass == AttentionPass::KeyGradients;
  static constexpr int kStride = staged_stride<S>(Width);

  HEARTH_INLINE static constexpr AttentionShape shape(Architecture architecture) {
    return attention_shape<T>(architecture, Pass, Width);
  }

  /// Forward stages q, a step of k and a step of v. Backward owns two arrays and streams two.
  HEARTH_INLINE static constexpr int staged_rows(Architecture architecture) {
    const AttentionShape s = shape(architecture);
    const int own = s.placement == Placement::Shared ? s.rows() : 0;
    return kBackward ? 2 * (own + staging_buffers(architecture) * s.step) : own + 2 * s.step;
  }

  HEARTH_INLINE static constexpr int shared_bytes(Architecture architecture) {
    return staged_rows(architecture) * kStride * static_cast<int>(sizeof(S));
  }

  HEARTH_INLINE static constexpr int threads(int wave) { return kTileWaves * wave; }

  static constexpr int kRowTiles = shape(kArchitecture).row_tiles;
  static constexpr int kRows = shape(kArchitecture).rows();
  static constexpr int kStep = shape(kArchitecture).step;
  static constexpr int kColumns = shape(kArchitecture).columns;
  static constexpr Placement kPlacement = shape(kArchitecture).placement;
  static constexpr int kLists = kRows / kBlock;  ///< Of the plan, that cover the own rows.
  static constexpr int kThreads = kTileWaves * kWave;
  static_assert(!kRunsHere<T> || shared_bytes(kArchitecture) <= kAbilities.shared_bytes);

  /// The streamed tiles, and then the own rows if they live here.
  struct alignas(16) Shared {
    S data[staged_rows(kArchitecture) * kStride];
    HEARTH_DEVICE S* row(int index) { return data + index * kStride; }
  };

  using Scores = AccumulatorGrid<T, kRowTiles, kStep / kTile>;
  using Accumulators = AccumulatorGrid<T, kRowTiles, kColumns / kTile>;
  template <int Rows, int Columns = Width>
  using Copy = TileCopy<S, Rows, Columns, kThreads, kStride>;

  /// This wave's first row, counted from the thread block's.
  HEARTH_DEVICE static int wave_row() { return wave_uniform(wave_index()) * kRowTiles * kTile; }

  /// The entries of the `kLists` blocks of the mask from `first_block`, starting with this wave's
  /// block. `list_of(block)` is the index of a block's list.
  template <class F>
  HEARTH_DEVICE static Pack<EntryRange, kLists> ranges(const BlockLists& lists, int first_block,
                                                       int length, const F& list_of) {
    Pack<EntryRange, kLists> all;
    HEARTH_UNROLL
    for (int i = 0; i < kLists; ++i) {
      const int block = first_block + (wave_row() / kBlock + i) % kLists;
      all[i] = block * kBlock < length ? EntryRange::of(lists, list_of(block)) : EntryRange{};
    }
    return all;
  }

  /// Begins to copy `columns` columns of a visit's rows. `head` points at row 0 of `view`'s head.
  template <class AnyCopy>
  HEARTH_DEVICE static void begin(AnyCopy& copy, S* to, const S* head, const View& view,
                                  const Visit& visit, int columns) {
    const int stride = static_cast<int>(view.row_stride);
    copy.begin(to, head + int64_t{visit.first} * stride, stride, visit.rows, columns);
  }

  /// A wave's own rows of one array, as operand A of the MMAs.
  class OwnOperand {
   public:
    /// Rows in shared memory can be read after the next wait for copies and the barrier behind it.
    template <bool Packed>
    HEARTH_DEVICE OwnOperand(const Problem& p, const View& view, const OwnRows<Packed>& own,
                             S* shared)
        : width_(static_cast<int>(p.width)) {
      if constexpr (kPlacement == Placement::Shared) {
        static_assert(!Packed);
        const int first = own.first - wave_row();
        Copy<kRows> copy;
        begin(copy, shared, view.row<S>(own.b, own.head, 0), view, {first, own.count - first},
              width_);
        copy.commit();
        if constexpr (!kAbilities.async_copies) copy.wait();
        staged_ = shared + wave_row() * kStride;
      } else {
        HEARTH_UNROLL
        for (int r = 0; r < Scores::kRows; ++r) {
          const Place place = own.place(p, Scores::row(r));
          rows_[r] = view.row<S>(own.b, place.head, place.index);
        }
      }
      if constexpr (kPlacement == Placement::Registers) {
        static_assert(!Mma::kIsFallback, "its loop over the depth is not unrolled");
        HEARTH_UNROLL
        for (int n = 0; n < kRowTiles * kDepths; ++n)
          held_[n / kDepths][n % kDepths] = fetch(n / kDepths, n % kDepths * Mma::kDepth);
      }
    }

    /// The dot products with the `kStep` rows at `streamed`.
    [[nodiscard]] HEARTH_DEVICE Scores dots(const S* streamed) const {
      Scores dots{};
      dots.template add_dots<Width, kPlacement == Placement::Global>(
          width_, [&](int tile, int d) { return operand(tile, d); },
          [&](int tile, int d) {
            return Mma::load_b(streamed + tile * kTile * kStride + d, kStride);
          });
      return dots;
    }

   private:
    static constexpr int kDepths = kPlacement == Placement::Registers ? Width / Mma::kDepth : 1;

    [[nodiscard]] HEARTH_DEVICE typename Mma::FragmentA fetch(int tile, int d) const {
      return Mma::load_a_from_global(rows_ + tile * Mma::kRows, d, width_);
    }

    [[nodiscard]] HEARTH_DEVICE typename Mma::FragmentA operand(int tile, int d) const {
      if constexpr (kPlacement == Placement::Shared) {
        return Mma::load_a(staged_ + tile * kTile * kStride + d, kStride);
      } else if constexpr (kPlacement == Placement::Registers) {
        return held_[tile][d / Mma::kDepth];
      } else {
        return fetch(tile, d);
      }
    }

    int width_;
    const S* staged_;
    const S* rows_[Scores::kRows];
    typename Mma::FragmentA held_[kRowTiles][kDepths];
  };

  /// Turns dot products into scores, if there is a bias.
  template <bool Packed>
  HEARTH_DEVICE static void add_bias(Scores& scores, const Problem& p, float scale,
                                     const OwnRows<Packed>& own, const Visit& visit) {
    if (p.bias.data == nullptr) return;
    if (std::is_same_v<S, float> || p.bias_has_accumulator_type) {
      add_bias_of<float>(scores, p, scale, own, visit);
    } else {
      add_bias_of<S>(scores, p, scale, own, visit);
    }
  }

  HEARTH_DEVICE static bool is_unmasked(const Visit& visit) {
    return visit.pattern == kFull && visit.rows >= kStep;
  }

  /// Calls `hide(r, c)` for each of a lane's scores that the mask drops, or that lies past the end.
  template <bool Packed, class F>
  HEARTH_DEVICE static void for_each_masked(const Problem& p, const OwnRows<Packed>& own,
                                            const Visit& visit, const F& hide) {
    const uint64_t inside = visit.rows < kBlock ? (uint64_t{1} << visit.rows) - 1 : ~uint64_t{0};
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      uint64_t visible = inside;
      if (visit.pattern != kFull) {
        const int64_t side =
            kPatternSides * int64_t{visit.pattern} + (kOwnsKeys ? kByKey : kByQuery);
        const int row = own.place(p, Scores::row(r)).index;
        visible &=
            p.plan.bits[side * kBlock + (row & (kBlock - 1))] >> (visit.first & (kBlock - 1));
      }
      visible >>= Scores::column(0);
      HEARTH_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        const int bit = Scores::column_offset(c);
        const auto half = static_cast<uint32_t>(visible >> (bit / 32 * 32));  // One register.
        if ((half & 1U << bit % 32) == 0) hide(r, c);
      }
    }
  }

  /// Clears the keys that no query of the thread block sees, in a copy that is under way. Every
  /// wave must call this, except that one whose pattern is full would find nothing.
  template <class AnyWalk, class AnyCopy>
  HEARTH_DEVICE static void clear_unseen(const Problem& p, const AnyWalk& walk, const Visit& visit,
                                         AnyCopy& copy) {
    const int other = kLists > 1 ? walk.other_pattern(visit) : kUnlisted;
    if (visit.rows == 0 || visit.pattern == kFull || other == kFull) return;
    // At least one of the two is listed.
    const auto by_key = [&](int pattern, int otherwise) {
      const int64_t listed = pattern != kUnlisted ? pattern : otherwise;
      return p.plan.bits + (kPatternSides * listed + kByKey) * kBlock +
             (visit.first & (kBlock - 1));
    };
    const uint64_t* own_queries = by_key(visit.pattern, other);
    const uint64_t* other_queries = by_key(other, visit.pattern);
    const auto unseen = [&](int row) {
      return (own_queries[row] | (kLists > 1 ? other_queries[row] : 0)) == 0;
    };
    copy.clear_rows(unseen);
  }

 private:
  template <class B, bool Packed>
  HEARTH_DEVICE static void add_bias_of(Scores& scores, const Problem& p, float scale,
                                        const OwnRows<Packed>& own, const Visit& visit) {
    const int64_t own_stride = kOwnsKeys ? p.bias_key_stride : p.bias.row_stride;
    const int64_t stride = kOwnsKeys ? p.bias.row_stride : p.bias_key_stride;
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const Place place = own.place(p, Scores::row(r));
      const int first = no_hoist(Scores::column(0));
      const B* bias =
          p.bias.row<B>(own.b, place.head, 0) + place.index * own_stride + visit.first * stride;
      HEARTH_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        const int column = min(first + Scores::column_offset(c), visit.rows - 1);
        // An explicit FMA, so that backward rounds as forward did.
        scores(r, c) = __builtin_fmaf(scores(r, c), scale, to_float(bias[column * stride]));
      }
      scheduling_barrier();
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
