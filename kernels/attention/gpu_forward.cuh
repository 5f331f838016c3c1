// Forward on the GPU. A block owns queries, and each lane keeps its rows' softmax online. V is
// copied during Q Kᵀ, and the next K during P V.
#pragma once

#include "attention/gpu_block.cuh"
#include "platform/online_softmax.hpp"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

/// How the work is dealt out to blocks, from the fastest index to the slowest.
struct ForwardGrid {
  int slices;  ///< Of the head's columns.
  int splits;  ///< Of a list of keys. Above 1, blocks write `Parts` and `ForwardMerge` ends the
               ///< job.
  int row_blocks;
  int packed_heads;  ///< That share a block's rows.
};

/// The unfinished results of split lists, in the scratch memory.
struct Parts {
  float* totals;  ///< [splits, rows, width]
  float* states;  ///< [splits, rows, 2]: the top and the sum
  int64_t rows;

  HEARTH_INLINE Parts(const Problem& p, void* scratch, int splits)
      : totals(static_cast<float*>(scratch)), rows(p.batch * p.heads * p.queries) {
    states = totals + splits * rows * p.width;
  }
};

template <class T, int Width, bool Few>
struct ForwardPass : Tiling<T, Width, Few ? AttentionPass::FewQueries : AttentionPass::Forward> {
  using Base = Tiling<T, Width, Few ? AttentionPass::FewQueries : AttentionPass::Forward>;
  using S = Stored<T>;
  using Tiles = Tile<T>;
  using Scores = typename Base::Scores;
  using Totals = typename Base::Totals;
  using Shared = typename Base::Shared;
  static constexpr int kStep = Base::kStep;

  /// Weights are multiplied by 2 to this power, to keep them clear of a unit that flushes
  /// subnormals.
  static constexpr int kLift = std::is_same_v<T, Half> && kAbilities.flushes_half ? 11 : 0;
  /// A row's top is raised only when a weight would pass 2 to this power, which is rare after the
  /// first step. Half precision holds that.
  static constexpr float kMaxExponent = kLift > 0 ? 15 : 8;
  /// Up to this exponent, rounding the top's own exponent changes a weight by less than 2⁻¹⁴.
  static constexpr float kLargestTop = 1024;

  /// A lane's share of its rows so far. Each lane sums its own columns until the end.
  struct State {
    Totals totals{};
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
    const int column = Base::kColumns < Width ? take(index, grid.slices) * Base::kColumns : 0;
    const int split = Few ? take(index, grid.splits) : 0;
    // A head's last blocks go first, since under a causal mask they are the longest.
    const int first = (grid.row_blocks - 1 - take(index, grid.row_blocks)) * Base::kRows;
    const int packed = Few ? grid.packed_heads : 1;
    const int head = take(index, static_cast<int>(p.heads) / packed) * packed;
    const int64_t b = index;
    const int queries = static_cast<int>(p.queries);
    const int width = static_cast<int>(p.width);
    const OwnRows<Few> own{b, head, first + Base::wave_row(), packed * queries};

    auto ranges = Base::ranges(p.plan.by_query, Few ? 0 : first / kBlock, queries,
                               [&](int block) { return p.plan.query_list(b, head, block); });
    if constexpr (Few) ranges[0] = ranges[0].part(split, grid.splits);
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
    const typename Base::Resident q(p, p.q, own, shared.row(2 * kStep));
    State state;
    while (next.rows > 0) {
      const Visit visit = next;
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
      if (!Base::is_whole(visit)) {
        if (listed)
          Base::for_each_hidden(p, own, visit, [&](int r, int c) { scores(r, c) = kHidden; });
        Base::clear_unseen(p, walk, visit, value_copy);
      }
      value_copy.wait();
      barrier();
      Base::begin(key_copy, shared.row(0), keys, p.k, next, width);
      key_copy.commit();
      if (!listed) continue;
      const Offsets offsets = raise_tops(scores, state);
      if (p.dropout.seed != nullptr) drop(scores, offsets, state, own, visit);
      exponentiate(scores, offsets, state);
      state.totals.add_weighted(scores, shared.row(kStep), Base::kStride, width - column);
    }
    if constexpr (kAbilities.async_copies) key_copy.wait();
    write(state, own, column, split);
  }

  [[nodiscard]] HEARTH_DEVICE float weight_of(float score, float offset) const {
    return fast_exp2(__builtin_fmaf(score, factors.to_log2, offset));
  }

