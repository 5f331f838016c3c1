// Backward on the CPU, in one of two ways that add the same numbers in the same order:
//   - A task is a whole key head, and makes all three gradients in one pass: five products a block.
//   - With too few key heads for the threads, one pass by query block makes dq, and one by key
//   block
//     makes dk and dv: seven products a block.
#pragma once

#include "attention/cpu_forward.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

HEARTH_INLINE bool takes_one_pass(const attention::Problem& p) {
  const int64_t tasks = p.batch * p.key_heads;
  return 7 * tasks >= 5 * round_up<int64_t>(tasks, thread_count());
}

HEARTH_INLINE int64_t backward_scratch_per_thread(const attention::Problem& p) {
  const int64_t summed_keys = takes_one_pass(p) ? p.keys : kBlock;
  return 2 * kSquare + (7 * kBlock + 2 * summed_keys) * padded_width(p);
}

/// What a block of queries brings to each of its key blocks.
template <class A>
struct alignas(64) QueryTerms {
  A top[kBlock];
  A scale[kBlock];
  A delta[kBlock];
};

/// Turns `scores` into p * keep, and `products` <g, v> into ds.
template <class A>
[[gnu::noinline]] void score_gradients(const attention::Problem& p, const QueryBlock& q,
                                       const KeyBlock<A>& k, const BlockShape& shape,
                                       const QueryTerms<A>& terms, A* scores, A* products) {
  constexpr int W = kLanes<A>;
  const bool dropout = p.dropout.seed != nullptr;
  const auto keep_scale = static_cast<A>(p.dropout.scale);
  for (const Rectangle r : shape) {
    for (int i = r.left; i < r.right; i += W) {
      const Vec<A> top = load<W>(terms.top + i);
      const Vec<A> scale = load<W>(terms.scale + i);
      const Vec<A> delta = load<W>(terms.delta + i);
      for (int j = r.top; j < r.bottom; ++j) {
        const int at = j * kBlock + i;
        const Vec<A> weight = exp(load<W>(scores + at) - top) * scale;
        const Vec<A> kept = dropout ? weight * keep_factors(q, k, i, j, keep_scale) : weight;
        store(scores + at, kept);
        store(products + at, kept * load<W>(products + at) - weight * delta);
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

  /// dq of a block of queries. With `for_keys`, it also adds to the sums of the whole key head.
  void query_block(const QueryBlock& q, bool for_keys) {
    load_queries(q);
    fill_zeros(grad_q_columns_, size_);
    const attention::BlockLists& lists = p_.plan.by_query;
    const int64_t list = p_.plan.query_list(q.b, q.h, q.index);
    for (int64_t entry = lists.offsets[list]; entry < lists.offsets[list + 1]; ++entry) {
      k_.template load<T>(p_, q.b, q.h / p_.group(), lists.blocks[entry], key_rows_);
      const BlockShape shape(p_.plan, lists.patterns[entry], k_.count, q.count);
      differentiate(q, shape);
      if (shape.unseen != 0) k_.keys = k_.summable(p_, k_.keys, shape.unseen, key_rows_);
      add_to_columns(p_, shape, k_.keys, products_, grad_q_columns_);
      if (for_keys) add_to_keys(q, shape, k_.first, p_.keys);
      if (b_.grad_scores != nullptr) save_score_gradients(q, shape, entry);
    }
    store_query_rows<T>(p_, b_.grad_q, q, static_cast<A>(p_.scale), query_rows_, grad_q_columns_);
  }

  void key_head(int64_t batch, int64_t head) {
    fill_zeros(key_sums_, 2 * p_.keys * stride_);
    for (int64_t h = head * p_.group(); h < (head + 1) * p_.group(); ++h) {
      for (int64_t block = 0; block < p_.query_blocks(); ++block)
        query_block(QueryBlock(p_, batch, h, block), true);
    }
    store_keys(batch, head, 0, p_.keys);
  }

  void key_block(int64_t batch, int64_t head, int64_t block) {
    const attention::Plan& plan = p_.plan;
    k_.template load<T>(p_, batch, head, block, key_rows_);
    fill_zeros(key_sums_, 2 * size_);
    for (int64_t h = head * p_.group(); h < (head + 1) * p_.group(); ++h) {
      const int64_t list = plan.plane(batch, h) * p_.key_blocks() + block;
      for (int64_t entry = plan.by_key.offsets[list]; entry < plan.by_key.offsets[list + 1];
           ++entry) {
        for (int64_t repeat = 0; repeat < plan.repeats; ++repeat) {
          const QueryBlock q(p_, batch, h, plan.by_key.blocks[entry] + repeat);
          const BlockShape shape(plan, plan.by_key.patterns[entry], k_.count, q.count);
          load_queries(q);
          differentiate(q, shape);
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
    const A* stats = static_cast<const A*>(b_.stats) + 2 * p_.query_index(q.b, q.h, q.first);
    terms_ = {};
    if (WidthInLanes<T>::suits(p_, q)) fill_zeros(scores_, kSquare);  // for the idle lanes
    for (int i = 0; i < q.count; ++i) {
      const T* out = b_.out.row<T>(q.b, q.h, q.first + i);
      terms_.top[i] = stats[2 * i];
      terms_.scale[i] = stats[2 * i + 1];
      terms_.delta[i] = sum_over<A>(p_.width, [&](int64_t d, auto n) {
        return load<n>(out + d) * load<n>(grad_rows_ + i * stride_ + d);
      });
    }
  }

  void differentiate(const QueryBlock& q, const BlockShape& shape) {
    // Forward's maximum fits only scores that are rounded as forward's were.
    if (WidthInLanes<T>::suits(p_, q)) {
      WidthInLanes<T>{p_, q, query_rows_, nullptr}.multiply_keys(k_, shape, scores_);
    } else {
      multiply_into_square(p_, shape, k_.keys, query_columns_, scores_);
    }
    finish_scores<T>(p_, q, k_, shape, scores_);
    multiply_into_square(p_, shape, k_.values, grad_columns_, products_);
    clear_rows(shape.unseen, products_, kBlock);
    score_gradients(p_, q, k_, shape, terms_, scores_, products_);
  }

  /// `key_sums_` is dk, then dv, each of `rows` rows. This block's start at row `first`.
  void add_to_keys(const QueryBlock& q, const BlockShape& shape, int64_t first, int64_t rows) {
    for (const Rectangle& r : shape) {
      const auto add = [&](const A* square, const A* from, int64_t row) {
        multiply<A>({r.bottom - r.top, stride_, min(r.right, q.count) - r.left,
                     square + r.top * kBlock + r.left, kBlock, 1, from + r.left * stride_, stride_,
                     key_sums_ + (row + r.top) * stride_, stride_, true});
      };
      add(products_, query_rows_, first);
      add(scores_, grad_rows_, rows + first);
    }
  }

  void store_keys(int64_t batch, int64_t head, int64_t first, int64_t rows) const {
    const auto write = [&](const A* from, const attention::View& to) {
      copy_rows(from, stride_, to.row<T>(batch, head, first), to.row_stride, rows, p_.width, A{1});
    };
    write(key_sums_, b_.grad_k);
    write(key_sums_ + rows * stride_, b_.grad_v);
  }

  void save_score_gradients(const QueryBlock& q, const BlockShape& shape, int64_t entry) const {
    A* to = static_cast<A*>(b_.grad_scores) + p_.score_block(q.b, q.h, q.index, entry) * kSquare;
    for (const Rectangle& r : shape) {
      for (int i = r.left; i < min(r.right, q.count); ++i) {
        for (int j = r.top; j < r.bottom; ++j) to[i * kBlock + j] = products_[j * kBlock + i];
      }
    }
  }

  QueryTerms<A> terms_;
  const attention::Problem& p_;
  const attention::Backward& b_;
  Arena<A> arena_;
  int64_t stride_ = padded_width(p_);
  int64_t size_ = stride_ * kBlock;
  A* scores_ = arena_.take(kSquare);
  A* products_ = arena_.take(kSquare);
  A* query_rows_ = arena_.take(size_);  // times the scale, as are the columns
  A* query_columns_ = arena_.take(size_);
  A* grad_rows_ = arena_.take(size_);
  A* grad_columns_ = arena_.take(size_);
  A* grad_q_columns_ = arena_.take(size_);
  A* key_rows_ = arena_.take(2 * size_);
  A* key_sums_ = arena_.next;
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
  for_each_query_block(
      p, [&](const QueryBlock& q, int thread) { worker(thread).query_block(q, false); });
  parallel_tasks(key_heads * p.key_blocks(), [&](int64_t n, int thread) {
    worker(thread).key_block(n % key_heads / p.key_heads, n % p.key_heads, n / key_heads);
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
