// How backward on the CPU divides its work, for any number of heads and threads.
//
// dk and dv of a key head are sums over steps, and a step is one block of queries of one head of
// its group. While there is a key head for every thread, a thread takes a whole one. The key heads
// that are left over are shared: a task is then one step, and the tasks take turns at each block of
// keys in the order of the steps. So the sums have the same bits on any number of threads.
#pragma once

#include "attention/cpu_block.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Each block of keys counts its turns in a cache line of its own.
inline constexpr int64_t kValuesPerTurn = kFloatsPerLine;

/// The values of scratch memory in a `KeySums`.
HEARTH_INLINE int64_t key_sums_size(const attention::Problem& p) {
  return 2 * p.keys * padded_width(p) + p.key_blocks() * kValuesPerTurn;
}

/// dk and dv of one key head while they are summed, each as [keys][padded width].
template <class A>
class KeySums {
 public:
  /// `head` counts through [batch][key head].
  KeySums(const attention::Problem& p, int64_t head, A* memory, bool shared)
      : grad_k(memory),
        grad_v(memory + p.keys * padded_width(p)),
        p_(p),
        batch_(head / p.key_heads),
        key_head_(head % p.key_heads),
        shared_(shared) {}

  void clear() const { fill_zeros(grad_k, key_sums_size(p_)); }

  [[nodiscard]] QueryBlock queries_of(int64_t step) const {
    const int64_t blocks = p_.query_blocks();
    return {p_, batch_, key_head_ * p_.group() + step / blocks, step % blocks};
  }

  /// Calls `add` once every earlier step that sees this block of keys has added to it.
  template <class F>
  HEARTH_INLINE void in_turn(const QueryBlock& q, int64_t key_block, const F& add) const {
    auto* const turn = reinterpret_cast<int64_t*>(grad_v + p_.keys * padded_width(p_) +
                                                  key_block * kValuesPerTurn);
    if (shared_) wait_for_turn(turn, steps_before(q, key_block));
    add();
    if (shared_) end_turn(turn);
  }

  template <class T>
  void store(const attention::Backward& b) const {
    const auto write = [&](const A* from, const attention::View& to) {
      copy_rows(from, padded_width(p_), to.row<T>(batch_, key_head_, 0), to.row_stride, p_.keys,
                p_.width, A{1});
    };
    write(grad_k, b.grad_k);
    write(grad_v, b.grad_v);
  }

  A* grad_k;
  A* grad_v;

 private:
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
  int64_t batch_;
  int64_t key_head_;
  bool shared_;
};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
