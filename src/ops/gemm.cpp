#include "ops/gemm.hpp"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ops/cpu_kernels.hpp"
#include "ops/product.hpp"

namespace hearth::detail {
namespace {

bool are_few_rows(int64_t rows, int64_t depth) {
  constexpr int64_t kMostRows = 16;
  // The sum across lanes at the end of each dot product outweighs a shorter one.
  constexpr int64_t kLeastDepth = 128;
  return rows <= kMostRows && depth >= kLeastDepth;
}

/// `matrix` with dense rows or dense columns, and so a stride of 1.
Tensor with_unit_stride(const Tensor& matrix) {
  if (!matrix.is_neg() && (matrix.stride(0) == 1 || matrix.stride(1) == 1)) return matrix;
  return matrix.resolve_neg().clone(at::MemoryFormat::Contiguous);
}

}  // namespace

const char* Gemm::obstacle(const Tensor& x) {
  if (is_gpu(x.device())) return "its kernel is for the CPU";
  return x.scalar_type() == at::kFloat ? nullptr : "its kernel is for float32";
}

bool Gemm::is_faster(const Tensor& x, const Tensor& weight) {
  constexpr int64_t kLeastMultiplyAdds = 1 << 20;
  // MKL is slow on a tall input however small the weight is, unless the weight is a single row.
  constexpr int64_t kLeastTallRows = 512;
  // With more rows, a good BLAS repays widening the whole weight first.
  constexpr int64_t kMostRowsForHalfPrecision = 1024;
  if (weight.numel() == 0) return false;
  const int64_t rows = x.numel() / weight.size(1);
  if (are_few_rows(rows, weight.size(1))) return weight.is_contiguous();
  const bool wide_vectors = &cpu_kernels() != &kernels::cpu::baseline::kKernels;
  if (!wide_vectors) return false;
  const bool is_large = rows * weight.numel() >= kLeastMultiplyAdds;
  if (cpu_blas_is_slow()) return is_large || (rows >= kLeastTallRows && weight.size(0) > 1);
  return is_large && weight.element_size() == 2 && rows <= kMostRowsForHalfPrecision;
}

Gemm::Gemm(const KernelLaunch& launch, Path forced, const Tensor& x, const Tensor& weight)
    : kernels_(is_tiled(forced, obstacle(x), is_faster(x, weight)) ? launch.kernels().product
                                                                   : nullptr) {}

Gemm Gemm::on_cpu() { return Gemm(cpu_kernels().product); }

void Gemm::multiply(Tensor out, const Tensor& a, const Tensor& b, const Tensor& addend) const {
  if (kernels_ == nullptr || a.numel() == 0 || b.numel() == 0) {
    const Tensor wide = b.to(a.scalar_type());
    addend.defined() ? at::addmm_out(out, addend, a, wide) : at::mm_out(out, a, wide);
    return;
  }
  const Tensor added = addend.is_same(out) ? out : dense(addend, at::kFloat);
  const auto* addend_data = static_cast<const float*>(read_pointer(added));
  const int64_t addend_row = added.defined() && added.dim() == 2 ? added.stride(0) : 0;
  const Tensor left = with_unit_stride(a);
  const Tensor right = with_unit_stride(b);
  if (are_few_rows(a.size(0), a.size(1)) && right.stride(0) == 1) {
    const Tensor rows = left.contiguous();
    kernels_->few_rows({.rows = a.size(0),
                        .outputs = b.size(1),
                        .depth = a.size(1),
                        .x = rows.const_data_ptr<float>(),
                        .weight_type = kernel_type(b.scalar_type()),
                        .weight = read_pointer(right),
                        .weight_row = right.stride(1),
                        .addend = addend_data,
                        .addend_row = addend_row,
                        .out = out.mutable_data_ptr<float>(),
                        .out_row = out.stride(0)});
    return;
  }
  kernels::product::Gemm problem{.rows = a.size(0),
                                 .columns = b.size(1),
                                 .depth = a.size(1),
                                 .a = left.const_data_ptr<float>(),
                                 .a_row = left.stride(0),
                                 .a_column = left.stride(1),
                                 .b_type = kernel_type(b.scalar_type()),
                                 .b = read_pointer(right),
                                 .b_row = right.stride(0),
                                 .b_column = right.stride(1),
                                 .addend = addend_data,
                                 .addend_row = addend_row,
                                 .c = out.mutable_data_ptr<float>(),
                                 .c_row = out.stride(0)};
  const Tensor scratch = new_buffer({kernels_->gemm_scratch_size(problem)}, out.options());
  problem.scratch = scratch.mutable_data_ptr<float>();
  kernels_->gemm(problem);
}

}  // namespace hearth::detail
