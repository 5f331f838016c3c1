// On the CPU, LibTorch multiplies a COO matrix on one thread, with a dispatched call for each
// entry, and sorts a CSR one to transpose it. That is most of a GAT's step on sparse features.
#include "ops/gat/sparse_product.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/_convert_indices_from_csr_to_coo.h>

#include "ops/autograd.hpp"

namespace hearth::detail {
namespace {

/// `out[to[e]] += values[e] * rows[from[e]]` for each entry in turn. The threads split the columns,
/// by whole cache lines, so the entries can be in any order.
Tensor add_scaled_rows(const Tensor& to, const Tensor& from, const Tensor& values,
                       const Tensor& rows, int64_t out_rows) {
  constexpr int64_t kLine = 16;
  const int64_t width = rows.size(1);
  const int64_t in_rows = rows.size(0);
  const int64_t entries = values.numel();
  Tensor out = new_buffer({out_rows, width}, rows.options()).zero_();
  const int64_t* targets = to.const_data_ptr<int64_t>();
  const int64_t* sources = from.const_data_ptr<int64_t>();
  const float* factors = values.const_data_ptr<float>();
  const float* in = rows.const_data_ptr<float>();
  float* sums = out.mutable_data_ptr<float>();
  at::parallel_for(0, kernels::ceil_div(width, kLine), 2, [=](int64_t first, int64_t end) {
    const int64_t count = std::min(end * kLine, width) - first * kLine;
    for (int64_t e = 0; e < entries; ++e) {
      TORCH_CHECK(
          targets[e] >= 0 && targets[e] < out_rows && sources[e] >= 0 && sources[e] < in_rows,
          "GATConv: entry ", e, " of the sparse features lies outside their shape");
      const float* __restrict row = in + sources[e] * width + first * kLine;
      float* __restrict sum = sums + targets[e] * width + first * kLine;
      const float factor = factors[e];
      for (int64_t c = 0; c < count; ++c) sum[c] += factor * row[c];
    }
  });
  return out;
}

class SparseProduct : public torch::autograd::Function<SparseProduct> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& columns) {
    const bool coo = x.is_sparse();
    const Tensor indices =
        dense(coo ? x._indices()
                  : at::_convert_indices_from_csr_to_coo(x.crow_indices(), x.col_indices()),
              at::kLong);
    const Tensor values = dense(coo ? x._values() : x.values(), at::kFloat);
    context->save_for_backward({x, indices, values});
    return add_scaled_rows(indices[0], indices[1], values, dense(columns, at::kFloat), x.size(0));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    if (at::GradMode::is_enabled()) return {Tensor(), saved[0].t().mm(grads[0])};
    return {Tensor(), add_scaled_rows(saved[1][1], saved[1][0], saved[2],
                                      dense(grads[0], at::kFloat), saved[0].size(1))};
  }
};

}  // namespace

Tensor sparse_product(const Tensor& x, const Tensor& columns) {
  const bool suits = x.is_cpu() && columns.is_cpu() && holds_data(columns) &&
                     (x.is_sparse() || x.layout() == at::kSparseCsr) && x.dim() == 2 &&
                     x.sparse_dim() == 2 && x.size(1) == columns.size(0) &&
                     x.scalar_type() == at::kFloat && columns.scalar_type() == at::kFloat &&
                     !x.requires_grad() && !at::tracer::impl::is_dispatch_enabled();
  return suits ? SparseProduct::apply(x, columns) : x.mm(columns.contiguous());
}

}  // namespace hearth::detail
