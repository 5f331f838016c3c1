// The GAT kernels for one instruction set. params.hpp has the mathematics.
#include "gat/cpu_backward.hpp"
#include "gat/cpu_forward.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

void forward(const gat::Problem& p, const gat::Forward& f, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { gat_forward<T>(p, f); });
}

void backward(const gat::Problem& p, const gat::Backward& b, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { gat_backward<T>(p, b); });
}

}  // namespace

extern const gat::Kernels gat_kernels{forward, backward};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