  /// Where a top must rise, this rescales what is summed so far and subtracts the top from
  /// `scores`.
  HEARTH_DEVICE Offsets raise_tops(Scores& scores, State& state) const {
    const float to_log2 = factors.to_log2;
    float highest[Scores::kRows];
    Offsets offset;
    bool raise = false;
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      highest[r] = scores(r, 0);
      HEARTH_UNROLL
      for (int c = 1; c < Scores::kColumns; ++c) highest[r] = fmaxf(highest[r], scores(r, c));
      offset[r] = kLift - state.softmax[r].top * to_log2;
      raise |= __builtin_fmaf(highest[r], to_log2, offset[r]) > kMaxExponent;
      raise |= fabsf(offset[r]) > kLargestTop;  // As for a row that has had no key yet.
    }
    if (any_lane(raise)) {
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        OnlineSoftmax<float>& softmax = state.softmax[r];
        state.totals.scale_row(r, softmax.raise(Tiles::row_max(highest[r]), ScoreExp{to_log2}));
        offset[r] = kLift;
        HEARTH_UNROLL
        for (int c = 0; c < Scores::kColumns; ++c) scores(r, c) -= softmax.top;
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

  /// Counts each dropped score in its sum and then hides it, so that no branch comes between the
  /// exponentials and the product. Dropout's scale waits until the end, since it could overflow
  /// half precision.
  HEARTH_DEVICE void drop(Scores& scores, const Offsets& offsets, State& state,
                          const OwnRows<Few>& own, const Visit& visit) const {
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
        state.softmax[r].sum += weight_of(keeps ? kHidden : score, offsets[r]);
        scores(r, c) = keeps ? score : kHidden;
      }
    }
  }

  HEARTH_DEVICE void write(State& state, const OwnRows<Few>& own, int column, int split) const {
    constexpr float kUnlift = 1.0F / (1 << kLift);
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      OnlineSoftmax<float>& softmax = state.softmax[r];
      softmax.sum = Tiles::row_sum(softmax.sum) * kUnlift;
      const Place place = own.place(p, Scores::row(r));
      const int used = place.inside ? static_cast<int>(p.width) - column : 0;
      const bool writes_state = place.inside && column == 0 && Tiles::column(0) == 0;
      const int64_t query = p.query_index(own.b, place.head, place.index);
      if (Few && grid.splits > 1) {
        const Parts parts(p, f.scratch, grid.splits);
        const int64_t row = split * parts.rows + query;
        state.totals.store_weighted(r, parts.totals + row * p.width + column, used, kUnlift);
        if (writes_state)
          store_pack(parts.states + 2 * row, Pack<float, 2>{{softmax.top, softmax.sum}});
      } else {
        const float normalizer = softmax.normalizer();
        state.totals.store_weighted(r, f.out.row<S>(own.b, place.head, place.index) + column, used,
                                    normalizer * kUnlift * factors.dropout_scale);
        if (writes_state) {
          store_pack(static_cast<float*>(f.stats) + 2 * query,
                     Pack<float, 2>{{softmax.top, normalizer}});
        }
      }
    }
  }
};

/// Merges the parts of split lists in their order, with a thread for each 16 bytes of the output.
template <class S>
struct ForwardMerge : FlatKernel {
  static constexpr int kPack = kPackSize<S>;

  Problem p;
  Forward f;
  Factors factors;
  int splits;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const Parts parts(p, f.scratch, splits);
    int64_t index = thread_in(block);
    const int column = take(index, static_cast<int>(p.width) / kPack) * kPack;
    const int64_t query = index;
    if (query >= parts.rows) return;
    const ScoreExp exp{factors.to_log2};
    OnlineSoftmax<float> softmax;
    Pack<float, kPack> total{};
    for (int64_t row = query; row < splits * parts.rows; row += parts.rows) {
      const auto state = load_pack<2>(parts.states + 2 * row);
      const auto part = load_pack<kPack>(parts.totals + row * p.width + column);
      const float shrink = softmax.raise(state[0], exp);
      const float weight = softmax.merge({state[0], state[1]}, exp);
      HEARTH_UNROLL
      for (int i = 0; i < kPack; ++i) total[i] = total[i] * shrink + part[i] * weight;
    }
    const int position = take(index, static_cast<int>(p.queries));
    const int head = take(index, static_cast<int>(p.heads));
    store_floats(f.out.row<S>(index, head, position) + column, total,
                 softmax.normalizer() * factors.dropout_scale);
    if (column != 0) return;
    store_pack(static_cast<float*>(f.stats) + 2 * query,
               Pack<float, 2>{{softmax.top, softmax.normalizer()}});
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
