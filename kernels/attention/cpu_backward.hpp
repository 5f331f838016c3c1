// Backward on the CPU. For each block it recomputes P from the scores, and then, as in params.hpp:
//   dP = G Vᵀ,   dS = P * (dP - delta),   dQ += dS K,   dK += dSᵀ Q,   dV += Pᵀ G
// That is five products a block. cpu_key_sums.hpp says how the work is divided.
#pragma once

#include "attention/cpu_forward.hpp"
#include "attention/cpu_key_sums.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// For how many entries of a packed plan a thread holds dk and dv until it adds them to the sums.
HEARTH_INLINE int64_t most_waiting_entries(const attention::Problem& p) {
  if (!p.packed.exists()) return 0;
  return shared_key_heads(p) > 0 ? attention::kSegmentEntries : 1;
}

HEARTH_INLINE int64_t backward_scratch_per_thread(const attention::Problem& p) {
  // As `BackwardWorker` takes them: q and g in two layouts each, dq, k and v.
  constexpr int kRowBuffers = 7;
  return 2 * kBlockScores + (kRowBuffers + 2 * most_waiting_entries(p)) * kBlock * padded_width(p);
}

/// The threads' own parts, and then the sums of the key heads that are in work at one time.
HEARTH_INLINE int64_t backward_scratch_size(const attention::Problem& p) {
  const int64_t open_heads = min<int64_t>(p.batch * p.key_heads, thread_count());
  return thread_count() * backward_scratch_per_thread(p) + open_heads * key_sums_size(p);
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

  /// Makes dq of a block of queries, and adds its share of dk and dv to the sums of its key head.
  void query_block(const QueryBlock& q, const KeySums<A>& sums) {
    NextBlock<T> next(p_, q);
    for (const attention::View* view : {&p_.q, &b_.grad_out, &b_.out, &b_.grad_q})
      next.add_queries(*view);
    next.add_keys(p_.k);
    next.add_keys(p_.v);
    load_queries(q);
    fill_zeros(grad_q_columns_, size_);
    int64_t segment = q.first_entry;  // The first entry whose dk and dv are waiting.
    for (int64_t index = q.first_entry; index < q.end_entry; ++index) {
      const KeyEntry entry(p_, index);
      k_.template load<T>(p_, q, entry.keys, key_rows_);
      const BlockShape shape(entry, q.count);
      compute_grad_scores(q, shape, next.ahead);
      if (shape.unseen != 0) k_.keys = k_.without_hidden_nan(p_, k_.keys, shape.unseen, key_rows_);
      add_weighted_rows(p_, shape, k_.keys, grad_scores_, grad_q_columns_, next.ahead);
      if (!p_.packed.exists()) {
        sums.in_turn(q, k_.first / kBlock, [&] {
          key_gradients(q, shape, sums.from_key(k_.first), /*accumulate=*/true, next.ahead);
        });
      } else if (!sums.is_shared()) {
        key_gradients(q, shape, waiting(0), /*accumulate=*/false, next.ahead);
        sums.add(entry.keys, waiting(0));
      } else {
        if (index - segment == attention::kSegmentEntries) {
          add_segment(q, segment, index, sums);
          segment = index;
        }
        key_gradients(q, shape, waiting(index - segment), /*accumulate=*/false, next.ahead);
      }
      if (b_.grad_scores != nullptr) save_score_gradients(q, shape, index);
    }
    if (p_.packed.exists() && sums.is_shared()) add_segment(q, segment, q.end_entry, sums);
    store_query_rows<T>(p_, b_.grad_q, q, static_cast<A>(p_.scale), query_rows_, grad_q_columns_);
  }

 private:
  void load_queries(const QueryBlock& q) {
    load_query_rows<T>(p_, p_.q, q, static_cast<A>(p_.scale), query_rows_, query_columns_);
    load_query_rows<T>(p_, b_.grad_out, q, 1, grad_rows_, grad_columns_);
    terms_ = {};
    if (WidthInLanes<T>::suits(p_, q)) fill_zeros(scores_, kBlockScores);  // for the idle lanes
    for (int i = 0; i < q.count; ++i) {
      const T* out = b_.out.row<T>(q.b, q.h, q.at(i));
      const A* stats =
          static_cast<const A*>(b_.stats) + attention::kStats * p_.query_index(q.b, q.h, q.at(i));
      terms_.row_max[i] = stats[attention::kRowMax];
      terms_.normalizer[i] = stats[attention::kNormalizer];
      terms_.delta[i] = sum_over<A>(p_.width, [&](int64_t d, auto n) {
        return load<n>(out + d) * load<n>(grad_rows_ + i * stride_ + d);
      });
    }
  }

  void compute_grad_scores(const QueryBlock& q, const BlockShape& shape, RowsAhead& ahead) {
    // The saved row maximum is right only for scores that are rounded as in forward.
    if (WidthInLanes<T>::suits(p_, q)) {
      WidthInLanes<T>{p_, q, query_rows_, nullptr, ahead}.multiply_keys(k_, shape, scores_);
    } else {
      dot_products(p_, shape, k_.keys, query_columns_, scores_, ahead);
    }
    apply_bias_and_mask<T>(p_, q, k_, shape, scores_);
    dot_products(p_, shape, k_.values, grad_columns_, grad_scores_, ahead);
    clear_rows(shape.unseen, grad_scores_, kBlock);
    score_gradients(p_, q, k_, shape, terms_, scores_, grad_scores_);
  }

  [[nodiscard]] KeyGradients<A> waiting(int64_t slot) const {
    return {waiting_ + 2 * slot * size_, waiting_ + (2 * slot + 1) * size_};
  }

  /// Adds the waiting dk and dv of the entries from `first` to before `end` to shared sums.
  void add_segment(const QueryBlock& q, int64_t first, int64_t end, const KeySums<A>& sums) const {
    int64_t end_key = end == q.end_entry ? p_.keys : 0;
    for (int64_t index = first; index < end && end_key < p_.keys; ++index) {
      const Rows keys = KeyEntry(p_, index).keys;
      for (int j = 0; j < keys.count; ++j) end_key = max(end_key, keys.at(j) + 1);
    }
    sums.in_turn_up_to(q, end_key, [&] {
      for (int64_t index = first; index < end; ++index)
        sums.add(KeyEntry(p_, index).keys, waiting(index - first));
    });
  }

  void key_gradients(const QueryBlock& q, const BlockShape& shape, KeyGradients<A> result,
                     bool accumulate, RowsAhead& ahead) {
    for (const Rectangle& r : shape) {
      const auto add = [&](const A* scores, const A* from, A* to) {
        multiply<A>({.rows = r.key_end - r.key_begin,
                     .columns = stride_,
                     .depth = min(r.query_end, q.count) - r.query_begin,
                     .a = scores + r.key_begin * kBlock + r.query_begin,
                     .a_row = kBlock,
                     .a_column = 1,
                     .b = from + r.query_begin * stride_,
                     .b_row = stride_,
                     .c = to + r.key_begin * stride_,
                     .c_row = stride_,
                     .accumulate = accumulate,
                     .ahead = &ahead});
      };
      add(grad_scores_, query_rows_, result.k);
      add(scores_, grad_rows_, result.v);
    }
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
  A* waiting_ = arena_.take(2 * size_ * most_waiting_entries(p_));
  KeyBlock<A> k_;
};

template <class T>
void attention_backward(const attention::Problem& p, const attention::Backward& b) {
  using A = Accumulator<T>;
  const int threads = thread_count();
  const int64_t per_thread = backward_scratch_per_thread(p);
  const auto worker = [&](int thread) {
    return BackwardWorker<T>(p, b, static_cast<A*>(b.scratch) + thread * per_thread);
  };
  const auto sums_in = [&](int64_t slot, int64_t head, bool shared) {
    A* const memory = static_cast<A*>(b.scratch) + threads * per_thread + slot * key_sums_size(p);
    return KeySums<A>(p, b, head, memory, shared);
  };
  const int64_t steps = p.group() * p.query_blocks();
  const int64_t shared_heads = shared_key_heads(p);
  const int64_t whole_heads = p.batch * p.key_heads - shared_heads;

  parallel_tasks(whole_heads, [&](int64_t head, int thread) {
    const KeySums<A> sums = sums_in(thread, head, /*shared=*/false);
    sums.clear();
    BackwardWorker<T> own = worker(thread);
    for (int64_t step = 0; step < steps; ++step) own.query_block(sums.queries_of(step), sums);
    sums.template store<T>();
  });

  const auto shared_sums = [&](int64_t slot) { return sums_in(slot, whole_heads + slot, true); };
  parallel_tasks(shared_heads, [&](int64_t slot, int /*thread*/) { shared_sums(slot).clear(); });
  // The heads alternate, so that few threads work on one at the same time.
  parallel_tasks(shared_heads * steps, [&](int64_t task, int thread) {
    const KeySums<A> sums = shared_sums(task % shared_heads);
    worker(thread).query_block(sums.queries_of(task / shared_heads), sums);
  });
  parallel_tasks(shared_heads,
                 [&](int64_t slot, int /*thread*/) { shared_sums(slot).template store<T>(); });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
