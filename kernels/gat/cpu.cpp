// The GAT kernels for one instruction set. params.hpp has the mathematics.
#include "gat/cpu_backward.hpp"
#include "gat/cpu_forward.hpp"
#include "gat/cpu_scores.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

void forward(const gat::Problem& p, const gat::Forward& f, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { gat_forward<T>(p, f); });
}

void backward(const gat::Problem& p, const gat::Backward& b, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { gat_backward<T>(p, b); });
}

void find_scores(const gat::Scores& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { scores_forward<T>(p); });
}

void differentiate_scores(const gat::Scores& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    p.sides == 1 ? scores_backward<T, 1>(p) : scores_backward<T, 2>(p);
  });
}

}  // namespace

extern const gat::Kernels gat_kernels{forward, backward};
extern const gat_scores::Kernels gat_scores_kernels{find_scores, differentiate_scores};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
