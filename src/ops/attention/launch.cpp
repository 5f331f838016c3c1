// Attention's forward and backward, which give the kernels their views and scratch memory.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>

#include "ops/attention/attention.hpp"
#include "ops/attention/packed_plan.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::View;

View view_of(const Tensor& t) {
  if (!t.defined()) return {};
  const auto stride = [&](int dim) { return t.size(dim) > 1 ? t.stride(dim) : 0; };
  return {const_cast<void*>(t.const_data_ptr()), stride(0), stride(1), stride(2)};
}

/// The rows that a path's kernels take. The CPU's need only be dense. A GPU moves 16 bytes at a
/// time, so other rows are copied, and padded with zeros.
class RowLayout {
 public:
  RowLayout(Path path, const Tensor& q)
      : on_gpu_(path == Path::GpuKernel),
        pack_(on_gpu_ ? kPackBytes / q.element_size() : 1),
        width_(kernels::round_up(q.size(3), pack_)) {}

  [[nodiscard]] int64_t width() const { return width_; }

  [[nodiscard]] Tensor input(const Tensor& t) const {
    if (t.size(3) < width_)
      return dense(at::constant_pad_nd(t, {0, width_ - t.size(3)}), t.scalar_type());
    return fits(t) ? t : dense(t, t.scalar_type());
  }

  /// For keys and values. The CPU's kernels copy rows that lie apart for each block of queries, so
  /// where there are many of those, one copy of the whole is faster.
  [[nodiscard]] Tensor keys(const Tensor& t, const Tensor& q) const {
    constexpr int64_t kLeastBlocksOfQueries = 8;
    const bool is_read_often =
        q.size(1) / t.size(1) * (q.size(2) / kBlock) >= kLeastBlocksOfQueries;
    const bool is_expanded = t.stride(0) == 0 || t.stride(1) == 0;
    return !on_gpu_ && is_read_often && !is_expanded && t.stride(2) > width_ ? t.contiguous()
                                                                             : input(t);
  }

  /// Where a kernel writes `result`, which is new. `deliver` completes that.
  [[nodiscard]] Tensor output(const Tensor& result) const {
    if (result.size(3) == width_) return result;
    return result.new_empty({result.size(0), result.size(1), result.size(2), width_});
  }

  static void deliver(const Tensor& result, const Tensor& written) {
    if (!result.is_same(written)) result.copy_(written.narrow(3, 0, result.size(3)));
  }

 private:
  [[nodiscard]] bool fits(const Tensor& t) const {
    if (t.stride(3) != 1 && t.size(3) != 1) return false;
    const View v = view_of(t);
    return !on_gpu_ || (reinterpret_cast<uintptr_t>(v.data) % kPackBytes == 0 &&
                        (v.batch_stride | v.head_stride | v.row_stride) % pack_ == 0 &&
                        v.row_stride < kernels::kMaxStagedStride);
  }

  bool on_gpu_;
  int64_t pack_;
  int64_t width_;
};

/// A view of the bias as [B, H, Lq, Lk]. A GPU needs one for an unusual scale.
Tensor kernel_bias(const Attention& a, Path path) {
  Tensor bias = a.bias;
  if (!bias.defined() && path == Path::GpuKernel &&
      !(a.scale >= kernels::attention::kLeastGpuScale))
    bias = a.q.new_zeros({1});
  if (!bias.defined()) return bias;
  return bias.expand({a.q.size(0), a.q.size(1), a.q.size(2), a.k.size(2)});
}

/// The arguments as a kernel reads them, kept alive for as long as it does.
class KernelCall {
 public:
  KernelCall(const Attention& a, const MaskPlan& plan, const KernelLaunch& launch, bool backward)
      : launch_(launch),
        rows_(launch.path(), a.q),
        q_(rows_.input(a.q)),
        k_(rows_.keys(a.k, a.q)),
        v_(rows_.keys(a.v, a.q)),
        bias_(kernel_bias(a, launch.path())) {
    const at::ScalarType sums = accumulator_type(q_.scalar_type());
    problem_ = {.plan = plan.for_kernel(q_.size(2)),
                .batch = q_.size(0),
                .heads = q_.size(1),
                .key_heads = k_.size(1),
                .queries = q_.size(2),
                .keys = k_.size(2),
                .width = rows_.width(),
                .dtype = kernel_type(q_.scalar_type()),
                .tf32 = allows_tf32(),
                .bias_has_accumulator_type = bias_.defined() && bias_.scalar_type() == sums,
                .q = view_of(q_),
                .k = view_of(k_),
                .v = view_of(v_),
                .bias = view_of(bias_),
                .bias_key_stride = bias_.defined() ? bias_.stride(3) : 0,
                .scale = a.scale,
                .dropout = dropout_rate({"sparse_attention", "q", q_}, a.dropout_p, a.seed)};
    // A bias lies in the caller's order of queries and keys, and so does its gradient.
    if (launch.path() == Path::CpuKernel && !bias_.defined())
      problem_.packed = packed_arrays(plan.packed());
    record_stream(a.plan);
    const int64_t longest = std::max({problem_.queries, problem_.keys, problem_.plan.entries});
    TORCH_CHECK(launch.path() != Path::GpuKernel || longest <= kernels::attention::kMaxGpuLength,
                "sparse_attention: the GPU kernel takes up to ", kernels::attention::kMaxGpuLength,
                " queries, keys and blocks of a mask, but this call has ", longest);
    scratch_ = new_buffer({kernels().scratch_size(problem_, backward)}, q_.options().dtype(sums));
  }

