// The head and its loss, a chunk of tokens at a time: a product for the logits z, the kernel, which
// leaves dz in their place, and then dx = dz W, dW += dzᵀ x and db += the sum of dz's rows.
#include <ATen/ops/mul.h>

#include "cross_entropy/params.hpp"
#include "ops/cross_entropy/loss.hpp"
#include "ops/gemm.hpp"

namespace hearth::detail {
namespace {

/// One pass over the tokens that are not ignored.
class LossPass {
 public:
  LossPass(const HeadLoss& call, const KernelLaunch& launch)
      : call_(call),
        launch_(launch),
        gemm_(launch, path_from(call.product_path), call.x, call.weight),
        weight_(gemm_.operand(call.weight, call.x)),
        bias_(dense(call.bias, call.x.scalar_type())) {
    const Tensor kept = call.checked_tokens();
    if (kept.defined() && kept.numel() < call.target.numel()) kept_ = kept.to(call.x.device());
    x_ = of_kept(call.x);
    target_ = of_kept(call.target);
  }

  /// Returns each token's loss, and writes the gradients that are defined in `grads`. `scales` is
  /// the gradient of each token's loss, or undefined for ones.
  [[nodiscard]] Tensor run(const HeadLoss& grads, const Tensor& scales) const {
    const int64_t tokens = x_.size(0);
    const at::TensorOptions sums = x_.options().dtype(accumulator_type(x_.scalar_type()));
    Tensor losses = new_buffer({tokens}, sums);
    const Tensor kept_scales = scales.defined() ? of_kept(scales) : Tensor();
    const bool scatters = grads.x.defined() && kept_.defined();
    const Tensor grad_x = scatters ? new_buffer(x_.sym_sizes(), x_.options()) : grads.x;
    const bool any_gradient = grads.x.defined() || grads.weight.defined() || grads.bias.defined();
    if (grads.weight.defined() && tokens == 0) grads.weight.zero_();
    if (grads.bias.defined()) grads.bias.zero_();

    const int64_t most_rows = call_.chunk_rows(tokens);
    const Tensor buffer = new_buffer({most_rows, padded_classes()}, x_.options());
    for (int64_t first = 0; first < tokens; first += most_rows) {
      const int64_t rows = std::min(most_rows, tokens - first);
      const auto part = [&](const Tensor& t) { return t.defined() ? t.narrow(0, first, rows) : t; };
      const Tensor z = buffer.narrow(0, 0, rows).narrow(1, 0, weight_.size(0));
      gemm_.multiply(z, part(x_), weight_.t(), bias_);
      launch_rows(z, part(target_), part(losses), any_gradient, part(kept_scales));
      if (grad_x.defined()) gemm_.multiply(part(grad_x), z, weight_);
      if (grads.weight.defined()) add_product(grads.weight, z.t(), part(x_), first == 0);
      if (grads.bias.defined()) grads.bias.add_(z.sum(0, false, sums.dtype().toScalarType()));
    }
    if (scatters) grads.x.zero_().index_copy_(0, kept_, grad_x);
    if (!kept_.defined()) return losses;
    return losses.new_zeros(call_.target.sizes()).index_copy_(0, kept_, losses);
  }

 private:
  [[nodiscard]] Tensor of_kept(const Tensor& t) const {
    return kept_.defined() ? t.index_select(0, kept_) : dense(t, t.scalar_type());
  }

  /// Rows that are a multiple of a page apart fall into the same sets of a CPU's caches, which
  /// slows the products. So there a row is an odd number of cache lines.
  [[nodiscard]] int64_t padded_classes() const {
    constexpr int64_t kLineBytes = 64;
    const int64_t per_line = kLineBytes / x_.element_size();
    const int64_t lines = kernels::ceil_div(weight_.size(0), per_line);
    return (x_.is_cpu() ? lines | 1 : lines) * per_line;
  }

  void launch_rows(const Tensor& z, const Tensor& target, const Tensor& losses,
                   bool writes_gradient, const Tensor& scales) const {
    launch_.kernels().cross_entropy->rows({.dtype = kernel_type(z.scalar_type()),
                                           .rows = z.size(0),
                                           .classes = z.size(1),
                                           .row_stride = padded_classes(),
                                           .logits = write_pointer(z),
                                           .targets = target.const_data_ptr<int64_t>(),
                                           .ignore_index = call_.ignore_index,
                                           .smoothing = call_.smoothing,
                                           .losses = write_pointer(losses),
                                           .writes_gradient = writes_gradient,
                                           .scales = read_pointer(scales)},
                                          launch_.stream());
  }

