#include "ops/product.hpp"

#include "platform/cpu/parallel.hpp"

namespace hearth::detail {

std::optional<TiledProduct> TiledProduct::of(const KernelLaunch& launch) {
  const kernels::product::Kernels* kernels = launch.kernels().product;
  return kernels != nullptr ? std::optional(TiledProduct(*kernels)) : std::nullopt;
}

TiledProduct TiledProduct::on_cpu() {
  return *of(KernelLaunch(Path::CpuKernel, at::kCPU, {Family::product}));
}

void TiledProduct::multiply(const Matrix& out, const Matrix& a, const Matrix& b,
                            Write write) const {
  // One thread takes wide blocks, which reuse more. Several take small ones, which share out
  // evenly.
  const bool one_thread = kernels::cpu::thread_count() == 1;
  const int64_t block_rows = one_thread ? 384 : 96;
  const int64_t block_columns = one_thread ? out.columns : 128;
  const int64_t blocks_across = kernels::ceil_div(out.columns, block_columns);
  const int64_t blocks = kernels::ceil_div(out.rows, block_rows) * blocks_across;
  const auto multiply_block = [&](int64_t block, int /*thread*/) {
    const int64_t row = block / blocks_across * block_rows;
    const int64_t column = block % blocks_across * block_columns;
    const Matrix c = out.slice_rows(row, block_rows).slice_columns(column, block_columns);
    kernels_->dense({.rows = c.rows,
                     .columns = c.columns,
                     .depth = a.columns,
                     .a = a.slice_rows(row, block_rows).data,
                     .a_row = a.row_stride,
                     .a_column = a.column_stride,
                     .b = b.slice_columns(column, block_columns).data,
                     .b_row = b.row_stride,
                     .c = c.data,
                     .c_row = c.row_stride,
                     .accumulate = write == Write::Add});
  };
  if (one_thread) {
    for (int64_t block = 0; block < blocks; ++block) multiply_block(block, 0);
  } else {
    kernels::cpu::parallel_tasks(blocks, multiply_block);
  }
}

Tensor TiledProduct::dense_rows(const Tensor& matrix) const {
  const bool is_transposed = !matrix.is_contiguous() && matrix.t().is_contiguous();
  if (!is_transposed || matrix.is_neg()) return dense(matrix.resolve_neg(), at::kFloat);
  Tensor out = new_buffer(matrix.sym_sizes(), matrix.options());
  kernels_->transpose(matrix.const_data_ptr<float>(), out.mutable_data_ptr<float>(), matrix.size(1),
                      matrix.size(0));
  return out;
}

Tensor TiledProduct::multiply(const SparseEntries& a, int64_t rows, const Tensor& b) const {
  const Tensor right = dense_rows(b);
  Tensor out = new_buffer({rows, b.size(1)}, right.options());
  kernels_->sparse({.entries = a.values.numel(),
                    .entry_rows = a.rows.const_data_ptr<int64_t>(),
                    .entry_columns = a.columns.const_data_ptr<int64_t>(),
                    .entry_values = a.values.const_data_ptr<float>(),
                    .rows = rows,
                    .columns = b.size(1),
                    .b = right.const_data_ptr<float>(),
                    .c = out.mutable_data_ptr<float>()});
  return out;
}

const char* direct_read_obstacle(const Tensor& tensor) {
  if (!tensor.is_cpu()) return "its kernel is for the CPU";
  if (is_traced(tensor)) return "its kernel cannot be traced";
  const bool batched = tensor.layout() == at::kStrided && !tensor.has_storage();
  if (batched || tensor._fw_grad(/*level=*/0).defined())
    return "its kernel has no rule for vmap or forward AD";
  return nullptr;
}

const char* tiled_product_obstacle(const Tensor& a, const Tensor& b) {
  for (const Tensor& operand : {a, b}) {
    if (const char* obstacle = direct_read_obstacle(operand)) return obstacle;
    if (operand.scalar_type() != at::kFloat) return "its kernel is for float32";
  }
  return nullptr;
}

bool takes_tiled_product(const OpName& op, const char* obstacle, bool faster) {
  const Path forced = forced_path(op);
  if (is_forced_by_name(op)) {
    TORCH_CHECK(forced != Path::GpuKernel, op.text(),
                ": the gpu path was forced, but its kernel is for the CPU");
    TORCH_CHECK(forced != Path::CpuKernel || obstacle == nullptr, op.text(),
                ": the cpu path was forced, but ", obstacle);
  }
  const bool tiled = is_tiled(forced, obstacle, faster);
  if (tiled) {
    record_path({op.text(), Path::CpuKernel, kernels_name(Path::CpuKernel, at::kCPU)});
  } else if (forced == Path::Composite || forced == Path::LibTorch) {
    record_path({op.text(), forced, "forced"});
  } else {
    const char* reason = obstacle != nullptr ? obstacle : "LibTorch's is faster at this size";
    record_path({op.text(), Path::LibTorch, reason});
  }
  return tiled;
}

}  // namespace hearth::detail
