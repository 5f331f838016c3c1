// Attention above its kernels: the public op, its checks, and the hand-over to LibTorch.
#include <hearth/ops/attention.hpp>

#include "ops/attention/attention.hpp"
#include "ops/attention/encoded_mask.hpp"
#include "ops/attention/expanded.hpp"

namespace hearth {
namespace detail {

const OpName kSparseAttention("sparse_attention");

Attention Attention::planned() const {
  if (mask_steps.empty()) return *this;
  TORCH_CHECK(holds_data(q),
              "sparse_attention: the composite path reads the mask, so it cannot be compiled");
  Attention call = *this;
  call.plan =
      decode_mask(C10_AS_INTARRAYREF_SLOW(mask_steps), plan).plan(q.size(2), k.size(2), q.device());
  call.mask_steps.clear();
  call.check();
  return call;
}

void Attention::autocast() {
  for (Tensor* t : {&q, &k, &v}) *t = to_autocast_type(*t);
  if (!bias.defined() || bias.scalar_type() == q.scalar_type()) return;
  // Casting an expanded bias would write out all its copies.
  const Tensor narrow = unexpanded_if_constant(bias);
  const Tensor cast = to_float(narrow);
  if (!cast.is_same(narrow)) bias = cast.expand_symint(bias.sym_sizes());
}

void Attention::check_against(c10::SymIntArrayRef mask_sizes) const {
  const ArgumentCheck check("sparse_attention", "q", q);
  check.rank("q", q, 4, "[batch, heads, queries, head size]");
  check.same_type("k", k);
  check.same_type("v", v);
  check.rank("k", k, 4, "[batch, key heads, keys, head size]");
  check.shape("k", k, {q.sym_size(0), k.sym_size(1), k.sym_size(2), q.sym_size(3)},
              "with q's batch and head size");
  check.shape("v", v, k.sym_sizes(), "like k");
  TORCH_CHECK(
      k.sym_size(1) == q.sym_size(1) || (k.sym_size(1) > 0 && q.sym_size(1) % k.sym_size(1) == 0),
      "sparse_attention: k has ", k.sym_size(1), " heads; expected a divisor of q's ",
      q.sym_size(1));
  const std::array scores{q.sym_size(0), q.sym_size(1), q.sym_size(2), k.sym_size(2)};
  const auto broadcasts = [&](c10::SymIntArrayRef sizes) {
    return sizes.size() <= 4 &&
           std::equal(sizes.rbegin(), sizes.rend(), scores.rbegin(),
                      [](const c10::SymInt& a, const c10::SymInt& b) { return a == b || a == 1; });
  };
  TORCH_CHECK(broadcasts(mask_sizes) && mask_sizes.back() == scores.back(),
              "sparse_attention: the mask is for ", mask_sizes, "; expected ",
              c10::SymIntArrayRef(scores), ", where any of the first three may be 1");
  if (bias.defined()) {
    check.same_or_accumulator_type("bias", bias);
    TORCH_CHECK(broadcasts(bias.sym_sizes()), "sparse_attention: bias has shape ", bias.sym_sizes(),
                "; expected one that broadcasts to ", c10::SymIntArrayRef(scores));
  }
  check.probability("dropout_p", dropout_p);
}

void Attention::check() const {
  if (!mask_steps.empty()) return check_against({1, 1, 1, k.dim() == 4 ? k.sym_size(2) : 0});
  const MaskPlan sizes = mask();
  check_against({sizes.batch(), sizes.heads(), sizes.queries(), sizes.keys()});
}

std::string Attention::obstacle() const {
  constexpr int kWidest = kernels::attention::kMaxGpuHeadSize;
  if (is_gpu(q.device()) && q.sym_size(3) > kWidest)
    return c10::str("the gpu kernel takes head sizes up to ", kWidest);
  return {};
}

Attention::Results Attention::composite() const {
  Attention narrow = planned();
  narrow.bias = unexpanded(bias);
  return {.out = attention_composite(narrow)};
}

Attention Attention::composite_backward(const Results& grad) const {
  const std::vector<Tensor> grads = attention_composite_gradients(planned(), grad.out);
  return {.q = grads[0], .k = grads[1], .v = grads[2], .bias = grads[3]};
}

/// Where it can, this gives an expanded bias's gradient straight to what it was expanded from.
Attention Attention::route_gradients(const Results& /*grad*/,
                                     UsualBackward<Attention> usual) const {
  const bool linked = needs_grad(bias_source) && !at::GradMode::is_enabled();
  const Tensor source = linked ? source_if_unwatched(bias) : Tensor();
  Attention call = *this;
  call.bias_source = Tensor();
  if (!source.defined()) return usual(call);
  call.bias = source;
  Attention grads = usual(call);
  std::swap(grads.bias, grads.bias_source);
  return grads;
}

/// Its window has full, partial and empty blocks, and its lengths end inside a block.
TrialCall<Attention> Attention::trial() const {
  const int head_size = kernels::attention::gpu_head_size(q.size(3));
  const bool few_queries = q.size(2) <= kernels::attention::kFewQueries;
  const bool extras = bias.defined() || dropout_p > 0;
  const bool tf32 = q.scalar_type() == at::kFloat && allows_tf32();
  return {{head_size, few_queries, extras, tf32}, [=](TrialData& data) {
            // Few queries get enough keys for the kernel to split them.
            const int64_t queries = few_queries ? 3 : 66;
            const int64_t keys = few_queries ? 643 : 131;
            const int64_t width = head_size - 8;
            const Rule window = window_rule(few_queries ? 560 : 90, 3, Alignment::BottomRight);
            // TF32 holds float16's values exactly. That leaves the rounding of the weights, which
            // is well inside float32's tolerance.
            const auto operand = [&](int64_t heads, int64_t length) {
              const Tensor values = data.input({1, heads, length, width});
              return tf32 ? values.to(at::kHalf).to(at::kFloat) : values;
            };
            Attention call{.q = operand(2, queries),
                           .k = operand(1, keys),
                           .v = operand(1, keys),
                           .plan = plan_on_host(*window, queries, keys, data.device()),
                           .scale = 0.1};
            if (extras) {
              call.bias = data.input({queries, keys});
              call.dropout_p = 0.25;
              call.seed = data.seed();
            }
            return call;
          }};
}

namespace {

double default_scale(int64_t width) {
  return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(width, 1)));
}

Tensor run_attention(Attention given, std::optional<double> scale) {
  Attention call = prepared(std::move(given));
  const NoAutocast no_autocast;
  call.bias = unexpanded_if_constant(call.bias);
  call.scale = scale.value_or(default_scale(call.q.sym_size(3).guard_int(__FILE__, __LINE__)));
  if (call.mask_steps.empty() && libtorch_may_take(call.q)) {
    const MaskSource mask{
        .band = holds_data(call.q) ? call.mask().band(call.q.size(2)) : std::nullopt,
        .plan = [tensors = call.plan] { return tensors; }};
    if (Tensor out = attention_in_libtorch(call, mask); out.defined()) return out;
  }
  call.seed = draw_seed(call.dropout_p, call.q);
  call.bias_source = link_to_source(call.bias);
  return run_on(path_for(kSparseAttention, call), call).out;
}

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, at::TensorList plan,
              const OptionalTensor& bias, std::optional<double> scale, double dropout_p) {
  return run_attention({.q = q,
                        .k = k,
                        .v = v,
                        .plan = plan.vec(),
                        .bias = or_undefined(bias),
                        .dropout_p = dropout_p},
                       scale);
}