  [[nodiscard]] const RowLayout& rows() const { return rows_; }

  void run(kernels::attention::Forward forward) const {
    forward.scratch = write_pointer(scratch_);
    kernels().forward(problem_, forward, launch_.stream());
  }

  void run(kernels::attention::Backward backward) const {
    backward.scratch = write_pointer(scratch_);
    kernels().backward(problem_, backward, launch_.stream());
  }

 private:
  [[nodiscard]] const kernels::attention::Kernels& kernels() const {
    return *launch_.kernels().attention;
  }

  const KernelLaunch& launch_;
  RowLayout rows_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor bias_;
  Tensor scratch_;
  kernels::attention::Problem problem_;
};

/// Sums the blocks of ds into the shape and type of the bias. Nothing larger than those two is
/// made.
Tensor bias_gradient(Tensor blocks, const MaskPlan& plan, const Tensor& bias) {
  const Tensor shape = four_dimensional(bias);
  const kernels::attention::Plan p = plan.for_kernel(1);
  const auto longs = blocks.options().dtype(at::kLong);
  // A plan from a GPU may end in unused entries. Their blocks are zeros, and go to the last list.
  const Tensor& offsets = plan.get(MaskPlan::ByQuery, MaskPlan::Offsets);
  const Tensor list = at::searchsorted(offsets.slice(0, 1, -1), at::arange(p.entries, longs),
                                       /*out_int32=*/false, /*right=*/true);
  const Tensor plane = list.div(p.query_blocks, "floor");
  // Where each entry lies along the four dimensions of the bias, in blocks for the last two.
  const std::array<Tensor, 4> places{plane.div(p.heads, "floor"), plane.remainder(p.heads),
                                     list.remainder(p.query_blocks),
                                     plan.get(MaskPlan::ByQuery, MaskPlan::Blocks).to(at::kLong)};
  const std::array planned{p.batch, p.heads, p.query_blocks,
                           MaskPlan::blocks_in(plan.keys()).expect_int()};
  std::array<int64_t, 4> counts{};
  bool entries_overlap = false;
  Tensor index = list.new_zeros({1, 1, 1, p.entries});
  for (int dim = 0; dim < 4; ++dim) {
    counts.at(dim) =
        dim < 2 ? shape.size(dim) : kernels::ceil_div<int64_t>(shape.size(dim), kBlock);
    if (shape.size(dim) == 1) {
      entries_overlap = entries_overlap || planned.at(dim) > 1;
      if (dim >= 2) blocks = blocks.sum(dim + 2, /*keepdim=*/true);
      if (dim < 3 && blocks.size(dim) > 1) blocks = blocks.sum(dim, /*keepdim=*/true);
      continue;
    }
    index = index.mul(counts.at(dim)).add(places.at(dim));
    if (dim < 3)
      index = index.add(at::arange(blocks.size(dim), longs).view({-1, 1, 1, 1}).movedim(0, dim));
  }
  blocks = blocks.flatten(0, 3);
  if (!entries_overlap) blocks = blocks.to(bias.scalar_type());  // Nothing but zeros is added.
  Tensor sums = blocks.new_zeros(
      {counts[0] * counts[1] * counts[2] * counts[3], blocks.size(1), blocks.size(2)});
  // With 64-bit indices, index_add_ of LibTorch 2.10 would copy 16-bit sums to float32.
  if (sums.is_cpu() && sums.element_size() == 2) index = index.to(at::kInt);
  // Each is the one that adds in a fixed order on its device.
  sums.is_cpu() ? sums.index_add_(0, index.flatten(), blocks)
                : sums.index_put_({OptionalTensor(index.flatten())}, blocks, true);
  sums = sums.to(bias.scalar_type());
  sums = sums.view({counts[0], counts[1], counts[2], counts[3], sums.size(1), sums.size(2)})
             .transpose(3, 4)
             .flatten(4)
             .flatten(2, 3);
  return sums.narrow(2, 0, shape.size(2))
      .narrow(3, 0, shape.size(3))
      .contiguous()
      .view(bias.sizes());
}

