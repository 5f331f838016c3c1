// The head and its loss above the kernels: the public op, its checks and its composite form.
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "ops/cross_entropy/loss.hpp"
#include "ops/gemm.hpp"
#include "ops/product.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kLinearCrossEntropy("linear_cross_entropy");
const OpName kLossProduct("loss_product", &kLinearCrossEntropy);

// In the order of the enum.
constexpr std::array<std::string_view, 3> kReductions{"none", "mean", "sum"};

/// A chunk of tokens on the composite path.
struct ComposedChunk {
  ComposedChunk(const HeadLoss& call, const Tensor& weight, int64_t first, int64_t rows)
      : target(call.target.slice(0, first, first + rows).unsqueeze(1)),
        ignored(target.eq(call.ignore_index)),
        // Whatever an ignored token holds, it must not reach the sums over tokens.
        x(call.x.slice(0, first, first + rows).masked_fill(ignored, 0)) {
    const Tensor bias = call.bias.defined() ? call.bias.to(x.scalar_type()) : Tensor();
    log_probabilities =
        at::linear(x, weight, bias).log_softmax(1, accumulator_type(x.scalar_type()));
    target = target.masked_fill(ignored, 0);
  }

  Tensor target;   ///< [rows, 1]
  Tensor ignored;  ///< [rows, 1]
  Tensor x;
  Tensor log_probabilities;
};

Tensor run_head_loss(const Tensor& x, const Tensor& weight, const Tensor& target,
                     const OptionalTensor& bias, int64_t ignore_index, double label_smoothing,
                     std::string_view reduction) {
  const ArgumentCheck check("linear_cross_entropy", "x", x);
  TORCH_CHECK(x.dim() >= 1, "linear_cross_entropy: x has no dimensions; expected [..., channels]");
  check.placed("target", target);
  check.shape("target", target, x.sym_sizes().slice(0, x.dim() - 1), "one class for each row of x");
  const int64_t kind = index_in(kReductions, "linear_cross_entropy: reduction", reduction);

  // `flatten`, since a trace would keep the sizes that are given to `reshape`.
  HeadLoss call = prepared(HeadLoss{.x = x.unsqueeze(0).flatten(0, -2),
                                    .weight = weight,
                                    .bias = or_undefined(bias),
                                    .target = target.flatten(),
                                    .ignore_index = ignore_index,
                                    .smoothing = label_smoothing,
                                    .reduction = kind});
  const bool per_token = call.reduces_by(LossReduction::None);
  // In float16 the small probabilities underflow without the loss scale, which only backward knows.
  if (at::GradMode::is_enabled() && !per_token && call.x.scalar_type() != at::kHalf) {
    call.early_x = needs_grad(call.x);
    call.early_weight = needs_grad(call.weight);
    call.early_bias = needs_grad(call.bias);
  }
  const Path path = path_for(kLinearCrossEntropy, call);
  // The private ops decide again from this, since a traced call does not know its sizes yet.
  call.product_path = static_cast<int64_t>(forced_path(kLossProduct));
  if (path != Path::Composite && holds_data(x))
    takes_tiled_product(kLossProduct, Gemm::obstacle(call.x), Gemm::is_faster(call.x, call.weight));
  const Tensor out = run_on(path, call).out;
  return per_token ? out.view_as(target) : out;
}

const PrivateOps<HeadLoss> kHeadLossOps;
const PublicOp kLinearCrossEntropyOp(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, "
    "int ignore_index=-100, float label_smoothing=0.0, str reduction=\"mean\") -> Tensor",
    run_head_loss);

}  // namespace

void HeadLoss::autocast() {
  for (Tensor* t : {&x, &weight, &bias}) *t = to_autocast_type(*t);
}

void HeadLoss::check() const {
  const ArgumentCheck check("linear_cross_entropy", "x", x);
  check.rank("x", x, 2, "[tokens, channels]");
  check.same_or_half_type("weight", weight);
  check.rank("weight", weight, 2, "[classes, channels]");
  check.shape("weight", weight, {weight.sym_size(0), x.sym_size(1)}, "one column per channel of x");
  TORCH_CHECK(weight.sym_size(0) > 0, "linear_cross_entropy: weight has no rows; expected a class");
  if (bias.defined()) {
    check.same_or_half_type("bias", bias);
    check.shape("bias", bias, {weight.sym_size(0)}, "one value per row of weight");
  }
  check.placed("target", target);
  TORCH_CHECK(target.scalar_type() == at::kLong, "linear_cross_entropy: target has type ",
              target.scalar_type(), "; expected Long, the index of a class");
  check.shape("target", target, {x.sym_size(0)}, "one class for each row of x");
  check.probability("label_smoothing", smoothing);
  TORCH_CHECK(reduction >= 0 && reduction < std::ssize(kReductions),
              "linear_cross_entropy: unknown reduction ", reduction);
  const bool any_early = early_x || early_weight || early_bias;
  TORCH_CHECK((bias.defined() || !early_bias) && !(any_early && reduces_by(LossReduction::None)),
              "linear_cross_entropy: forward cannot make the gradients that were asked for");
}

