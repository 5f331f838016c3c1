// How backward on the CPU divides its work, for any number of heads and threads.
//
// dk and dv of a key head are sums over steps, and a step is one block of queries of one head of
// its group. While there is a key head for every thread, a thread takes a whole one. The key heads
// that are left over are shared: a task is then one step, and the tasks take turns at each block of
// keys in the order of the steps. So the sums have the same bits on any number of threads. The keys
// of a packed plan lie in no fixed blocks. There a step adds a segment of its list at a time, once
// the step before it has got past those keys.
#pragma once

#include "attention/cpu_block.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Each counter has a cache line of its own.
inline constexpr int64_t kValuesPerTurn = kFloatsPerLine;

/// A block of keys counts the turns that are over. With a packed plan, a step counts the keys that
/// it has got past.
HEARTH_INLINE int64_t turn_counters(const attention::Problem& p) {
  return p.packed.exists() ? p.group() * p.query_blocks() : p.key_blocks();
}

/// The values of scratch memory in a `KeySums`.
HEARTH_INLINE int64_t key_sums_size(const attention::Problem& p) {
  return 2 * p.keys * padded_width(p) + turn_counters(p) * kValuesPerTurn;
}

HEARTH_INLINE int64_t shared_key_heads(const attention::Problem& p) {
  return p.batch * p.key_heads % thread_count();
}

/// Rows of dk and of dv, each as [keys][padded width].
template <class A>
struct KeyGradients {
  A* k;
  A* v;
};

/// dk and dv of one key head while they are summed. That is in the results themselves if those have
/// the same type and layout.
template <class A>
class KeySums {
 public:
  /// `head` counts through [batch][key head].
  KeySums(const attention::Problem& p, const attention::Backward& b, int64_t head, A* memory,
          bool shared)
      : p_(p),
        b_(b),
        batch_(head / p.key_heads),
        key_head_(head % p.key_heads),
        shared_(shared),
        sums_{memory, memory + p.keys * stride_},
        turns_(memory + 2 * p.keys * stride_) {
    if (in_place_)
      sums_ = {b.grad_k.row<A>(batch_, key_head_, 0), b.grad_v.row<A>(batch_, key_head_, 0)};
  }

  [[nodiscard]] bool is_shared() const { return shared_; }

  void clear() const {
    fill_zeros(sums_.k, p_.keys * stride_);
    fill_zeros(sums_.v, p_.keys * stride_);
    fill_zeros(turns_, turn_counters(p_) * kValuesPerTurn);
  }

  [[nodiscard]] KeyGradients<A> from_key(int64_t key) const {
    return {sums_.k + key * stride_, sums_.v + key * stride_};
  }

  /// Adds the consecutive rows of `part` to the sums of `keys`.
  [[gnu::noinline]] void add(const Rows keys, const KeyGradients<A> part) const {
    constexpr int W = kLanes<A>;
    const int64_t stride = stride_;
    for (int j = 0; j < keys.count; ++j) {
      const KeyGradients<A> to = from_key(keys.at(j));
      for (int64_t d = 0; d < stride; d += W) {
        HEARTH_ISA::store(to.k + d, load<W>(to.k + d) + load<W>(part.k + j * stride + d));
        HEARTH_ISA::store(to.v + d, load<W>(to.v + d) + load<W>(part.v + j * stride + d));
      }
    }
  }

  [[nodiscard]] QueryBlock queries_of(int64_t step) const {
    const int64_t blocks = p_.query_blocks();
    return {p_, batch_, key_head_ * p_.group() + step / blocks, step % blocks};
  }

  /// Calls `add` once every earlier step that sees this block of keys has added to it.
  template <class F>
  HEARTH_INLINE void in_turn(const QueryBlock& q, int64_t key_block, const F& add) const {
    if (!shared_) return add();
    const int64_t mine = steps_before(q, key_block);
    wait_for_count(counter(key_block), mine);
    add();
    set_count(counter(key_block), mine + 1);
  }

  /// Calls `add` once every earlier step has added all that it has for the keys before `end_key`.
  /// A step's last call has the end of all keys.
  template <class F>
  HEARTH_INLINE void in_turn_up_to(const QueryBlock& q, int64_t end_key, const F& add) const {
    const int64_t step = q.h % p_.group() * p_.query_blocks() + q.index;
    if (step > 0) wait_for_count(counter(step - 1), end_key);
    add();
    set_count(counter(step), end_key);
  }

  template <class T>
  void store() const {
    if (in_place_) return;
    const auto write = [&](const A* from, const attention::View& to) {
      copy_rows(from, stride_, to.row<T>(batch_, key_head_, 0), to.row_stride, p_.keys, p_.width,
                A{1});
    };
    write(sums_.k, b_.grad_k);
    write(sums_.v, b_.grad_v);
  }

 private:
  [[nodiscard]] int64_t* counter(int64_t index) const {
    return reinterpret_cast<int64_t*>(turns_ + index * kValuesPerTurn);
  }

  /// How many steps before that of `q` see this block of keys.
  [[nodiscard]] int64_t steps_before(const QueryBlock& q, int64_t key_block) const {
    const attention::Plan& plan = p_.plan;
    const auto list_of = [&](int64_t head) {
      return plan.by_key.offsets + plan.plane(batch_, head) * p_.key_blocks() + key_block;
    };
    int64_t steps = 0;
    for (int64_t head = key_head_ * p_.group(); head < q.h; ++head)
      steps += (list_of(head)[1] - list_of(head)[0]) * plan.repeats;
    if (plan.repeats > 1) return steps + q.index;  // All blocks of queries see the same keys.
    // A binary search for this block of queries, in the ascending list of those that see the keys.
    const int64_t* const list = list_of(q.h);
    int64_t low = list[0];
    for (int64_t high = list[1]; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (plan.by_key.blocks[middle] < q.index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return steps + low - list[0];
  }

  const attention::Problem& p_;
  const attention::Backward& b_;
  int64_t batch_;
  int64_t key_head_;
  bool shared_;
  int64_t stride_ = padded_width(p_);
  bool in_place_ = (p_.dtype == DType::Float32 || p_.dtype == DType::Float64) &&
                   p_.width == stride_ && b_.grad_k.row_stride == stride_ &&
                   b_.grad_v.row_stride == stride_;
  KeyGradients<A> sums_;
  A* turns_;
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
