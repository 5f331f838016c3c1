// Forward on the GPU, after FlashAttention-2. A thread block owns queries. For each step of keys:
//   S = Q Kᵀ,   P = exp(S - row max),   O = O * rescale + P V
// where each lane keeps the online softmax of its rows. V is copied during Q Kᵀ, and the next K
// during P V. O is divided by the sum of P at the end.
//
// Few queries would leave most of a card idle, so their keys are split among thread blocks, and
// `ForwardMerge` combines the results (split-K, or Flash-Decoding).
#pragma once

#include "attention/gpu_block.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

/// The dimensions of the grid of thread blocks, from the fastest to the slowest.
struct ForwardGrid {
  int slices;  ///< Of the head's columns.
  int splits;  ///< Of a list of keys. Above 1, thread blocks write `SplitResults`.
  int row_blocks;
  int packed_heads;  ///< Whose queries share a thread block.
};

/// The result of each split, not yet normalized, in the scratch memory.
struct SplitResults {
  float* output;  ///< [splits, rows, width]
  float* states;  ///< [splits, rows, kStats]: the row maximum and the sum
  int64_t rows;

  HEARTH_INLINE SplitResults(const Problem& p, void* scratch, int splits)
      : output(static_cast<float*>(scratch)), rows(p.batch * p.heads * p.queries) {
    states = output + splits * rows * p.width;
  }
};