Tensor HeadLoss::reduced(const Tensor& losses) const {
  if (reduces_by(LossReduction::None)) return losses;
  if (reduces_by(LossReduction::Sum)) return losses.sum();
  return losses.sum().div(target.ne(ignore_index).sum());
}

Tensor HeadLoss::token_scale(const Tensor& grad_out) const {
  if (!reduces_by(LossReduction::Mean)) return grad_out;
  return grad_out.div(target.ne(ignore_index).sum().clamp_min(1));
}

HeadLoss::Results HeadLoss::composite() const {
  std::ignore = checked_tokens();
  const Tensor wide_weight = weight.to(x.scalar_type());
  const int64_t rows = chunk_rows(x.size(0));
  std::vector<Tensor> losses;
  for (int64_t first = 0; first == 0 || first < x.size(0); first += rows) {
    const ComposedChunk chunk(*this, wide_weight, first, rows);
    Tensor loss = chunk.log_probabilities.gather(1, chunk.target).mul(smoothing - 1);
    if (smoothing > 0) loss = loss.sub(chunk.log_probabilities.mean(1, true), smoothing);
    losses.push_back(loss.masked_fill(chunk.ignored, 0).squeeze(1));
  }
  return {.out = reduced(at::cat(losses))};
}

HeadLoss HeadLoss::composite_backward(const Results& grad) const {
  const at::ScalarType sums = accumulator_type(x.scalar_type());
  const Tensor wide_weight = weight.to(x.scalar_type());
  const Tensor scales = token_scale(grad.out).expand(target.sizes()).unsqueeze(1);
  const auto add = [](Tensor& sum, const Tensor& term) {
    sum = sum.defined() ? sum.add(term) : term;
  };
  const int64_t rows = chunk_rows(x.size(0));
  HeadLoss grads;
  std::vector<Tensor> grad_x;
  for (int64_t first = 0; first == 0 || first < x.size(0); first += rows) {
    const ComposedChunk chunk(*this, wide_weight, first, rows);
    const Tensor at_target = scales.new_full(chunk.target.sizes(), smoothing - 1);
    const Tensor grad_logits = chunk.log_probabilities.exp()
                                   .scatter_add(1, chunk.target, at_target)
                                   .sub(smoothing / static_cast<double>(weight.size(0)))
                                   .mul(scales.slice(0, first, first + rows))
                                   .masked_fill(chunk.ignored, 0)
                                   .to(x.scalar_type());
    if (needs_grad(x)) grad_x.push_back(grad_logits.mm(wide_weight));
    if (needs_grad(weight)) add(grads.weight, grad_logits.t().mm(chunk.x).to(sums));
    if (needs_grad(bias)) add(grads.bias, grad_logits.sum(0, false, sums));
  }
  if (needs_grad(x)) grads.x = at::cat(grad_x);
  return grads;
}

/// A row has an unaligned end, and takes each thread of a block more than once.
TrialCall<HeadLoss> HeadLoss::trial() const {
  return {{}, [](TrialData& data) {
            constexpr int64_t kTokens = 5;
            constexpr int64_t kClasses = 4501;
            constexpr int64_t kChannels = 8;
            const Tensor target = data.integers(kClasses, {kTokens});
            target[1].fill_(-1);
            return HeadLoss{.x = data.input({kTokens, kChannels}),
                            .weight = data.input({kClasses, kChannels}, 0.25),
                            .bias = data.input({kClasses}),
                            .target = target,
                            .ignore_index = -1,
                            .smoothing = 0.25,
                            .reduction = static_cast<int64_t>(LossReduction::None)};
          }};
}

}  // namespace detail

at::Tensor linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options) {
  return detail::kLinearCrossEntropyOp(
      x, weight, target, detail::if_defined(options.bias), options.ignore_index,
      options.label_smoothing, detail::kReductions.at(static_cast<size_t>(options.reduction)));
}

}  // namespace hearth
