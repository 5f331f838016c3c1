// Backward on the GPU, after FlashAttention-2. With G the gradient of the output, each step
// recomputes P from the scores, and then, as in params.hpp:
//   dP = G Vᵀ,   dS = P * (dP - delta),   dQ += dS K,   dK += dSᵀ Q,   dV += Pᵀ G
// There are three launches, and no atomics. The first writes a record for each query. In the
// second, thread blocks own queries and make dq. In the third they own keys and make dk and dv.
// The last two are the same code, with the sides exchanged.
#pragma once

#include "attention/gpu_block.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

/// What backward needs of a query, in one load.
struct QueryRecord {
  float row_max;
  float log2_normalizer;
  float delta;
  uint32_t dropout_key;
};

/// A record's size in 32-bit words.
inline constexpr int kRecordWords = 4;

HEARTH_DEVICE QueryRecord load_record(const void* from) {
  return bit_cast<QueryRecord>(load_words<kRecordWords>(from));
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
    const int position = pop_coordinate(b, static_cast<int>(p.queries));
    const int head = pop_coordinate(b, static_cast<int>(p.heads));
    if (b >= p.batch) return;
    const S* out = g.out.row<S>(b, head, position);
    const S* grad = g.grad_out.row<S>(b, head, position);
    float delta = 0;
    for (int d = group.rank() * kPack; d < p.width; d += kGroup * kPack)
      delta += dot(load_floats<kPack>(out + d), load_floats<kPack>(grad + d));
    delta = group.sum(delta);
    if (group.rank() != 0) return;
    const auto stats = load_pack<kStats>(static_cast<const float*>(g.stats) + kStats * query);
    const QueryRecord record{stats[kRowMax], log2f(stats[kNormalizer]), delta,
                             DropoutMask(p.dropout).row_key(query)};
    store_pack(static_cast<uint32_t*>(g.scratch) + query * kRecordWords,
               bit_cast<Words<kRecordWords>>(record));
  }
};

/// Keeps a row's ds within half precision's normal range, for a unit that flushes subnormals. The
/// size of ds follows the loss's, so the factor is a power of two that falls as larger values come.
struct GradientUpscale {
  static constexpr float kLimit = 32768;
  static constexpr uint32_t kExponentBits = 0x7f800000;

  float factor = 0x1p60F;

  [[nodiscard]] HEARTH_DEVICE bool overflows(float largest) const {
    return largest * factor > kLimit;
  }

  /// Lowers the factor to leave room for 4 to 8 times `largest`. Returns new factor / old factor.
  HEARTH_DEVICE float lower_for(float largest) {
    if (!overflows(largest)) return 1;
    const float before = factor;
    const auto power_of_two = bit_cast<float>(bit_cast<uint32_t>(largest) & kExponentBits);
    factor = kLimit / 8 / power_of_two;
    return factor / before;
  }
};

