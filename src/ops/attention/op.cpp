// The public attention op: checks, autocast, the choice of a path, and autograd.
#include <ATen/autocast_mode.h>
#include <hearth/ops/attention.hpp>
#include <torch/library.h>

#include "ops/attention/attention.hpp"
#include "ops/attention/expanded.hpp"
#include "ops/autograd.hpp"
#include "ops/first_use.hpp"

namespace hearth {
namespace detail {

void AttentionArguments::check_against(c10::SymIntArrayRef planned) const {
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
  TORCH_CHECK(broadcasts(planned) && planned[3] == scores[3], "sparse_attention: the mask is for ",
              planned, "; expected ", c10::SymIntArrayRef(scores),
              ", where any of the first three may be 1");
  if (bias.defined()) {
    check.same_or_accumulator_type("bias", bias);
    TORCH_CHECK(broadcasts(bias.sym_sizes()), "sparse_attention: bias has shape ", bias.sym_sizes(),
                "; expected one that broadcasts to ", c10::SymIntArrayRef(scores));
  }
  check.probability("dropout_p", dropout_p);
}

MaskPlan AttentionArguments::checked_plan() const {
  const MaskPlan mask({"sparse_attention", "q", q}, plan);
  check_against({mask.batch(), mask.heads(), mask.queries(), mask.keys()});
  return mask;
}

namespace {

struct Constants {
  at::TensorList plan;
  double scale;
  double dropout_p;
  OptionalTensor seed;
  int64_t path;
};

/// Serves the composite path too, whose backward also starts again from the inputs.
class AttentionFunction : public torch::autograd::Function<AttentionFunction> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const Tensor& v, const OptionalTensor& bias,
                               const OptionalTensor& bias_source, const Constants& c) {
    static const auto op = find_op<AttentionForward>("hearth::_attention_forward");
    variable_list saved{q, k, v, bias.value_or(Tensor()), c.seed.value_or(Tensor())};
    variable_list results;
    if (c.path == static_cast<int64_t>(Path::Composite)) {
      results = {attention_composite(
                     {q, k, v, c.plan, unexpanded(saved[3]), c.scale, c.dropout_p, saved[4]}),
                 q.new_empty({0})};
    } else {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const auto [out, stats] =
          op.call(q, k, v, c.plan, bias, c.scale, c.dropout_p, c.seed, c.path);
      results = {out, stats};
      saved.insert(saved.end(), {out, stats});
    }
    context->set_materialize_grads(false);
    context->mark_non_differentiable({results[1]});
    context->save_for_backward(saved);
    context->saved_data["plan"] = c.plan;
    context->saved_data["scale"] = c.scale;
    context->saved_data["dropout_p"] = c.dropout_p;
    context->saved_data["path"] = c.path;
    context->saved_data["linked"] = bias_source.has_value();
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(kInputs);
    const variable_list saved = context->get_saved_variables();
    const std::vector<Tensor> plan = context->saved_data["plan"].toTensorVector();
    const bool linked = context->saved_data["linked"].toBool() && !at::GradMode::is_enabled();
    const Tensor source = linked ? source_if_unwatched(saved[3]) : Tensor();
    const AttentionArguments a{saved[0],
                               saved[1],
                               saved[2],
                               plan,
                               source.defined() ? source : saved[3],
                               context->saved_data["scale"].toDouble(),
                               context->saved_data["dropout_p"].toDouble(),
                               saved[4]};
    variable_list result = gradients(a, grads[0], saved, context->saved_data["path"].toInt());
    result.resize(kInputs);
    if (source.defined()) std::swap(result[3], result[4]);
    return result;
  }

 private:
  static constexpr size_t kInputs = 6;

  /// Of q, k, v and the bias.
  static variable_list gradients(const AttentionArguments& a, const Tensor& grad_out,
                                 const variable_list& saved, int64_t path) {
    static const auto op = find_op<AttentionBackward>("hearth::_attention_backward");
    if (at::GradMode::is_enabled() || path == static_cast<int64_t>(Path::Composite))
      return attention_composite_gradients(a, grad_out);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [q, k, v, bias] =
        op.call(grad_out, saved[5], saved[6], a.q, a.k, a.v, a.plan, if_defined(a.bias), a.scale,
                a.dropout_p, if_defined(a.seed), needs_grad(a.bias), path);
    return {q, k, v, needs_grad(a.bias) ? bias : Tensor()};
  }
};

std::tuple<Tensor, Tensor> with_autograd(const Tensor& q, const Tensor& k, const Tensor& v,
                                         at::TensorList plan, const OptionalTensor& bias,
                                         double scale, double dropout_p, const OptionalTensor& seed,
                                         int64_t path) {
  const variable_list results = AttentionFunction::apply(
      q, k, v, bias, link_to_source(bias), Constants{plan, scale, dropout_p, seed, path});
  return {results[0], results[1]};
}

Tensor run_on(Path path, const AttentionArguments& a) {
  static const auto op = find_op<AttentionForward>("hearth::_attention_forward");
  const auto run = [&](const auto&... arguments) {
    return path == Path::Composite ? with_autograd(arguments...) : op.call(arguments...);
  };
  return std::get<0>(run(a.q, a.k, a.v, a.plan, if_defined(a.bias), a.scale, a.dropout_p,
                         if_defined(a.seed), static_cast<int64_t>(path)));
}

/// A case for the build of the kernels that this call will run, over full, partial and empty
/// blocks, with ragged ends.
Trial trial_like(const AttentionArguments& call) {
  if (!holds_data(call.q)) return {};
  const at::ScalarType dtype = call.q.scalar_type();
  const int head_size = kernels::attention::gpu_head_size(call.q.size(3));
  const bool few = call.q.size(2) <= kernels::attention::kFewQueries;
  const bool extras = call.bias.defined() || call.dropout_p > 0;
  const bool tf32 = dtype == at::kFloat && is_gpu(call.q.device()) && allows_tf32();
  int variant = head_size;
  for (const bool flag : {few, extras, tf32}) variant = 2 * variant + int{flag};
  return {variant, [=](Path path, c10::Device device) {
            // Few queries get enough keys for the kernel to split them.
            const int64_t queries = few ? 3 : 66;
            const int64_t keys = few ? 643 : 131;
            const int64_t width = head_size - 8;
            const Rule window = window_rule(few ? 560 : 90, 3, Alignment::BottomRight);
            const auto plan = plan_on_host(*window, queries, keys, device);
            TrialData data(path, device, dtype);
            // TF32 holds float16's values exactly. That leaves the rounding of the weights, which
            // is well inside float32's tolerance.
            const auto operand = [&](int64_t heads, int64_t length) {
              const Tensor values = data.input({1, heads, length, width});
              return tf32 ? values.to(at::kHalf).to(at::kFloat) : values;
            };
            AttentionArguments a{
                operand(2, queries), operand(1, keys), operand(1, keys), plan, Tensor(), 0.1};
            if (extras) {
              a.bias = data.input({queries, keys});
              a.dropout_p = 0.25;
              a.seed = data.seed();
            }
            return data.results({run_on(path, a)});
          }};
}

void cast_for_autocast(AttentionArguments& a) {
  for (Tensor* t : {&a.q, &a.k, &a.v}) *t = to_autocast_type(*t);
  if (!a.bias.defined() || a.bias.scalar_type() == a.q.scalar_type()) return;
  const Tensor narrow = unexpanded_if_constant(a.bias);
  const Tensor cast = to_float(narrow);
  if (!cast.is_same(narrow)) a.bias = cast.expand_symint(a.bias.sym_sizes());
}

double default_scale(int64_t width) {
  return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(width, 1)));
}

