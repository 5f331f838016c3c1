// Backward on the GPU, without atomics: one launch whose blocks own queries makes dq, and one whose
// blocks own keys makes dk and dv. Both are the same code, with the sides exchanged.
#pragma once

#include "attention/gpu_block.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

/// What an entry needs of its query.
struct QueryRecord {
  float top;
  float log2_normalizer;
  float delta;
  uint32_t dropout_key;
};

/// The values of scratch memory in a record.
inline constexpr int kRecord = 4;

HEARTH_DEVICE QueryRecord load_record(const void* from) {
  return bit_cast<QueryRecord>(load_words<kRecord>(from));
}

/// Fills the scratch memory with the records, with a lane group for each query.
template <class S>
struct BackwardRecords : FlatKernel {
  static constexpr int kGroup = 8;
  static constexpr int kPack = kPackSize<S>;

  Problem p;
  Backward g;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const LaneGroup group{kGroup};
    const int64_t query = thread_in(block) / kGroup;
    int64_t b = query;
    const int position = take(b, static_cast<int>(p.queries));
    const int head = take(b, static_cast<int>(p.heads));
    if (b >= p.batch) return;
    const S* out = g.out.row<S>(b, head, position);
    const S* grad = g.grad_out.row<S>(b, head, position);
    float delta = 0;
    for (int d = group.rank() * kPack; d < p.width; d += kGroup * kPack)
      delta += dot(load_floats<kPack>(out + d), load_floats<kPack>(grad + d));
    delta = group.sum(delta);
    if (group.rank() != 0) return;
    const auto stats = load_pack<2>(static_cast<const float*>(g.stats) + 2 * query);
    const QueryRecord record{stats[0], log2f(stats[1]), delta,
                             DropoutMask(p.dropout).row_key(query)};
    store_pack(static_cast<uint32_t*>(g.scratch) + query * kRecord,
               bit_cast<Words<kRecord>>(record));
  }
};

/// Keeps a row's ds within half precision's normal range, for a unit that flushes subnormals. The
/// size of ds follows the loss's, so the factor is a power of two that falls as larger values come.
struct GradientLift {
  static constexpr float kLimit = 32768;
  static constexpr uint32_t kExponentBits = 0x7f800000;

  float factor = 0x1p60F;

  [[nodiscard]] HEARTH_DEVICE bool overflows(float largest) const {
    return largest * factor > kLimit;
  }

  /// Leaves room for values 4 to 8 times `largest`. Returns the factor for what is summed so far.
  HEARTH_DEVICE float lower_for(float largest) {
    if (!overflows(largest)) return 1;
    const float before = factor;
    factor = kLimit / 8 / bit_cast<float>(bit_cast<uint32_t>(largest) & kExponentBits);
    return factor / before;
  }
};

