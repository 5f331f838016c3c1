// On the CPU, LibTorch multiplies a COO matrix on one thread, with a dispatched call for each
// entry, and sorts a CSR one to transpose it. That is most of a GAT's step on sparse features.
#include "ops/gat/sparse_product.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/_convert_indices_from_csr_to_coo.h>

#include "ops/autograd.hpp"
#include "ops/product.hpp"

namespace hearth::detail {
namespace {

const OpName kSparseProduct("sparse_product");

/// LibTorch does not check the indices of a sparse tensor unless it is asked to.
SparseEntries checked_entries(const Tensor& x) {
  const bool coo = x.is_sparse();
  const Tensor indices = dense(
      coo ? x._indices() : at::_convert_indices_from_csr_to_coo(x.crow_indices(), x.col_indices()),
      at::kLong);
  SparseEntries entries{indices[0], indices[1], dense(coo ? x._values() : x.values(), at::kFloat)};
  const int64_t* rows = entries.rows.const_data_ptr<int64_t>();
  const int64_t* columns = entries.columns.const_data_ptr<int64_t>();
  const int64_t count = entries.values.numel();
  const int64_t row_count = x.size(0);
  const int64_t column_count = x.size(1);
  const auto is_inside = [&](int64_t e) {
    return rows[e] >= 0 && rows[e] < row_count && columns[e] >= 0 && columns[e] < column_count;
  };
  constexpr int64_t kGrain = 1 << 14;
  at::parallel_for(0, count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t e = begin; e < end; ++e)
      TORCH_CHECK(is_inside(e), "GATConv: entry ", e,
                  " of the sparse features lies outside their shape");
  });
  return entries;
}

class SparseProduct : public torch::autograd::Function<SparseProduct> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& columns) {
    const SparseEntries entries = checked_entries(x);
    context->save_for_backward({x, entries.rows, entries.columns, entries.values});
    return TiledProduct::on_cpu().multiply(entries, x.size(0), columns);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [x, rows, columns, values] = saved_tensors<4>(context);
    const Tensor& grad_out = grads[0];
    if (at::GradMode::is_enabled()) return {Tensor(), x.t().mm(grad_out)};
    const SparseEntries entries{rows.contiguous(), columns.contiguous(), values.contiguous()};
    const TiledProduct product = TiledProduct::on_cpu();
    const Tensor grad = product.multiply(entries.transposed(), x.size(1), grad_out);
    // `columns` is a weight's transpose, and autograd wants a gradient laid out as its weight is.
    return {Tensor(), product.dense_rows(grad.t()).t()};
  }
};

const char* sparse_product_obstacle(const Tensor& x, const Tensor& columns) {
  const bool is_matrix = (x.is_sparse() || x.layout() == at::kSparseCsr) && x.dim() == 2 &&
                         x.sparse_dim() == 2 && x.size(1) == columns.size(0);
  if (!is_matrix) return "x is not a COO or CSR matrix that fits the weight";
  if (x.requires_grad()) return "its kernel gives x no gradient";
  return tiled_product_obstacle(x, columns);
}

}  // namespace

Tensor sparse_product(const Tensor& x, const Tensor& columns) {
  if (takes_tiled_product(kSparseProduct, sparse_product_obstacle(x, columns), /*faster=*/true))
    return SparseProduct::apply(x, columns);
  return x.mm(columns.contiguous());
}

}  // namespace hearth::detail
