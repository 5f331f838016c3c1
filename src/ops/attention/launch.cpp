// The private attention ops below autograd: they allocate the results and run a kernel.
#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include "ops/attention/attention.hpp"
#include "ops/dispatch.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::View;

/// Kernels take any strides but the last.
Tensor with_dense_rows(const Tensor& t) {
  return t.stride(3) == 1 || t.size(3) == 1 ? t : dense(t, t.scalar_type());
}

View view_of(const Tensor& t) {
  if (!t.defined()) return {};
  return {const_cast<void*>(t.const_data_ptr()), t.stride(0), t.stride(1), t.stride(2)};
}

/// [B, H, L, D], laid out as [B, L, H, D] where `like` is, so that merging the heads copies
/// nothing.
Tensor buffer_like(const Tensor& like) {
  const c10::SymIntArrayRef s = like.sym_sizes();
  if (like.sym_stride(1) >= like.sym_stride(2)) return new_buffer(s, like.options());
  return new_buffer({s[0], s[2], s[1], s[3]}, like.options()).transpose_(1, 2);
}

/// The arguments as a kernel reads them, kept alive for as long as it does.
class KernelCall {
 public:
  KernelCall(const AttentionArguments& a, const MaskPlan& plan, int64_t path, bool backward)
      : launch_(static_cast<Path>(path), a.q.device()),
        q_(with_dense_rows(a.q)),
        k_(with_dense_rows(a.k)),
        v_(with_dense_rows(a.v)) {
    const at::ScalarType sums = sum_type(q_.scalar_type());
    if (a.bias.defined())
      bias_ = a.bias.to(sums).expand({q_.size(0), q_.size(1), q_.size(2), k_.size(2)});
    problem_ = {.plan = plan.for_kernel(q_.size(2)),
                .batch = q_.size(0),
                .heads = q_.size(1),
                .key_heads = k_.size(1),
                .queries = q_.size(2),
                .keys = k_.size(2),
                .width = q_.size(3),
                .dtype = kernel_type(q_.scalar_type()),
                .q = view_of(q_),
                .k = view_of(k_),
                .v = view_of(v_),
                .bias = view_of(bias_),
                .bias_key_stride = bias_.defined() ? bias_.stride(3) : 0,
                .scale = a.scale,
                .dropout = dropout_rate({"sparse_attention", "q", q_}, a.dropout_p, a.seed)};
    scratch_ = new_buffer({kernels().scratch_size(problem_, backward)}, q_.options().dtype(sums));
  }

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

  KernelLaunch launch_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor bias_;
  Tensor scratch_;
  kernels::attention::Problem problem_;
};

/// Sums the blocks of ds into the shape of the bias. Nothing larger than those two is made.
Tensor bias_gradient(Tensor blocks, const MaskPlan& plan, const Tensor& bias) {
  const Tensor shape = four_dimensional(bias);
  const kernels::attention::Plan p = plan.for_kernel(1);
  const auto longs = blocks.options().dtype(at::kLong);
  const Tensor list =
      at::searchsorted(plan.get(MaskPlan::ByQuery, MaskPlan::Offsets), at::arange(p.entries, longs),
                       /*out_int32=*/false, /*right=*/true)
          .sub(1);
  const Tensor plane = list.div(p.query_blocks, "floor");
  // Where each entry lies along the four dimensions of the bias, in blocks for the last two.
  const std::array<Tensor, 4> places{plane.div(p.heads, "floor"), plane.remainder(p.heads),
                                     list.remainder(p.query_blocks),
                                     plan.get(MaskPlan::ByQuery, MaskPlan::Blocks).to(at::kLong)};
  std::array<int64_t, 4> counts{};
  Tensor index = list.new_zeros({1, 1, 1, p.entries});
  for (int dim = 0; dim < 4; ++dim) {
    counts.at(dim) =
        dim < 2 ? shape.size(dim) : kernels::ceil_div<int64_t>(shape.size(dim), kBlock);
    if (shape.size(dim) == 1) {
      if (dim >= 2) blocks = blocks.sum(dim + 2, /*keepdim=*/true);
      if (dim < 3 && blocks.size(dim) > 1) blocks = blocks.sum(dim, /*keepdim=*/true);
      continue;
    }
    index = index.mul(counts.at(dim)).add(places.at(dim));
    if (dim < 3)
      index = index.add(at::arange(blocks.size(dim), longs).view({-1, 1, 1, 1}).movedim(0, dim));
  }
  blocks = blocks.flatten(0, 3);
  Tensor sums = blocks.new_zeros(
      {counts[0] * counts[1] * counts[2] * counts[3], blocks.size(1), blocks.size(2)});
  // Each is the one that adds in a fixed order on its device.
  sums.is_cpu() ? sums.index_add_(0, index.flatten(), blocks)
                : sums.index_put_({OptionalTensor(index.flatten())}, blocks, true);
  return sums.view({counts[0], counts[1], counts[2], counts[3], sums.size(1), sums.size(2)})
      .transpose(3, 4)
      .flatten(4)
      .flatten(2, 3)
      .narrow(2, 0, shape.size(2))
      .narrow(3, 0, shape.size(3))
      .contiguous()
      .view(bias.sizes());
}