template <bool Autocast>
Tensor public_op(const Tensor& q, const Tensor& k, const Tensor& v, at::TensorList plan_tensors,
                 const OptionalTensor& bias, std::optional<double> scale, double dropout_p) {
  AttentionArguments a{q, k, v, plan_tensors, bias.value_or(Tensor()), 1, dropout_p};
  if constexpr (Autocast) cast_for_autocast(a);
  const NoAutocast no_autocast;
  const MaskPlan plan = a.checked_plan();
  a.bias = unexpanded_if_constant(a.bias);
  const int64_t width = q.sym_size(3).guard_int(__FILE__, __LINE__);
  a.scale = scale.value_or(default_scale(width));
  if (libtorch_may_take(a.q)) {
    const MaskSource mask{.band = holds_data(q) ? plan.band(q.size(2)) : std::nullopt,
                          .plan = [tensors = plan_tensors.vec()] { return tensors; }};
    if (Tensor out = attention_in_libtorch(a, mask); out.defined()) return out;
  }
  constexpr int kWidest = kernels::attention::kMaxGpuHeadSize;
  const bool too_wide = is_gpu(q.device()) && width > kWidest;
  const Path path =
      choose_path("sparse_attention", a.q, trial_like(a),
                  too_wide ? c10::str("the gpu kernel takes head sizes up to ", kWidest) : "");
  a.seed = draw_seed(dropout_p, q).value_or(Tensor());
  return run_on(path, a);
}

/// Hands a call to LibTorch before its mask is planned. Undefined if the call stays with Hearth.
Tensor without_plan(AttentionArguments a, const AttentionMask& mask) {
  // A trace must hold the op, and not this call's route.
  if (!holds_data(a.q) || at::tracer::impl::is_dispatch_enabled()) return {};
  const c10::DeviceType type = a.q.device().type();
  if (at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type))
    cast_for_autocast(a);
  if (!libtorch_may_take(a.q)) return {};
  const NoAutocast no_autocast;
  const MaskRule& rule = MaskAccess::rule(mask);
  const int64_t queries = a.q.size(2);
  const int64_t keys = a.k.size(2);
  check_lengths(rule, queries, keys);
  a.check_against({rule.batch, rule.heads, queries, keys});
  a.bias = unexpanded_if_constant(a.bias);
  return attention_in_libtorch(a, {rule.band(queries, keys), &rule, [=, device = a.q.device()] {
                                     return mask.plan(queries, keys, device);
                                   }});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor[] plan, Tensor? bias=None, "
      "float? scale=None, float dropout_p=0.0) -> Tensor",
      &public_op<false>, {at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : kAutocastKeys)
    m.impl("sparse_attention", torch::dispatch(key, &public_op<true>));
  m.impl("_attention_forward",
         torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(with_autograd)));
}

}  // namespace detail

at::Tensor sparse_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const AttentionMask& mask, const AttentionOptions& options) {
  static const auto op =
      detail::find_op<decltype(detail::public_op<false>)>("hearth::sparse_attention");
  const detail::ArgumentCheck check("sparse_attention", "q", q);
  check.rank("q", q, 4, "[batch, heads, queries, head size]");
  check.placed("k", k);
  check.rank("k", k, 4, "[batch, key heads, keys, head size]");
  const double scale = options.scale.value_or(detail::default_scale(q.size(3)));
  at::Tensor out =
      detail::without_plan({q, k, v, {}, options.bias, scale, options.dropout_p}, mask);
  if (out.defined()) return out;
  return op.call(q, k, v, mask.plan(q.size(2), k.size(2), q.device()),
                 detail::if_defined(options.bias), options.scale, options.dropout_p);
}

}  // namespace hearth