  /// Half-precision chunks are summed in float32.
  void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, bool is_first) const {
    if (sum.scalar_type() == a.scalar_type()) {
      gemm_.multiply(sum, a, b, is_first ? Tensor() : sum);
    } else {
      is_first ? sum.copy_(a.mm(b)) : sum.add_(a.mm(b));
    }
  }

  const HeadLoss& call_;
  const KernelLaunch& launch_;
  Gemm gemm_;
  Tensor weight_;
  Tensor bias_;
  Tensor kept_;  ///< The indices of the tokens to compute, or undefined for all.
  Tensor x_;
  Tensor target_;
};

/// The gradient of x has its type, and those of the parameters are sums over chunks.
Tensor new_gradient(const HeadLoss& call, Tensor HeadLoss::* input,
                    const at::TensorOptions& options) {
  const at::ScalarType type = call.x.scalar_type();
  return new_buffer((call.*input).sym_sizes(),
                    options.dtype(input == &HeadLoss::x ? type : accumulator_type(type)));
}

}  // namespace

int64_t HeadLoss::chunk_rows(int64_t tokens) const {
  // Each chunk reads the weight twice and rewrites its gradient, which fewer rows do not repay. A
  // GPU has more arithmetic for each byte, and so takes more rows where there are many tokens.
  constexpr int64_t kLeastRows = 512;
  constexpr int64_t kMostRowsOnGpu = 4096;
  constexpr int64_t kChunksOnGpu = 4;
  constexpr int64_t kLeastLogits = 1 << 22;
  const int64_t for_device =
      x.is_cpu() ? kLeastRows
                 : std::clamp(kernels::ceil_div(tokens, kChunksOnGpu), kLeastRows, kMostRowsOnGpu);
  const int64_t most = std::max(for_device, kLeastLogits / weight.size(0));
  const int64_t chunks = kernels::ceil_div(tokens, most);
  return chunks == 0 ? 1 : kernels::ceil_div(tokens, chunks);
}

Tensor HeadLoss::checked_tokens() const {
  if (!holds_data(target) || is_capturing(target.device())) return {};
  const Tensor on_host = read_on_host(target);
  const int64_t* targets = on_host.const_data_ptr<int64_t>();
  const Tensor kept = on_host.new_empty(on_host.sizes());
  int64_t* indices = kept.mutable_data_ptr<int64_t>();
  int64_t count = 0;
  for (int64_t token = 0; token < on_host.numel(); ++token) {
    if (targets[token] == ignore_index) continue;
    TORCH_CHECK(targets[token] >= 0 && targets[token] < weight.size(0),
                "linear_cross_entropy: the target of token ", token, " is ", targets[token],
                "; expected 0 to ", weight.size(0) - 1, ", or the ignore_index ", ignore_index);
    indices[count++] = token;
  }
  return kept.narrow(0, 0, count);
}

HeadLoss::Results HeadLoss::empty_results(const at::TensorOptions& options) const {
  const auto unit = [&](bool early, Tensor HeadLoss::* input) {
    return early ? new_gradient(*this, input, options) : Tensor();
  };
  const c10::SymIntArrayRef shape =
      reduces_by(LossReduction::None) ? target.sym_sizes() : c10::SymIntArrayRef();
  return {.out = new_buffer(shape, options.dtype(accumulator_type(x.scalar_type()))),
          .unit_x = unit(early_x, &HeadLoss::x),
          .unit_weight = unit(early_weight, &HeadLoss::weight),
          .unit_bias = unit(early_bias, &HeadLoss::bias)};
}

void HeadLoss::forward(const KernelLaunch& launch, const Results& results) const {
  const HeadLoss grads{
      .x = results.unit_x, .weight = results.unit_weight, .bias = results.unit_bias};
  results.out.copy_(reduced(LossPass(*this, launch).run(grads, Tensor())));
}

HeadLoss HeadLoss::backward(const KernelLaunch& launch, const Backward<HeadLoss>& given) const {
  const Tensor scale = token_scale(given.grad.out);
  HeadLoss grads;
  HeadLoss late;
  for (const auto& [input, unit] : {std::pair{&HeadLoss::x, given.saved.unit_x},
                                    {&HeadLoss::weight, given.saved.unit_weight},
                                    {&HeadLoss::bias, given.saved.unit_bias}}) {
    if (!given.wants(input)) continue;
    if (unit.defined()) {
      Tensor scaled = new_buffer(unit.sym_sizes(), (this->*input).options());
      grads.*input = at::mul_out(scaled, unit, scale);
    } else {
      grads.*input = late.*input = new_gradient(*this, input, x.options());
    }
  }
  if (late.x.defined() || late.weight.defined() || late.bias.defined())
    std::ignore = LossPass(*this, launch).run(late, scale.expand(target.sizes()));
  return grads;
}

}  // namespace hearth::detail