bool is_empty(const AttentionArguments& a) { return a.q.numel() == 0 || a.k.numel() == 0; }

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   at::TensorList plan_tensors, const OptionalTensor& bias,
                                   double scale, double dropout_p, const OptionalTensor& seed,
                                   int64_t path) {
  const AttentionArguments a{
      q, k, v, plan_tensors, bias.value_or(Tensor()), scale, dropout_p, seed.value_or(Tensor())};
  const MaskPlan plan = a.checked_plan();
  const Tensor out = buffer_like(q);
  const Tensor stats = new_buffer({q.sym_size(0), q.sym_size(1), q.sym_size(2), 2},
                                  q.options().dtype(sum_type(q.scalar_type())));
  if (!holds_data(q)) return {out, stats};
  if (is_empty(a)) return {out.zero_(), stats.zero_()};
  KernelCall(a, plan, path, /*backward=*/false)
      .run(kernels::attention::Forward{view_of(out), write_pointer(stats)});
  return {out, stats};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_out, const Tensor& out, const Tensor& stats, const Tensor& q,
    const Tensor& k, const Tensor& v, at::TensorList plan_tensors, const OptionalTensor& bias,
    double scale, double dropout_p, const OptionalTensor& seed, bool bias_grad, int64_t path) {
  const AttentionArguments a{
      q, k, v, plan_tensors, bias.value_or(Tensor()), scale, dropout_p, seed.value_or(Tensor())};
  const MaskPlan plan = a.checked_plan();
  const ArgumentCheck check("sparse_attention's backward", "q", q);
  for (const auto& [name, tensor] : {std::pair{"grad_out", grad_out}, {"out", out}}) {
    check.same_type(name, tensor);
    check.shape(name, tensor, q.sym_sizes(), "as in forward");
  }
  check.placed("stats", stats);
  check.shape("stats", stats, {q.sym_size(0), q.sym_size(1), q.sym_size(2), 2}, "as in forward");
  TORCH_CHECK(!bias_grad || given(bias), check.op(), ": there is no bias to differentiate");

  const auto sums = q.options().dtype(sum_type(q.scalar_type()));
  const std::array grads{buffer_like(q), buffer_like(k), buffer_like(v)};
  const auto no_bias_grad = [&] {
    return bias_grad ? q.new_zeros_symint(a.bias.sym_sizes(), sums) : q.new_zeros({0}, sums);
  };
  if (!holds_data(q)) return {grads[0], grads[1], grads[2], no_bias_grad()};
  if (is_empty(a)) return {grads[0].zero_(), grads[1].zero_(), grads[2].zero_(), no_bias_grad()};

  const kernels::attention::Plan p = plan.for_kernel(q.size(2));
  const Tensor blocks = bias_grad ? q.new_zeros({q.size(0) / p.batch, q.size(1) / p.heads,
                                                 p.repeats, p.entries, kBlock, kBlock},
                                                sums)
                                  : Tensor();
  const std::array saved{with_dense_rows(grad_out), with_dense_rows(out),
                         dense(stats, sum_type(q.scalar_type()))};
  KernelCall(a, plan, path, /*backward=*/true)
      .run(kernels::attention::Backward{
          view_of(saved[0]), view_of(saved[1]), read_pointer(saved[2]), view_of(grads[0]),
          view_of(grads[1]), view_of(grads[2]), write_pointer(blocks)});
  return {grads[0], grads[1], grads[2],
          bias_grad ? bias_gradient(blocks, plan, a.bias) : no_bias_grad()};
}

static_assert(std::is_same_v<decltype(forward), AttentionForward>);
static_assert(std::is_same_v<decltype(backward), AttentionBackward>);

}  // namespace

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "_attention_forward(Tensor q, Tensor k, Tensor v, Tensor[] plan, Tensor? bias, float scale, "
      "float dropout_p, Tensor? seed, int path) -> (Tensor, Tensor)");
  m.def(
      "_attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor q, Tensor k, Tensor "
      "v, "
      "Tensor[] plan, Tensor? bias, float scale, float dropout_p, Tensor? seed, bool bias_grad, "
      "int path) -> (Tensor, Tensor, Tensor, Tensor)");
  for (const c10::DispatchKey key : kKernelKeys) {
    m.impl("_attention_forward", torch::dispatch(key, TORCH_FN(forward)));
    m.impl("_attention_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace hearth::detail
