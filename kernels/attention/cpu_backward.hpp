// Backward on the CPU. For each block it recomputes P from the scores, and then, as in params.hpp:
//   dP = G Vᵀ,   dS = P * (dP - delta),   dQ += dS K,   dK += dSᵀ Q,   dV += Pᵀ G
// The work is divided in one of two ways, which add the same numbers in the same order:
//   - A task is a whole key head, and makes all three gradients: five products a block.
//   - With too few key heads for the threads, one pass by query block makes dq, and another by key
//     block makes dk and dv. Both need the scores and dP, so that is seven products a block.
#pragma once

#include "attention/cpu_forward.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

HEARTH_INLINE bool takes_one_pass(const attention::Problem& p) {
  constexpr int kOnePassProducts = 5;
  constexpr int kTwoPassProducts = 7;
  const int64_t tasks = p.batch * p.key_heads;
  // One pass also pays for the threads that stand idle in its last round of tasks.
  return kTwoPassProducts * tasks >= kOnePassProducts * round_up<int64_t>(tasks, thread_count());
}

HEARTH_INLINE int64_t backward_scratch_per_thread(const attention::Problem& p) {
  const int64_t summed_keys = takes_one_pass(p) ? p.keys : kBlock;
  // As `BackwardWorker` takes them: q and g in two layouts each, dq, k and v.
  constexpr int kRowBuffers = 7;
  return 2 * kBlockScores + (kRowBuffers * kBlock + 2 * summed_keys) * padded_width(p);
}

/// What a block of queries brings to each of its key blocks.
template <class A>
struct alignas(64) QueryTerms {
  A row_max[kBlock];
  A normalizer[kBlock];
  A delta[kBlock];
};

/// Turns `scores` into p * keep, and `grad_scores` from <g, v> into ds.
template <class A>
[[gnu::noinline]] void score_gradients(const attention::Problem& p, const QueryBlock& q,
                                       const KeyBlock<A>& k, const BlockShape& shape,
                                       const QueryTerms<A>& terms, A* scores, A* grad_scores) {
  constexpr int W = kLanes<A>;
  const bool dropout = p.dropout.seed != nullptr;
  const auto keep_scale = static_cast<A>(p.dropout.scale);
  for (const Rectangle r : shape) {
    for (int i = r.query_begin; i < r.query_end; i += W) {
      const Vec<A> row_max = load<W>(terms.row_max + i);
      const Vec<A> normalizer = load<W>(terms.normalizer + i);
      const Vec<A> delta = load<W>(terms.delta + i);
      for (int j = r.key_begin; j < r.key_end; ++j) {
        const int at = j * kBlock + i;
        const Vec<A> weight = exp(load<W>(scores + at) - row_max) * normalizer;
        const Vec<A> kept = dropout ? weight * dropout_factors(q, k, i, j, keep_scale) : weight;
        store(scores + at, kept);
        store(grad_scores + at, kept * load<W>(grad_scores + at) - weight * delta);
      }
    }
  }
}

template <class T>
class BackwardWorker {
  using A = Accumulator<T>;

 public:
  BackwardWorker(const attention::Problem& p, const attention::Backward& b, A* scratch)
      : p_(p), b_(b), arena_{scratch} {}

  /// dq of a block of queries. With `for_keys`, it also adds to dk and dv of the whole key head.
  void query_block(const QueryBlock& q, bool for_keys) {
    load_queries(q);
    fill_zeros(grad_q_columns_, size_);
    const attention::BlockLists& lists = p_.plan.by_query;
    const int64_t list = p_.plan.query_list(q.b, q.h, q.index);
    for (int64_t entry = lists.offsets[list]; entry < lists.offsets[list + 1]; ++entry) {
      k_.template load<T>(p_, q.b, q.h / p_.group(), lists.blocks[entry], key_rows_);
      const BlockShape shape(p_.plan, lists.patterns[entry], k_.count, q.count);
      compute_grad_scores(q, shape);
      if (shape.unseen != 0) k_.keys = k_.without_hidden_nan(p_, k_.keys, shape.unseen, key_rows_);
      add_weighted_rows(p_, shape, k_.keys, grad_scores_, grad_q_columns_);
      if (for_keys) add_to_keys(q, shape, k_.first, p_.keys);
      if (b_.grad_scores != nullptr) save_score_gradients(q, shape, entry);
    }
    store_query_rows<T>(p_, b_.grad_q, q, static_cast<A>(p_.scale), query_rows_, grad_q_columns_);
  }

  void key_head(int64_t batch, int64_t head) {
    fill_zeros(grad_kv_, 2 * p_.keys * stride_);
    for (int64_t h = head * p_.group(); h < (head + 1) * p_.group(); ++h) {
      for (int64_t block = 0; block < p_.query_blocks(); ++block)
        query_block(QueryBlock(p_, batch, h, block), /*for_keys=*/true);
    }
    store_keys(batch, head, 0, p_.keys);
  }

  void key_block(int64_t batch, int64_t head, int64_t block) {
    const attention::Plan& plan = p_.plan;
    k_.template load<T>(p_, batch, head, block, key_rows_);
    fill_zeros(grad_kv_, 2 * size_);
    for (int64_t h = head * p_.group(); h < (head + 1) * p_.group(); ++h) {
      const int64_t list = plan.plane(batch, h) * p_.key_blocks() + block;
      for (int64_t entry = plan.by_key.offsets[list]; entry < plan.by_key.offsets[list + 1];
           ++entry) {
        for (int64_t repeat = 0; repeat < plan.repeats; ++repeat) {
          const QueryBlock q(p_, batch, h, plan.by_key.blocks[entry] + repeat);
          const BlockShape shape(plan, plan.by_key.patterns[entry], k_.count, q.count);
          load_queries(q);
          compute_grad_scores(q, shape);
          add_to_keys(q, shape, 0, k_.count);
        }
      }
    }
    store_keys(batch, head, k_.first, k_.count);
  }