template <class T, int Width, bool ForKeys>
struct BackwardPass
    : Tiling<T, Width, ForKeys ? AttentionPass::KeyGradients : AttentionPass::QueryGradients> {
  using Base =
      Tiling<T, Width, ForKeys ? AttentionPass::KeyGradients : AttentionPass::QueryGradients>;
  using S = Stored<T>;
  using Tiles = Tile<T>;
  using Scores = typename Base::Scores;
  using Totals = typename Base::Totals;
  using Shared = typename Base::Shared;
  using Resident = typename Base::Resident;
  using Rows = OwnRows<false>;
  static constexpr int kStep = Base::kStep;
  static constexpr int kStride = Base::kStride;
  static constexpr int kBuffers = staging_buffers(kArchitecture);

  static constexpr bool kRoundsToHalf = std::is_same_v<T, Half> && !Tiles::kPlain;
  /// Lifts p clear of half precision's subnormals.
  static constexpr float kWeightLift = kRoundsToHalf ? 16384 : 1;
  static constexpr bool kLiftsGradients = kRoundsToHalf && kAbilities.flushes_half;
  /// Values that no query sees are cleared either in their products with g, or in their copy where
  /// that passes through registers. Each takes fewer instructions on its cards.
  static constexpr bool kClearsProducts = ForKeys || kAbilities.async_copies;

  struct State {
    Totals scores{};  ///< dq or dk
    Totals values{};  ///< dv
    GradientLift lifts[Scores::kRows];
    QueryRecord records[Scores::kRows];  ///< Where the block owns queries.
  };

  /// Copies the streamed pair: k and v, or q and grad_out. A streamed query's record goes to the
  /// spare bytes behind its row of q.
  struct Stream {
    const View& first_view;
    const View& second_view;
    const S* first;
    const S* second;
    const S* records;
    typename Base::template Copy<kStep> first_copy;
    typename Base::template Copy<kStep> second_copy;
    typename Base::template Copy<kStep, kPackSize<S>> record_copy;

    HEARTH_DEVICE void begin(S* to, const Visit& visit, int width) {
      Base::begin(first_copy, to, first, first_view, visit, width);
      Base::begin(second_copy, to + kStep * kStride, second, second_view, visit, width);
      if constexpr (ForKeys) {
        record_copy.begin(to + Width, records + int64_t{visit.first} * kPackSize<S>, kPackSize<S>,
                          visit.rows, kPackSize<S>);
      }
      first_copy.commit();
    }

    HEARTH_DEVICE void receive_all() const {
      if constexpr (ForKeys) {
        receive(first_copy, second_copy, record_copy);
      } else {
        receive(first_copy, second_copy);
      }
    }
  };

  Problem p;
  Backward g;
  Factors factors;
  int slices;
  int row_blocks;

  HEARTH_DEVICE void operator()(int64_t index, Shared& shared) const {
    if constexpr (kRunsHere<T>) run(index, shared);
  }

  HEARTH_DEVICE void run(int64_t index, Shared& shared) const {
    const int column = Base::kColumns < Width ? take(index, slices) * Base::kColumns : 0;
    // The blocks that are longest under a causal mask go first.
    const int block = take(index, row_blocks);
    const int first = (ForKeys ? block : row_blocks - 1 - block) * Base::kRows;
    const int head = take(index, static_cast<int>(ForKeys ? p.key_heads : p.heads));
    const Rows own{index, head, first + Base::wave_row(),
                   static_cast<int>(ForKeys ? p.keys : p.queries)};
    S* home = shared.row(2 * kBuffers * kStep);
    const Resident pair[2] = {{p, ForKeys ? p.k : p.q, own, home},
                              {p, ForKeys ? p.v : g.grad_out, own,
                               home + (Base::kHome == Home::Shared ? Base::kRows * kStride : 0)}};
    State state;
    const int group = static_cast<int>(p.heads) / static_cast<int>(p.key_heads);
    if constexpr (ForKeys) {
      for (int h = head * group; h < (head + 1) * group; ++h)
        sweep({own.b, h, own.first, own.count}, h, first, column, pair, shared, state);
    } else {
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r)
        state.records[r] = load_record(record_of(own.b, head, own.place(p, Scores::row(r)).index));
      sweep(own, head / group, first, column, pair, shared, state);
    }
    write(state, own, column);
  }

  [[nodiscard]] HEARTH_DEVICE const S* record_of(int64_t b, int head, int query) const {
    return static_cast<const S*>(g.scratch) + p.query_index(b, head, query) * kPackSize<S>;
  }

  /// Streams the listed rows of one head past. `own.head` is the queries' head, as for the bias.
  HEARTH_DEVICE void sweep(const Rows& own, int streamed_head, int first, int column,
                           const Resident (&pair)[2], Shared& shared, State& state) const {
    const BlockLists& lists = ForKeys ? p.plan.by_key : p.plan.by_query;
    const auto ranges = Base::ranges(lists, first / kBlock, own.count, [&](int block) {
      return ForKeys ? p.plan.plane(own.b, own.head) * p.key_blocks() + block
                     : p.plan.query_list(own.b, own.head, block);
    });
    Walk<Base::kLists, kStep, false> walk(
        lists, ranges, ForKeys ? static_cast<int>(p.plan.repeats) * kBlock : kBlock,
        static_cast<int>(ForKeys ? p.queries : p.keys));
    const View& first_view = ForKeys ? p.q : p.k;
    const View& second_view = ForKeys ? g.grad_out : p.v;
    Stream stream{first_view,
                  second_view,
                  first_view.row<S>(own.b, streamed_head, 0),
                  second_view.row<S>(own.b, streamed_head, 0),
                  record_of(own.b, own.head, 0),
                  {},
                  {},
                  {}};
    const int width = static_cast<int>(p.width);
    int buffer = 0;
    Visit next = walk.next();
    stream.begin(shared.row(0), next, width);
    const auto receive_next = [&] {
      if (!ForKeys && next.pattern != kFull) {
        Base::clear_unseen(p, walk, next, stream.first_copy);
        if constexpr (!kClearsProducts) Base::clear_unseen(p, walk, next, stream.second_copy);
      }
      stream.receive_all();
    };
    receive_next();
    while (next.rows > 0) {
      const Visit visit = next;
      const S* streamed = shared.row(buffer);
      if constexpr (kBuffers > 1) buffer ^= 2 * kStep;
      next = walk.next();
      stream.begin(shared.row(buffer), next, width);
      if (visit.pattern != kUnlisted && own.first < own.count)
        step(own, visit, column, pair, streamed, state);
      receive_next();
    }
  }

  HEARTH_DEVICE void step(const Rows& own, const Visit& visit, int column,
                          const Resident (&pair)[2], const S* streamed, State& state) const {
    const S* second = streamed + kStep * kStride;
    const auto record = [&](int r, int c) {
      if constexpr (ForKeys) return load_record(streamed + Scores::column(c) * kStride + Width);
      return state.records[r];
    };
    Scores weights = pair[0].dots(streamed);
    Scores gradients = pair[1].dots(second);
    Base::add_bias(weights, p, factors.scale, own, visit);
    if (!Base::is_whole(visit)) {
      Base::for_each_hidden(p, own, visit, [&](int r, int c) {
        weights(r, c) = kHidden;
        if constexpr (kClearsProducts) gradients(r, c) = 0;
      });
    }
    if (p.dropout.seed == nullptr) {
      differentiate<false>(weights, gradients, own, visit, record);
    } else {
      differentiate<true>(weights, gradients, own, visit, record);
    }
    const int used = static_cast<int>(p.width) - column;
    if constexpr (ForKeys) {
      state.values.add_weighted(weights, second + column, kStride, used);
    } else if (g.grad_scores != nullptr && column == 0) {
      write_gradients(gradients, own, visit);
    }
    if constexpr (kLiftsGradients) lift(gradients, state);
    state.scores.add_weighted(gradients, streamed + column, kStride, used);
  }

  /// Turns scores into p where dropout keeps it, and <g, v> into ds.
  template <bool Dropout, class Record>
  HEARTH_DEVICE void differentiate(Scores& weights, Scores& gradients, const Rows& own,
                                   const Visit& visit, const Record& record_at) const {
    const DropoutMask mask(Dropout ? p.dropout : DropoutRate{});
    const int own_first = Dropout ? pinned(own.first) : 0;
    HEARTH_UNROLL
    for (int c = 0; c < Scores::kColumns; ++c) {
      QueryRecord record{};
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        if (!ForKeys || r == 0) record = record_at(r, c);
        const float weight = fast_exp2(
            __builtin_fmaf(weights(r, c) - record.top, factors.to_log2, record.log2_normalizer));
        float kept = weight;
        float product = gradients(r, c);
        if constexpr (Dropout) {
          const int key = ForKeys ? own_first + Scores::row(r) : visit.first + Scores::column(c);
          const bool keeps = mask.keeps(record.dropout_key ^ mask.column_key(key));
          kept = keeps ? weight : 0;
          product = keeps ? product * factors.dropout_scale : 0;
        }
        weights(r, c) = kept * kWeightLift;
        gradients(r, c) = weight * (product - record.delta);
      }
    }
  }

  HEARTH_DEVICE static void lift(Scores& gradients, State& state) {
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      float largest = 0;
      HEARTH_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) largest = fmaxf(largest, fabsf(gradients(r, c)));
      if (any_lane(state.lifts[r].overflows(largest)))
        state.scores.scale_row(r, state.lifts[r].lower_for(Tiles::row_max(largest)));
      gradients.scale_row(r, state.lifts[r].factor);
    }
  }

  /// For the gradient of the bias.
  HEARTH_DEVICE void write_gradients(Scores& gradients, const Rows& own, const Visit& visit) const {
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const Place place = own.place(p, Scores::row(r));
      const int64_t block = p.score_block(own.b, own.head, place.index / kBlock, visit.entry);
      float* row = static_cast<float*>(g.grad_scores) +
                   (block * kBlock + place.index % kBlock) * kBlock + visit.first % kBlock;
      HEARTH_UNROLL
      for (int n = 0; n < kStep / kTile * Tiles::kSumRuns; ++n) {
        const int tile = n / Tiles::kSumRuns;
        const auto run = gradients.dot_run(r, tile, n % Tiles::kSumRuns);
        if (place.inside) store_pack(row + run.column, run.values);
      }
    }
  }

  HEARTH_DEVICE void write(const State& state, const Rows& own, int column) const {
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const Place place = own.place(p, Scores::row(r));
      const int used = place.inside ? static_cast<int>(p.width) - column : 0;
      const auto row = [&](const View& view) {
        return view.row<S>(own.b, own.head, place.index) + column;
      };
      state.scores.store_weighted(r, row(ForKeys ? g.grad_k : g.grad_q), used,
                                  factors.scale / (kLiftsGradients ? state.lifts[r].factor : 1));
      if constexpr (ForKeys)
        state.values.store_weighted(r, row(g.grad_v), used, factors.dropout_scale / kWeightLift);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
