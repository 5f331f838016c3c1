// The FFN's gate for one instruction set. params.hpp has the mathematics. A task is a run of rows;
// the op calls this on a tile of tokens at a time, between its two products.
#include "ffn/activation.hpp"
#include "platform/cpu/for_each_row.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

struct VectorMath {
  template <class V>
  HEARTH_INLINE static V exp(V x) {
    return HEARTH_ISA::exp(x);
  }
};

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

void gate(const ffn::Gate& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    p.grad_pre != nullptr ? apply_gate<T, true>(p) : apply_gate<T, false>(p);
  });
}

}  // namespace

extern const ffn::Kernels ffn_kernels{gate};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