/// Makes dq, or with `ForKeys` dk and dv. Where a name reads "x or y", x is for dq.
template <class T, int Width, bool ForKeys>
struct BackwardPass
    : Tiling<T, Width, ForKeys ? AttentionPass::KeyGradients : AttentionPass::QueryGradients> {
  using Base =
      Tiling<T, Width, ForKeys ? AttentionPass::KeyGradients : AttentionPass::QueryGradients>;
  using S = Stored<T>;
  using Mma = MmaFor<T>;
  using Scores = typename Base::Scores;
  using Accumulators = typename Base::Accumulators;
  using Shared = typename Base::Shared;
  using OwnOperand = typename Base::OwnOperand;
  using Rows = OwnRows</*Packed=*/false>;
  static constexpr int kStep = Base::kStep;
  static constexpr int kStride = Base::kStride;
  static constexpr int kBuffers = staging_buffers(kArchitecture);

  static constexpr bool kRoundsToHalf = std::is_same_v<T, Half> && !Mma::kIsFallback;
  /// Multiplies p, to keep it clear of half precision's subnormals.
  static constexpr float kWeightUpscale = kRoundsToHalf ? 16384 : 1;
  static constexpr bool kUpscalesGradients = kRoundsToHalf && kAbilities.flushes_half;
  /// NaN in a value that no query sees must not spread. Either its products <g, v> are cleared, or
  /// the value is, while its copy passes through registers. Each is the cheaper on its cards.
  static constexpr bool kClearsProducts = ForKeys || kAbilities.async_copies;

  /// The two arrays of which a thread block owns rows.
  struct OwnPair {
    OwnOperand q_or_k;
    OwnOperand grad_out_or_v;
  };

  struct State {
    Accumulators grad_q_or_k{};
    Accumulators grad_v{};
    GradientUpscale upscales[Scores::kRows];
    QueryRecord records[Scores::kRows];  ///< Where the block owns queries.
  };

  /// Copies the streamed pair: k and v, or q and grad_out. A streamed query's record goes to the
  /// spare bytes behind its row of q.
  struct Stream {
    const View& k_or_q_view;
    const View& v_or_grad_view;
    const S* k_or_q;
    const S* v_or_grad;
    const S* records;
    typename Base::template Copy<kStep> k_or_q_copy;
    typename Base::template Copy<kStep> v_or_grad_copy;
    typename Base::template Copy<kStep, kPackSize<S>> record_copy;

    HEARTH_DEVICE void begin(S* to, const Visit& visit, int width) {
      Base::begin(k_or_q_copy, to, k_or_q, k_or_q_view, visit, width);
      Base::begin(v_or_grad_copy, to + kStep * kStride, v_or_grad, v_or_grad_view, visit, width);
      if constexpr (ForKeys) {
        record_copy.begin(to + Width, records + int64_t{visit.first} * kPackSize<S>, kPackSize<S>,
                          visit.rows, kPackSize<S>);
      }
      k_or_q_copy.commit();
    }

    HEARTH_DEVICE void wait_for_all() const {
      if constexpr (ForKeys) {
        wait_for_tiles(k_or_q_copy, v_or_grad_copy, record_copy);
      } else {
        wait_for_tiles(k_or_q_copy, v_or_grad_copy);
      }
    }
  };

  Problem p;
  Backward g;
  Factors factors;
  int slices;      ///< Thread blocks that divide a head's columns.
  int row_blocks;  ///< Thread blocks that divide a head's own rows.

  HEARTH_DEVICE void operator()(int64_t index, Shared& shared) const {
    if constexpr (kRunsHere<T>) run(index, shared);
  }

  HEARTH_DEVICE void run(int64_t index, Shared& shared) const {
    const int column = Base::kColumns < Width ? pop_coordinate(index, slices) * Base::kColumns : 0;
    // The blocks that are longest under a causal mask go first.
    const int block = pop_coordinate(index, row_blocks);
    const int first = (ForKeys ? block : row_blocks - 1 - block) * Base::kRows;
    const int head = pop_coordinate(index, static_cast<int>(ForKeys ? p.key_heads : p.heads));
    const Rows own{index, head, first + Base::wave_row(),
                   static_cast<int>(ForKeys ? p.keys : p.queries)};
    // In shared memory, the own rows follow the buffers of the two streamed arrays.
    S* own_storage = shared.row(2 * kBuffers * kStep);
    const OwnPair pair{
        {p, ForKeys ? p.k : p.q, own, own_storage},
        {p, ForKeys ? p.v : g.grad_out, own,
         own_storage + (Base::kPlacement == Placement::Shared ? Base::kRows * kStride : 0)}};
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

  /// Runs `step` on the listed rows of one head. `own.head` is the queries' head, as for the bias.
  HEARTH_DEVICE void sweep(const Rows& own, int streamed_head, int first, int column,
                           const OwnPair& pair, Shared& shared, State& state) const {
    const BlockLists& lists = ForKeys ? p.plan.by_key : p.plan.by_query;
    const auto ranges = Base::ranges(lists, first / kBlock, own.count, [&](int block) {
      return ForKeys ? p.plan.plane(own.b, own.head) * p.key_blocks() + block
                     : p.plan.query_list(own.b, own.head, block);
    });
    Walk<Base::kLists, kStep, /*OneStep=*/false> walk(
        lists, ranges, ForKeys ? static_cast<int>(p.plan.repeats) * kBlock : kBlock,
        static_cast<int>(ForKeys ? p.queries : p.keys));
    const View& k_or_q_view = ForKeys ? p.q : p.k;
    const View& v_or_grad_view = ForKeys ? g.grad_out : p.v;
    Stream stream{k_or_q_view,
                  v_or_grad_view,
                  k_or_q_view.row<S>(own.b, streamed_head, 0),
                  v_or_grad_view.row<S>(own.b, streamed_head, 0),
                  record_of(own.b, own.head, 0),
                  {},
                  {},
                  {}};
    const int width = static_cast<int>(p.width);
    int buffer = 0;
    Visit next = walk.next();
    stream.begin(shared.row(0), next, width);
    const auto wait_for_next = [&] {
      if (!ForKeys && next.pattern != kFull) {
        Base::clear_unseen(p, walk, next, stream.k_or_q_copy);
        if constexpr (!kClearsProducts) Base::clear_unseen(p, walk, next, stream.v_or_grad_copy);
      }
      stream.wait_for_all();
    };
    wait_for_next();
    while (next.rows > 0) {
      const Visit visit = next;
      const S* streamed = shared.row(buffer);
      if constexpr (kBuffers > 1) buffer ^= 2 * kStep;  // The first row of the other buffer.
      next = walk.next();
      stream.begin(shared.row(buffer), next, width);
      if (visit.pattern != kUnlisted && own.first < own.count)
        step(own, visit, column, pair, streamed, state);
      wait_for_next();
    }
  }

  HEARTH_DEVICE void step(const Rows& own, const Visit& visit, int column, const OwnPair& pair,
                          const S* streamed, State& state) const {
    const S* v_or_grad = streamed + kStep * kStride;
    const auto record = [&](int r, int c) {
      if constexpr (ForKeys) return load_record(streamed + Scores::column(c) * kStride + Width);
      return state.records[r];
    };
    Scores weights = pair.q_or_k.dots(streamed);
    Scores grad_scores = pair.grad_out_or_v.dots(v_or_grad);
    Base::add_bias(weights, p, factors.scale, own, visit);
    if (!Base::is_unmasked(visit)) {
      Base::for_each_masked(p, own, visit, [&](int r, int c) {
        weights(r, c) = kMaskedScore;
        if constexpr (kClearsProducts) grad_scores(r, c) = 0;
      });
    }
    if (p.dropout.seed == nullptr) {
      differentiate<false>(weights, grad_scores, own, visit, record);
    } else {
      differentiate<true>(weights, grad_scores, own, visit, record);
    }
    const int used = static_cast<int>(p.width) - column;
    if constexpr (ForKeys) {
      state.grad_v.add_weighted(weights, v_or_grad + column, kStride, used);
    } else if (g.grad_scores != nullptr && column == 0) {
      write_grad_scores(grad_scores, own, visit);
    }
    if constexpr (kUpscalesGradients) upscale(grad_scores, state);
    state.grad_q_or_k.add_weighted(grad_scores, streamed + column, kStride, used);
  }

  /// Turns scores into p where dropout keeps it, and <g, v> into ds.
  template <bool Dropout, class Record>
  HEARTH_DEVICE void differentiate(Scores& weights, Scores& grad_scores, const Rows& own,
                                   const Visit& visit, const Record& record_at) const {
    const DropoutMask mask(Dropout ? p.dropout : DropoutRate{});
    const int own_first = Dropout ? no_hoist(own.first) : 0;
    HEARTH_UNROLL
    for (int c = 0; c < Scores::kColumns; ++c) {
      QueryRecord record{};
      HEARTH_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        // Where the columns are the queries, all rows of a column share its record.
        if (!ForKeys || r == 0) record = record_at(r, c);
        const float weight = fast_exp2(__builtin_fmaf(weights(r, c) - record.row_max,
                                                      factors.to_log2, record.log2_normalizer));
        float kept = weight;
        float product = grad_scores(r, c);
        if constexpr (Dropout) {
          const int key = ForKeys ? own_first + Scores::row(r) : visit.first + Scores::column(c);
          const bool keeps = mask.keeps(record.dropout_key ^ mask.column_key(key));
          kept = keeps ? weight : 0;
          product = keeps ? product * factors.dropout_scale : 0;
        }
        weights(r, c) = kept * kWeightUpscale;
        grad_scores(r, c) = weight * (product - record.delta);
      }
    }
  }

  HEARTH_DEVICE static void upscale(Scores& grad_scores, State& state) {
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      float largest = 0;
      HEARTH_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) largest = fmaxf(largest, fabsf(grad_scores(r, c)));
      if (any_lane(state.upscales[r].overflows(largest)))
        state.grad_q_or_k.scale_row(r, state.upscales[r].lower_for(Mma::row_max(largest)));
      grad_scores.scale_row(r, state.upscales[r].factor);
    }
  }

  /// For the gradient of the bias.
  HEARTH_DEVICE void write_grad_scores(Scores& grad_scores, const Rows& own,
                                       const Visit& visit) const {
    HEARTH_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const Place place = own.place(p, Scores::row(r));
      const int64_t block = p.score_block(own.b, own.head, place.index / kBlock, visit.entry);
      float* row = static_cast<float*>(g.grad_scores) +
                   (block * kBlock + place.index % kBlock) * kBlock + visit.first % kBlock;
      HEARTH_UNROLL
      for (int n = 0; n < kStep / kTile * Mma::kDotRuns; ++n) {
        const int tile = n / Mma::kDotRuns;
        const auto run = grad_scores.dot_run(r, tile, n % Mma::kDotRuns);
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
      state.grad_q_or_k.store_weighted(
          r, row(ForKeys ? g.grad_k : g.grad_q), used,
          factors.scale / (kUpscalesGradients ? state.upscales[r].factor : 1));
      if constexpr (ForKeys)
        state.grad_v.store_weighted(r, row(g.grad_v), used, factors.dropout_scale / kWeightUpscale);
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
