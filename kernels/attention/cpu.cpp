// The attention kernels for one instruction set. params.hpp has the mathematics.
#include "attention/cpu_backward.hpp"
#include "attention/cpu_forward.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

int64_t scratch_size(const attention::Problem& p, bool backward) {
  return backward ? backward_scratch_size(p) : thread_count() * forward_scratch_per_thread(p);
}

void forward(const attention::Problem& p, const attention::Forward& f, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { attention_forward<T>(p, f); });
}

void backward(const attention::Problem& p, const attention::Backward& b, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { attention_backward<T>(p, b); });
}

}  // namespace

extern const attention::Kernels attention_kernels{scratch_size, forward, backward};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