template <class T, int Width, bool FewQueries>
struct ForwardPass
    : Tiling<T, Width, FewQueries ? AttentionPass::FewQueries : AttentionPass::Forward> {
  using Base = Tiling<T, Width, FewQueries ? AttentionPass::FewQueries : AttentionPass::Forward>;
  using S = Stored<T>;
  using Mma = MmaFor<T>;
  using Scores = typename Base::Scores;
  using Accumulators = typename Base::Accumulators;
  using Shared = typename Base::Shared;
  static constexpr int kStep = Base::kStep;

  /// Weights are multiplied by 2 to this power, to keep them clear of a unit that flushes
  /// subnormals.
  static constexpr int kUpscaleLog2 = std::is_same_v<T, Half> && kAbilities.flushes_half ? 11 : 0;
  /// Rescaling is lazy: a row's maximum is raised only when a weight would pass 2 to this power,
  /// which half precision still holds. That is rare after the first step.
  static constexpr float kMaxExponent = kUpscaleLog2 > 0 ? 15 : 8;
  /// The maximum is normally subtracted as an offset, in the FMA that scales a score. Up to this
  /// size, the offset's own rounding changes a weight by less than 2⁻¹⁴.
  static constexpr float kLargestOffset = 1024;

  /// A lane's share of its rows so far. Each lane sums its own columns until the end.
  struct State {
    Accumulators output{};
    OnlineSoftmax<float> softmax[Scores::kRows];
  };

  /// For each of a lane's rows, what `weight_of` adds to the exponent.
  using Offsets = Pack<float, Scores::kRows>;

  Problem p;
  Forward f;
  Factors factors;
  ForwardGrid grid;

  HEARTH_DEVICE void operator()(int64_t index, Shared& shared) const {
    if constexpr (kRunsHere<T>) run(index, shared);
  }

  HEARTH_DEVICE void run(int64_t index, Shared& shared) const {
    const int column =
        Base::kColumns < Width ? pop_coordinate(index, grid.slices) * Base::kColumns : 0;
    const int split = FewQueries ? pop_coordinate(index, grid.splits) : 0;
    // A head's last blocks go first, since under a causal mask they are the longest.
    const int first = (grid.row_blocks - 1 - pop_coordinate(index, grid.row_blocks)) * Base::kRows;
    const int packed = FewQueries ? grid.packed_heads : 1;
    const int head = pop_coordinate(index, static_cast<int>(p.heads) / packed) * packed;
    const int64_t b = index;
    const int queries = static_cast<int>(p.queries);
    const int width = static_cast<int>(p.width);
    const OwnRows<FewQueries> own{b, head, first + Base::wave_row(), packed * queries};

    auto ranges = Base::ranges(p.plan.by_query, FewQueries ? 0 : first / kBlock, queries,
                               [&](int block) { return p.plan.query_list(b, head, block); });
    if constexpr (FewQueries) ranges[0] = ranges[0].part(split, grid.splits);
    Walk<Base::kLists, kStep, kStep == kBlock> walk(p.plan.by_query, ranges, kBlock,
                                                    static_cast<int>(p.keys));
    const int key_head = head / (static_cast<int>(p.heads) / static_cast<int>(p.key_heads));
    const S* keys = p.k.row<S>(b, key_head, 0);
    const S* values = p.v.row<S>(b, key_head, 0) + column;
    typename Base::template Copy<kStep> key_copy;
    typename Base::template Copy<kStep, Base::kColumns> value_copy;

    Visit next = walk.next();
    Base::begin(key_copy, shared.row(0), keys, p.k, next, width);
    key_copy.commit();
    const typename Base::OwnOperand q(p, p.q, own, shared.row(2 * kStep));
    State state;
    while (next.rows > 0) {
      const Visit visit = next;
      // A wave with nothing to do in this step still helps to copy, and meets the barriers.
      const bool listed = visit.pattern != kUnlisted && own.first < own.count;
      key_copy.wait();
      barrier();
      Base::begin(value_copy, shared.row(kStep), values, p.v, visit, width - column);
      value_copy.commit();
      next = walk.next();
      Scores scores{};
      if (listed) {
        scores = q.dots(shared.row(0));
        Base::add_bias(scores, p, factors.scale, own, visit);
      }
      if (!Base::is_unmasked(visit)) {
        if (listed)
          Base::for_each_masked(p, own, visit, [&](int r, int c) { scores(r, c) = kMaskedScore; });
        Base::clear_unseen(p, walk, visit, value_copy);
      }
      value_copy.wait();
      barrier();
      Base::begin(key_copy, shared.row(0), keys, p.k, next, width);
      key_copy.commit();
      if (!listed) continue;
      const Offsets offsets = raise_maxima(scores, state);
      if (p.dropout.seed != nullptr) apply_dropout(scores, offsets, state, own, visit);
      exponentiate(scores, offsets, state);
      state.output.add_weighted(scores, shared.row(kStep), Base::kStride, width - column);
    }
    if constexpr (kAbilities.async_copies) key_copy.wait();
    write(state, own, column, split);
  }

  [[nodiscard]] HEARTH_DEVICE float weight_of(float score, float offset) const {
    return fast_exp2(__builtin_fmaf(score, factors.to_log2, offset));
  }

  /// Returns the offsets for this step's scores. If any row of the wave needs a new maximum, this
  /// rescales the output so far, and subtracts the maxima from `scores` instead.
  HEARTH_DEVICE Offsets raise_maxima(Scores& scores, State& state) const {
    const float to_log2 = factors.to_log2;
    float lane_max[Scores::kRows];
    Offsets offset;
    bool must_raise = false;
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      lane_max[r] = scores(r, 0);
      HEARTH_UNROLL
      for (int c = 1; c < Scores::kColumns; ++c) lane_max[r] = fmaxf(lane_max[r], scores(r, c));
      offset[r] = kUpscaleLog2 - state.softmax[r].row_max * to_log2;
      must_raise |= __builtin_fmaf(lane_max[r], to_log2, offset[r]) > kMaxExponent;
      must_raise |= fabsf(offset[r]) > kLargestOffset;  // As for a row that has had no key yet.
    }
    if (any_lane(must_raise)) {
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        OnlineSoftmax<float>& softmax = state.softmax[r];
        state.output.scale_row(r, softmax.raise_max(Mma::row_max(lane_max[r]), ScoreExp{to_log2}));
        offset[r] = kUpscaleLog2;
        HEARTH_UNROLL
        for (int c = 0; c < Scores::kColumns; ++c) scores(r, c) -= softmax.row_max;
      }
    }
    return offset;
  }

  HEARTH_DEVICE void exponentiate(Scores& scores, const Offsets& offsets, State& state) const {
    HEARTH_UNROLL
    for (int c = 0; c < Scores::kColumns; ++c) {
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        scores(r, c) = weight_of(scores(r, c), offsets[r]);
        state.softmax[r].sum += scores(r, c);
      }
    }
  }

  /// A dropped score still counts in the softmax's sum, so this adds it there and then masks it.
  /// That leaves no branch between the exponentials and P V. Dropout's scale waits until the end,
  /// since it could overflow half precision.
  HEARTH_DEVICE void apply_dropout(Scores& scores, const Offsets& offsets, State& state,
                                   const OwnRows<FewQueries>& own, const Visit& visit) const {
    const DropoutMask mask(p.dropout);
    uint32_t row_keys[Scores::kRows];
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const Place place = own.place(p, Scores::row(r));
      row_keys[r] = mask.row_key(p.query_index(own.b, place.head, place.index));
    }
    HEARTH_UNROLL
    for (int c = 0; c < Scores::kColumns; ++c) {
      const uint32_t column_key = mask.column_key(visit.first + Scores::column(c));
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        const bool keeps = mask.keeps(row_keys[r] ^ column_key);
        const float score = scores(r, c);
        state.softmax[r].sum += weight_of(keeps ? kMaskedScore : score, offsets[r]);
        scores(r, c) = keeps ? score : kMaskedScore;
      }
    }
  }

  HEARTH_DEVICE void write(State& state, const OwnRows<FewQueries>& own, int column,
                           int split) const {
    constexpr float kDownscale = 1.0F / (1 << kUpscaleLog2);
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      OnlineSoftmax<float>& softmax = state.softmax[r];
      softmax.sum = Mma::row_sum(softmax.sum) * kDownscale;
      const Place place = own.place(p, Scores::row(r));
      const int used = place.inside ? static_cast<int>(p.width) - column : 0;
      const bool writes_state = place.inside && column == 0 && Mma::column(0) == 0;
      const int64_t query = p.query_index(own.b, place.head, place.index);
      if (FewQueries && grid.splits > 1) {
        const SplitResults parts(p, f.scratch, grid.splits);
        const int64_t row = split * parts.rows + query;
        state.output.store_weighted(r, parts.output + row * p.width + column, used, kDownscale);
        if (writes_state)
          store_pack(parts.states + kStats * row, Pack<float, 2>{{softmax.row_max, softmax.sum}});
      } else {
        const float normalizer = softmax.normalizer();
        state.output.store_weighted(r, f.out.row<S>(own.b, place.head, place.index) + column, used,
                                    normalizer * kDownscale * factors.dropout_scale);
        if (writes_state) {
          store_pack(static_cast<float*>(f.stats) + kStats * query,
                     Pack<float, 2>{{softmax.row_max, normalizer}});
        }
      }
    }
  }
};

