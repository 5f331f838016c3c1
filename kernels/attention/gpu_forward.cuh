// Forward on the GPU: 64 queries are resident, and each lane keeps its rows' softmax online.
#pragma once

#include "attention/gpu_block.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

template <class T, int Width, int Step = (sizeof(T) == 2 ? 32 : 16)>
struct Attend : AttentionBlock<T, Width, kBlock, Step> {
  using Block = AttentionBlock<T, Width, kBlock, Step>;
  using Tiles = Tile<T>;
  using Sum = typename Tiles::Sum;

  struct Shared {
    typename Block::ResidentRows q;
    typename Block::StreamedRows k;
    typename Block::StreamedRows v;
  };

  /// A lane's share of its rows so far. Each lane sums its own columns until the end.
  struct State {
    Sum totals[Block::kWidthTiles];
    float top[Tiles::kRows];
    float sum[Tiles::kRows];
  };

  attention::Problem p;
  attention::Forward f;

  HEARTH_DEVICE void operator()(int64_t index, Shared& shared) const {
    // A head's last blocks go first, since under a causal mask they are the longest.
    const int64_t block = p.query_blocks() - 1 - index % p.query_blocks();
    const int64_t h = index / p.query_blocks() % p.heads;
    const int64_t b = index / p.query_blocks() / p.heads;
    const int64_t key_head = h / p.group();
    Block::stage(shared.q, p, p.q, b, h, block * kBlock, p.queries);
    State state{};
    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r) state.top[r] = kLowest<float>;

    const attention::BlockLists& lists = p.plan.by_query;
    const int64_t list = p.plan.query_list(b, h, block);
    const int64_t end = lists.offsets[list + 1];
    for (int64_t entry = lists.offsets[list]; entry < end; ++entry) {
      const int64_t start = int64_t{lists.blocks[entry]} * kBlock;
      for (int64_t first = start; first < min(start + kBlock, p.keys); first += Step) {
        barrier();
        Block::stage(shared.k, p, p.k, b, key_head, first, p.keys);
        Block::stage(shared.v, p, p.v, b, key_head, first, p.keys);
        barrier();
        Sum scores[Block::kStepTiles];
        Block::dot_rows(p, shared.q, shared.k, scores);
        HEARTH_UNROLL
        for (int r = 0; r < Tiles::kRows; ++r) {
          advance(state, scores, r, b, h, block * kBlock + Block::own_row(r), first,
                  lists.patterns[entry]);
        }
        Block::add_rows(p, scores, shared.v, state.totals);
      }
    }

    // The weights were rounded without dropout's scale, which could overflow half precision.
    const float keep_scale = static_cast<float>(p.dropout.scale);
    HEARTH_UNROLL
    for (int r = 0; r < Tiles::kRows; ++r) {
      const float scale = reciprocal_or_zero(Tiles::row_sum(state.sum[r]));
      const int64_t query = block * kBlock + Block::own_row(r);
      if (query >= p.queries) continue;
      Block::write_row(p, f.out.row<T>(b, h, query), state.totals, r, scale * keep_scale);
      if (Tiles::column(0) != 0) continue;
      store_pack(static_cast<float*>(f.stats) + 2 * p.query_index(b, h, query),
                 Pack<float, 2>{{state.top[r], scale}});
    }
  }

  /// Turns row `r` of `scores` into exponentials, and rescales what is summed so far.
  HEARTH_DEVICE void advance(State& state, Sum (&scores)[Block::kStepTiles], int r, int64_t b,
                             int64_t h, int64_t query, int64_t first, int pattern) const {
    const auto visible = static_cast<uint32_t>(visible_bits(p, pattern, 0, query, first));
    const float* bias = bias_of(p, b, h);
    const float scale = static_cast<float>(p.scale);
    float top = state.top[r];
    HEARTH_UNROLL
    for (int n = 0; n < Block::kStepTiles * Tiles::kColumns; ++n) {
      const int column = n / Tiles::kColumns * kTile + Tiles::column(n % Tiles::kColumns);
      float& score = scores[n / Tiles::kColumns](r, n % Tiles::kColumns);
      score = (visible >> column & 1) != 0 ? score_of(p, scale, score, bias, query, first + column)
                                           : -__builtin_huge_valf();
      top = max(top, score);
    }
    top = Tiles::row_max(top);
    const float shrink = fast_exp(state.top[r] - top);
    state.top[r] = top;
    state.sum[r] *= shrink;
    HEARTH_UNROLL
    for (int n = 0; n < Block::kWidthTiles * Tiles::kColumns; ++n)
      state.totals[n / Tiles::kColumns](r, n % Tiles::kColumns) *= shrink;
    HEARTH_UNROLL
    for (int n = 0; n < Block::kStepTiles * Tiles::kColumns; ++n) {
      float& score = scores[n / Tiles::kColumns](r, n % Tiles::kColumns);
      score = fast_exp(score - top);
      state.sum[r] += score;
    }
    if (p.dropout.seed == nullptr) return;
    const DropoutMask mask(p.dropout);
    const uint32_t row_key = mask.row_key(p.query_index(b, h, query));
    HEARTH_UNROLL
    for (int n = 0; n < Block::kStepTiles * Tiles::kColumns; ++n) {
      const int column = n / Tiles::kColumns * kTile + Tiles::column(n % Tiles::kColumns);
      if (!mask.keeps(row_key ^ mask.column_key(first + column)))
        scores[n / Tiles::kColumns](r, n % Tiles::kColumns) = 0;
    }
  }
};

}  // namespace hearth::kernels::gpu::HEARTH_GPU
