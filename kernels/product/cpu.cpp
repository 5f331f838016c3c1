// The matrix products for one instruction set. platform/cpu/multiply.hpp has the dense one for
// blocks in cache, and the headers in this folder have those for large weights and sparse features.
#include "platform/cpu/multiply.hpp"
#include "product/cpu_deep_gemm.hpp"
#include "product/cpu_few_rows.hpp"
#include "product/cpu_flat_gemm.hpp"
#include "product/cpu_sparse.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

void few_rows(const product::FewRows& p) {
  with_type(p.weight_type, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, double>) multiply_few_rows<T>(p);
  });
}

int64_t gemm_scratch_size(const product::Gemm& p) {
  if (DeepGemm::suits(p)) return DeepGemm(p).scratch_size();
  return FlatGemm::suits(p) ? 0 : blocked_scratch_size(p);
}

void gemm(const product::Gemm& p) {
  if (DeepGemm::suits(p)) return DeepGemm(p).run();
  FlatGemm::suits(p) ? FlatGemm(p).run() : blocked_gemm(p);
}

}  // namespace

extern const product::Kernels product_kernels{
    multiply<float>, multiply_sparse, few_rows, gemm_scratch_size, gemm, transpose_matrix};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