/// Merges the splits' results in their order, with a thread for each 16 bytes of the output.
template <class S>
struct ForwardMerge : FlatKernel {
  static constexpr int kPack = kPackSize<S>;

  Problem p;
  Forward f;
  Factors factors;
  int splits;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const SplitResults parts(p, f.scratch, splits);
    int64_t index = thread_in(block);
    const int column = pop_coordinate(index, static_cast<int>(p.width) / kPack) * kPack;
    const int64_t query = index;
    if (query >= parts.rows) return;
    const ScoreExp exp{factors.to_log2};
    OnlineSoftmax<float> softmax;
    Pack<float, kPack> output{};
    for (int64_t row = query; row < splits * parts.rows; row += parts.rows) {
      const auto state = load_pack<2>(parts.states + kStats * row);
      const OnlineSoftmax<float> split{.row_max = state[0], .sum = state[1]};
      const auto part = load_pack<kPack>(parts.output + row * p.width + column);
      const float rescale = softmax.raise_max(split.row_max, exp);
      const float weight = softmax.merge(split, exp);
      HEARTH_UNROLL
      for (int i = 0; i < kPack; ++i) output[i] = output[i] * rescale + part[i] * weight;
    }
    const int position = pop_coordinate(index, static_cast<int>(p.queries));
    const int head = pop_coordinate(index, static_cast<int>(p.heads));
    store_floats(f.out.row<S>(index, head, position) + column, output,
                 softmax.normalizer() * factors.dropout_scale);
    if (column != 0) return;
    store_pack(static_cast<float*>(f.stats) + kStats * query,
               Pack<float, 2>{{softmax.row_max, softmax.normalizer()}});
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