bool is_empty(const Attention& a) { return a.q.numel() == 0 || a.k.numel() == 0; }

/// A bias's gradient takes a block of floats for each head and each entry of the plan, spare ones
/// too. Where that is much, it is worth one wait to leave those out.
std::vector<Tensor> plan_for_bias_gradient(const Attention& a) {
  constexpr int64_t kMostBlocksUnasked = 16384;  // 256 MiB
  if (!is_gpu(a.q.device())) return a.plan;
  const MaskPlan plan = a.mask();
  const kernels::attention::Plan p = plan.for_kernel(a.q.size(2));
  const int64_t blocks = a.q.size(0) / p.batch * a.q.size(1) / p.heads * p.repeats * p.entries;
  const bool exact = plan.band(a.q.size(2)).has_value();
  if (exact || blocks <= kMostBlocksUnasked || is_capturing(a.q.device())) return a.plan;
  return plan.without_spare_entries();
}

}  // namespace

Tensor empty_heads_like(const Tensor& like, const at::TensorOptions& options) {
  if (like.sym_stride(1) >= like.sym_stride(2)) return new_buffer(like.sym_sizes(), options);
  const std::array by_token{like.sym_size(0), like.sym_size(2), like.sym_size(1), like.sym_size(3)};
  return new_buffer(by_token, options).transpose_(1, 2);
}

Attention::Results Attention::empty_results(const at::TensorOptions& options) const {
  return {
      .out = empty_heads_like(q, options),
      .stats = new_buffer({q.sym_size(0), q.sym_size(1), q.sym_size(2), kernels::attention::kStats},
                          options.dtype(accumulator_type(q.scalar_type())))};
}

void Attention::forward(const KernelLaunch& launch, const Results& results) const {
  if (!mask_steps.empty()) return planned().forward(launch, results);
  if (is_empty(*this)) {
    results.out.zero_();
    results.stats.zero_();
    return;
  }
  const KernelCall call(*this, mask(), launch, /*backward=*/false);
  const Tensor written = call.rows().output(results.out);
  call.run(kernels::attention::Forward{view_of(written), write_pointer(results.stats)});
  RowLayout::deliver(results.out, written);
}

Attention Attention::backward(const KernelLaunch& launch, const Backward<Attention>& given) const {
  if (!mask_steps.empty()) return planned().backward(launch, given);
  if (is_empty(*this)) return {};
  const bool wants_bias = given.wants(&Attention::bias);
  Attention fitted = *this;
  if (wants_bias) fitted.plan = plan_for_bias_gradient(*this);
  const MaskPlan fitted_mask = fitted.mask();
  const at::ScalarType accumulator = accumulator_type(q.scalar_type());

  Attention grads{.q = empty_heads_like(q), .k = empty_heads_like(k), .v = empty_heads_like(v)};
  Tensor grad_scores;  // A block for each entry of the plan.
  if (wants_bias) {
    const kernels::attention::Plan p = fitted_mask.for_kernel(q.size(2));
    grad_scores = q.new_zeros(
        {q.size(0) / p.batch, q.size(1) / p.heads, p.repeats, p.entries, kBlock, kBlock},
        accumulator);
  }
  const KernelCall call(fitted, fitted_mask, launch, /*backward=*/true);
  const RowLayout& rows = call.rows();
  const Tensor grad_out = rows.input(given.grad.out);
  const Tensor out = rows.input(given.saved.out);
  const Tensor stats = dense(given.saved.stats, accumulator);
  const Tensor grad_q = rows.output(grads.q);
  const Tensor grad_k = rows.output(grads.k);
  const Tensor grad_v = rows.output(grads.v);
  call.run(kernels::attention::Backward{view_of(grad_out), view_of(out), read_pointer(stats),
                                        view_of(grad_q), view_of(grad_k), view_of(grad_v),
                                        write_pointer(grad_scores)});
  RowLayout::deliver(grads.q, grad_q);
  RowLayout::deliver(grads.k, grad_k);
  RowLayout::deliver(grads.v, grad_v);
  if (wants_bias) grads.bias = bias_gradient(grad_scores, fitted_mask, bias);
  return grads;
}

}  // namespace hearth::detail
