// The norm and the gate for one instruction set. params.hpp has the mathematics. A task is a run of
// rows; the op calls these on a tile of tokens at a time, between its products.
#include "ffn/activation.hpp"
#include "platform/cpu/parallel.hpp"
#include "platform/cpu/rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

struct VectorMath {
  template <class V>
  HEARTH_INLINE static V exp(V x) {
    return HEARTH_ISA::exp(x);
  }
};

/// Calls `body(row)` in parallel. Each `Together` rows stay with one task.
template <int Together = 1, class F>
void for_each_row(int64_t rows, int64_t width, const F& body) {
  const int64_t run = Together * (8192 / Together / width + 1);
  parallel_tasks(ceil_div(rows, run), [&](int64_t task, int) {
    for (int64_t row = task * run; row < min((task + 1) * run, rows); ++row) body(row);
  });
}

template <class T>
Accumulator<T> inverse_rms(const T* x, const ffn::Norm& p) {
  const Accumulator<T> squares = sum_over<Accumulator<T>>(
      p.width, [&](int64_t c, auto n) { return load<n>(x + c) * load<n>(x + c); });
  return static_cast<Accumulator<T>>(
      1 / __builtin_sqrt(squares / static_cast<double>(p.width) + p.eps));
}

template <class T>
void normalize(const ffn::Norm& p) {
  using A = Accumulator<T>;
  const A* weight = static_cast<const A*>(p.weight);
  for_each_row(p.rows, p.width, [&](int64_t row) {
    const T* x = static_cast<const T*>(p.x) + row * p.width;
    if (p.addend != nullptr) {
      const T* addend = static_cast<const T*>(p.addend) + row * p.width;
      T* sum = static_cast<T*>(p.sum) + row * p.width;
      for_each_vector<A>(p.width, [&](int64_t c, auto n) {
        store(sum + c, load<n>(x + c) + load<n>(addend + c));
      });
      x = sum;
    }
    const A r = inverse_rms(x, p);
    T* out = static_cast<T*>(p.out) + row * p.width;
    for_each_vector<A>(p.width, [&](int64_t c, auto n) {
      store(out + c, load<n>(x + c) * r * load<n>(weight + c));
    });
  });
}

template <class T>
void differentiate_norm(const ffn::Norm& p) {
  using A = Accumulator<T>;
  const A* weight = static_cast<const A*>(p.weight);
  for_each_row<ffn::kNormRows>(p.rows, p.width, [&](int64_t row) {
    const T* x = static_cast<const T*>(p.x) + row * p.width;
    const T* g = static_cast<const T*>(p.grad_out) + row * p.width;
    const T* addend =
        p.addend != nullptr ? static_cast<const T*>(p.addend) + row * p.width : nullptr;
    T* out = static_cast<T*>(p.out) + row * p.width;
    A* part = static_cast<A*>(p.weight_parts) + row / ffn::kNormRows * p.width;
    if (row % ffn::kNormRows == 0) fill_zeros(part, p.width);
    const A r = inverse_rms(x, p);
    const A along = sum_over<A>(p.width, [&](int64_t c, auto n) {
      return load<n>(g + c) * load<n>(weight + c) * load<n>(x + c);
    });
    const A pull = along * r * r / static_cast<A>(p.width);
    for_each_vector<A>(p.width, [&](int64_t c, auto n) {
      const auto dx = (load<n>(g + c) * load<n>(weight + c) - load<n>(x + c) * pull) * r;
      store(part + c, load<n>(part + c) + load<n>(g + c) * load<n>(x + c) * r);
      store(out + c, addend != nullptr ? dx + load<n>(addend + c) : dx);
    });
  });
}

template <class T, bool Backward>
void apply_gate(const ffn::Gate& p) {
  for_each_row(p.rows, p.hidden, [&](int64_t row) {
    const int64_t hidden = p.hidden;
    const ffn::Activation activation = p.activation;
    const T* pre = static_cast<const T*>(p.pre) + 2 * row * hidden;
    T* out = static_cast<T*>(p.out) + row * hidden;
    T* grad = Backward ? static_cast<T*>(p.grad_pre) + 2 * row * hidden : nullptr;
    for_each_vector<Accumulator<T>>(hidden, [&](int64_t c, auto n) {
      const auto gate = ffn::activate<VectorMath>(activation, load<n>(pre + c));
      const auto up = load<n>(pre + hidden + c);
      if constexpr (Backward) {
        const auto g = load<n>(out + c);
        store(grad + c, g * up * gate.slope);
        store(grad + hidden + c, g * gate.value);
      }
      store(out + c, gate.value * up);
    });
  });
}

void norm_forward(const ffn::Norm& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { normalize<T>(p); });
}

void norm_backward(const ffn::Norm& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { differentiate_norm<T>(p); });
}

void gate(const ffn::Gate& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    p.grad_pre != nullptr ? apply_gate<T, true>(p) : apply_gate<T, false>(p);
  });
}

}  // namespace

extern const ffn::Kernels kFfn{norm_forward, norm_backward, gate};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