Tensor attend_with_encoded_mask(const Tensor& q, const Tensor& k, const Tensor& v,
                                c10::SymIntArrayRef mask_steps, at::TensorList mask_tensors,
                                const OptionalTensor& bias, std::optional<double> scale,
                                double dropout_p) {
  if (!is_traced(q)) {
    return sparse_attention(q, k, v, decode_mask(C10_AS_INTARRAYREF_SLOW(mask_steps), mask_tensors),
                            {or_undefined(bias), scale, dropout_p});
  }
  return run_attention({.q = q,
                        .k = k,
                        .v = v,
                        .plan = mask_tensors.vec(),
                        .bias = or_undefined(bias),
                        .dropout_p = dropout_p,
                        .mask_steps = mask_steps.vec()},
                       scale);
}

/// Hands a call to LibTorch before its mask is planned. Undefined if the call stays with Hearth.
Tensor without_plan(Attention call, const AttentionMask& mask) {
  // A trace must hold the op, and not this call's route.
  if (!holds_data(call.q) || at::tracer::impl::is_dispatch_enabled()) return {};
  if (is_autocast_on(call.q.device())) call.autocast();
  if (!libtorch_may_take(call.q)) return {};
  const NoAutocast no_autocast;
  const MaskRule& rule = MaskAccess::rule(mask);
  const int64_t queries = call.q.size(2);
  const int64_t keys = call.k.size(2);
  check_lengths(rule, queries, keys);
  call.check_against({rule.batch, rule.heads, queries, keys});
  call.bias = unexpanded_if_constant(call.bias);
  return attention_in_libtorch(
      call, {rule.band(queries, keys), &rule,
             [=, device = call.q.device()] { return mask.plan(queries, keys, device); }});
}

const PrivateOps<Attention> kAttentionOps;
const PublicOp kSparseAttentionOp(
    "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor[] plan, Tensor? bias=None, "
    "float? scale=None, float dropout_p=0.0) -> Tensor",
    attend, {at::Tag::nondeterministic_seeded});
const PublicOp kMaskedAttentionOp(
    "_masked_attention(Tensor q, Tensor k, Tensor v, SymInt[] mask_steps, Tensor[] mask_tensors, "
    "Tensor? bias, float? scale, float dropout_p) -> Tensor",
    attend_with_encoded_mask, {at::Tag::nondeterministic_seeded});

}  // namespace
}  // namespace detail

at::Tensor sparse_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const AttentionMask& mask, const AttentionOptions& options) {
  const detail::ArgumentCheck check("sparse_attention", "q", q);
  check.rank("q", q, 4, "[batch, heads, queries, head size]");
  check.placed("k", k);
  check.rank("k", k, 4, "[batch, key heads, keys, head size]");
  const double scale = options.scale.value_or(detail::default_scale(q.size(3)));
  at::Tensor out =
      detail::without_plan({q, k, v, {}, options.bias, scale, options.dropout_p}, mask);
  if (out.defined()) return out;
  return detail::kSparseAttentionOp(q, k, v, mask.plan(q.size(2), k.size(2), q.device()),
                                    detail::if_defined(options.bias), options.scale,
                                    options.dropout_p);
}

}  // namespace hearth
