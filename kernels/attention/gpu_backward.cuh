// Backward on the GPU, without atomics: one launch with the queries resident makes dq, and one with
// the keys resident makes dk and dv. Both are the same code, with the sides exchanged.
#pragma once

#include "attention/gpu_block.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

/// What an entry needs of its query.
struct alignas(16) QueryRecord {
  float top;
  float scale;
  float delta;
  uint32_t dropout_key;
};

/// Fills the scratch memory with the records, with a lane group for each query.
template <class T>
struct WriteQueryRecords : FlatKernel {
  static constexpr int kGroup = 16;

  attention::Problem p;
  attention::Backward g;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const LaneGroup group{kGroup};
    const int64_t index = thread_in(block) / kGroup;
    const int64_t b = index / p.queries / p.heads;
    if (b >= p.batch) return;
    const T* out = g.out.row<T>(b, index / p.queries % p.heads, index % p.queries);
    const T* grad = g.grad_out.row<T>(b, index / p.queries % p.heads, index % p.queries);
    float delta = 0;
    for (int d = group.rank(); d < p.width; d += kGroup)
      delta += to_float(out[d]) * to_float(grad[d]);
    delta = group.sum(delta);
    if (group.rank() != 0) return;
    const auto stats = load_pack<2>(static_cast<const float*>(g.stats) + 2 * index);
    static_cast<QueryRecord*>(g.scratch)[index] = {stats[0], stats[1], delta,
                                                   DropoutMask(p.dropout).row_key(index)};
  }
};

/// Wide float32 rows fill shared memory, so fewer of them are resident.
template <class T, int Width>
inline constexpr int kBackwardResident = sizeof(T) * Width > 256 ? kBlock / 2 : kBlock;

template <class T, int Width, bool ForKeys>
struct Differentiate : AttentionBlock<T, Width, kBackwardResident<T, Width>, kTile> {
  static constexpr int kResident = kBackwardResident<T, Width>;
  using Block = AttentionBlock<T, Width, kResident, kTile>;
  using Tiles = Tile<T>;
  using Sum = typename Tiles::Sum;

  /// Each side is a pair: q and grad_out, or k and v.
  struct Shared {
    typename Block::ResidentRows own[2];
    typename Block::StreamedRows other[2];
    QueryRecord records[ForKeys ? kTile : kResident];
  };

  /// Lifts p clear of half precision's subnormals, which some matrix units flush to zero.
  static constexpr float kLift = std::is_same_v<T, Half> ? 16384 : 1;

  /// dq or dk, and then dv.
  using Totals = Sum[2][Block::kWidthTiles];

  /// One block of the mask. `h` is the queries' head.
  struct Visit {
    int64_t b;
    int64_t h;
    int64_t own_first;
    int64_t other_first;
    int64_t entry;
    int pattern;
  };

  attention::Problem p;
  attention::Backward g;

  HEARTH_INLINE static int64_t blocks_per_head(const attention::Problem& p) {
    return ceil_div<int64_t>(ForKeys ? p.keys : p.queries, kResident);
  }

  HEARTH_DEVICE void operator()(int64_t index, Shared& shared) const {
    const int64_t heads = ForKeys ? p.key_heads : p.heads;
    const int64_t first = index % blocks_per_head(p) * kResident;
    const int64_t head = index / blocks_per_head(p) % heads;
    const int64_t b = index / blocks_per_head(p) / heads;
    stage<ForKeys>(shared.own, shared.records, b, head, first);
    if constexpr (ForKeys && Tiles::kPlain && Width * kTile / kWave > 32) {
      // Plain FMA needs more registers for its operands, which leaves room for one total at a time.
      sweep<true, false>(b, head, first, shared);
      sweep<false, true>(b, head, first, shared);
    } else {
      sweep<true, ForKeys>(b, head, first, shared);
    }
  }