 private:
  void load_queries(const QueryBlock& q) {
    load_query_rows<T>(p_, p_.q, q, static_cast<A>(p_.scale), query_rows_, query_columns_);
    load_query_rows<T>(p_, b_.grad_out, q, 1, grad_rows_, grad_columns_);
    const A* stats =
        static_cast<const A*>(b_.stats) + attention::kStats * p_.query_index(q.b, q.h, q.first);
    terms_ = {};
    if (WidthInLanes<T>::suits(p_, q)) fill_zeros(scores_, kBlockScores);  // for the idle lanes
    for (int i = 0; i < q.count; ++i) {
      const T* out = b_.out.row<T>(q.b, q.h, q.first + i);
      terms_.row_max[i] = stats[attention::kStats * i + attention::kRowMax];
      terms_.normalizer[i] = stats[attention::kStats * i + attention::kNormalizer];
      terms_.delta[i] = sum_over<A>(p_.width, [&](int64_t d, auto n) {
        return load<n>(out + d) * load<n>(grad_rows_ + i * stride_ + d);
      });
    }
  }

  void compute_grad_scores(const QueryBlock& q, const BlockShape& shape) {
    // The saved row maximum is right only for scores that are rounded as in forward.
    if (WidthInLanes<T>::suits(p_, q)) {
      WidthInLanes<T>{p_, q, query_rows_, nullptr}.multiply_keys(k_, shape, scores_);
    } else {
      dot_products(p_, shape, k_.keys, query_columns_, scores_);
    }
    apply_bias_and_mask<T>(p_, q, k_, shape, scores_);
    dot_products(p_, shape, k_.values, grad_columns_, grad_scores_);
    clear_rows(shape.unseen, grad_scores_, kBlock);
    score_gradients(p_, q, k_, shape, terms_, scores_, grad_scores_);
  }

  /// `grad_kv_` is dk, then dv, each of `rows` rows. This block's keys start at row `first`.
  void add_to_keys(const QueryBlock& q, const BlockShape& shape, int64_t first, int64_t rows) {
    for (const Rectangle& r : shape) {
      const auto add = [&](const A* scores, const A* from, int64_t row) {
        multiply<A>({.rows = r.key_end - r.key_begin,
                     .columns = stride_,
                     .depth = min(r.query_end, q.count) - r.query_begin,
                     .a = scores + r.key_begin * kBlock + r.query_begin,
                     .a_row = kBlock,
                     .a_column = 1,
                     .b = from + r.query_begin * stride_,
                     .b_row = stride_,
                     .c = grad_kv_ + (row + r.key_begin) * stride_,
                     .c_row = stride_,
                     .accumulate = true});
      };
      add(grad_scores_, query_rows_, first);
      add(scores_, grad_rows_, rows + first);
    }
  }

  void store_keys(int64_t batch, int64_t head, int64_t first, int64_t rows) const {
    const auto write = [&](const A* from, const attention::View& to) {
      copy_rows(from, stride_, to.row<T>(batch, head, first), to.row_stride, rows, p_.width, A{1});
    };
    write(grad_kv_, b_.grad_k);
    write(grad_kv_ + rows * stride_, b_.grad_v);
  }

  void save_score_gradients(const QueryBlock& q, const BlockShape& shape, int64_t entry) const {
    A* to =
        static_cast<A*>(b_.grad_scores) + p_.score_block(q.b, q.h, q.index, entry) * kBlockScores;
    for (const Rectangle& r : shape) {
      for (int i = r.query_begin; i < min(r.query_end, q.count); ++i) {
        for (int j = r.key_begin; j < r.key_end; ++j)
          to[i * kBlock + j] = grad_scores_[j * kBlock + i];
      }
    }
  }

  QueryTerms<A> terms_;
  const attention::Problem& p_;
  const attention::Backward& b_;
  Arena<A> arena_;
  int64_t stride_ = padded_width(p_);
  int64_t size_ = stride_ * kBlock;
  A* scores_ = arena_.take(kBlockScores);
  A* grad_scores_ = arena_.take(kBlockScores);
  A* query_rows_ = arena_.take(size_);  // times the scale, as are the columns
  A* query_columns_ = arena_.take(size_);
  A* grad_rows_ = arena_.take(size_);
  A* grad_columns_ = arena_.take(size_);
  A* grad_q_columns_ = arena_.take(size_);
  A* key_rows_ = arena_.take(2 * size_);
  A* grad_kv_ = arena_.next;
  KeyBlock<A> k_;
};

template <class T>
void attention_backward(const attention::Problem& p, const attention::Backward& b) {
  const int64_t key_heads = p.batch * p.key_heads;
  const int64_t share = backward_scratch_per_thread(p);
  const auto worker = [&](int thread) {
    return BackwardWorker<T>(p, b, static_cast<Accumulator<T>*>(b.scratch) + thread * share);
  };
  if (takes_one_pass(p)) {
    parallel_tasks(key_heads, [&](int64_t n, int thread) {
      worker(thread).key_head(n / p.key_heads, n % p.key_heads);
    });
    return;
  }
  for_each_query_block(p, [&](const QueryBlock& q, int thread) {
    worker(thread).query_block(q, /*for_keys=*/false);
  });
  parallel_tasks(key_heads * p.key_blocks(), [&](int64_t n, int thread) {
    // n counts through [block of keys][batch][key head].
    worker(thread).key_block(n % key_heads / p.key_heads, n % p.key_heads, n / key_heads);
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