  /// Streams all listed rows past, for dq or dk (`Scores`) and for dv (`Values`).
  template <bool Scores, bool Values>
  HEARTH_DEVICE void sweep(int64_t b, int64_t head, int64_t first, Shared& shared) const {
    Totals totals = {};
    const attention::BlockLists& lists = ForKeys ? p.plan.by_key : p.plan.by_query;
    const int64_t group = ForKeys ? p.group() : 1;
    for (int64_t h = head * group; h < (head + 1) * group; ++h) {
      const int64_t list = ForKeys ? p.plan.plane(b, h) * p.key_blocks() + first / kBlock
                                   : p.plan.query_list(b, h, first / kBlock);
      for (int64_t entry = lists.offsets[list]; entry < lists.offsets[list + 1]; ++entry) {
        Visit visit{
            b, h, first, int64_t{lists.blocks[entry]} * kBlock, entry, lists.patterns[entry]};
        const int64_t end = ForKeys ? min(visit.other_first + p.plan.repeats * kBlock, p.queries)
                                    : min(visit.other_first + kBlock, p.keys);
        for (; visit.other_first < end; visit.other_first += kTile)
          step<Scores, Values>(visit, shared, totals);
      }
    }

    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r) {
      const int64_t row = first + Block::own_row(r);
      if (row >= (ForKeys ? p.keys : p.queries)) continue;
      if constexpr (Scores)
        Block::write_row(p, (ForKeys ? g.grad_k : g.grad_q).template row<T>(b, head, row),
                         totals[0], r, static_cast<float>(p.scale));
      if constexpr (Values)
        Block::write_row(p, g.grad_v.row<T>(b, head, row), totals[1], r,
                         static_cast<float>(p.dropout.scale) / kLift);
    }
  }

  template <bool Keys, class Rows, int Records>
  HEARTH_DEVICE void stage(Rows (&pair)[2], QueryRecord (&records)[Records], int64_t b,
                           int64_t head, int64_t first) const {
    Block::stage(pair[0], p, Keys ? p.k : p.q, b, head, first, Keys ? p.keys : p.queries);
    Block::stage(pair[1], p, Keys ? p.v : g.grad_out, b, head, first, Keys ? p.keys : p.queries);
    const int i = thread_index();
    if (!Keys && i < Records && first + i < p.queries) {
      records[i] = static_cast<const QueryRecord*>(g.scratch)[p.query_index(b, head, first + i)];
    }
  }

  template <bool Scores, bool Values>
  HEARTH_DEVICE void step(const Visit& visit, Shared& shared, Totals& totals) const {
    barrier();
    stage<!ForKeys>(shared.other, shared.records, visit.b, ForKeys ? visit.h : visit.h / p.group(),
                    visit.other_first);
    barrier();
    Sum scores[1];
    Sum products[1] = {};
    Block::dot_rows(p, shared.own[0], shared.other[0], scores);
    if constexpr (Scores) Block::dot_rows(p, shared.own[1], shared.other[1], products);
    score_gradients(visit, shared, scores[0], products[0]);
    if constexpr (Scores) Block::add_rows(p, products, shared.other[0], totals[0]);
    if constexpr (Values) Block::add_rows(p, scores, shared.other[1], totals[1]);
  }

  /// Turns `scores` into p where dropout keeps it, and `products` <g, v> into ds.
  HEARTH_DEVICE void score_gradients(const Visit& visit, const Shared& shared, Sum& scores,
                                     Sum& products) const {
    const float* bias = bias_of(p, visit.b, visit.h);
    const DropoutMask mask(p.dropout);
    const float scale = static_cast<float>(p.scale);
    const float keep_scale = static_cast<float>(p.dropout.scale);
    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r) {
      const int64_t row = visit.own_first + Block::own_row(r);
      const auto visible = static_cast<uint32_t>(
          visible_bits(p, visit.pattern, ForKeys ? 1 : 0, row, visit.other_first));
      HEARTH_UNROLL
      for (int c = 0; c < Tiles::kColumns; ++c) {
        const int column = Tiles::column(c);
        float kept = 0;
        float ds = 0;
        if ((visible >> column & 1) != 0) {
          const int64_t query = ForKeys ? visit.other_first + column : row;
          const int64_t key = ForKeys ? row : visit.other_first + column;
          const QueryRecord record = shared.records[ForKeys ? column : Block::own_row(r)];
          const float weight =
              fast_exp(score_of(p, scale, scores(r, c), bias, query, key) - record.top) *
              record.scale;
          kept = p.dropout.seed == nullptr || mask.keeps(record.dropout_key ^ mask.column_key(key))
                     ? weight
                     : 0;
          ds = kept * keep_scale * products(r, c) - weight * record.delta;
          if (!ForKeys && g.grad_scores != nullptr) {
            const int64_t block = p.score_block(visit.b, visit.h, query / kBlock, visit.entry);
            static_cast<float*>(
                g.grad_scores)[(block * kBlock + query % kBlock) * kBlock + key % kBlock] = ds;
          }
        }
        scores(r, c) = kept * kLift;
        products(r, c) = ds;
      }
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
