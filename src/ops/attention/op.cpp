// The public attention op: checks, autocast, the choice of a path, and autograd.
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <hearth/ops/attention.hpp>
#include <torch/library.h>

#include "ops/attention/attention.hpp"
#include "ops/autograd.hpp"
#include "ops/first_use.hpp"

namespace hearth {
namespace detail {

MaskPlan AttentionArguments::checked_plan() const {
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
  const MaskPlan mask(check, plan);
  const std::array planned{mask.batch(), mask.heads(), mask.queries(), mask.keys()};
  TORCH_CHECK(broadcasts(planned) && planned[3] == scores[3], "sparse_attention: the mask is for ",
              c10::SymIntArrayRef(planned), "; expected ", c10::SymIntArrayRef(scores),
              ", where any of the first three may be 1");
  if (bias.defined()) {
    check.same_or_sum_type("bias", bias);
    TORCH_CHECK(broadcasts(bias.sym_sizes()), "sparse_attention: bias has shape ", bias.sym_sizes(),
                "; expected one that broadcasts to ", c10::SymIntArrayRef(scores));
  }
  check.probability("dropout_p", dropout_p);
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
                               const Tensor& v, const OptionalTensor& bias, const Constants& c) {
    static const auto op = find_op<AttentionForward>("hearth::_attention_forward");
    variable_list saved{q, k, v, bias.value_or(Tensor()), c.seed.value_or(Tensor())};
    variable_list results;
    if (c.path == static_cast<int64_t>(Path::Composite)) {
      results = {attention_composite({q, k, v, c.plan, saved[3], c.scale, c.dropout_p, saved[4]}),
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
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_op<AttentionBackward>("hearth::_attention_backward");
    if (!grads[0].defined()) return variable_list(5);
    const variable_list saved = context->get_saved_variables();
    const std::vector<Tensor> plan = context->saved_data["plan"].toTensorVector();
    const int64_t path = context->saved_data["path"].toInt();
    const AttentionArguments a{saved[0],
                               saved[1],
                               saved[2],
                               plan,
                               saved[3],
                               context->saved_data["scale"].toDouble(),
                               context->saved_data["dropout_p"].toDouble(),
                               saved[4]};
    if (at::GradMode::is_enabled() || path == static_cast<int64_t>(Path::Composite)) {
      variable_list result = attention_composite_gradients(a, grads[0]);
      result.emplace_back();  // for the constants
      return result;
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [q, k, v, bias] =
        op.call(grads[0], saved[5], saved[6], a.q, a.k, a.v, a.plan, if_defined(a.bias), a.scale,
                a.dropout_p, if_defined(a.seed), needs_grad(a.bias), path);
    return {q, k, v, needs_grad(a.bias) ? bias : Tensor(), Tensor()};
  }
};

std::tuple<Tensor, Tensor> with_autograd(const Tensor& q, const Tensor& k, const Tensor& v,
                                         at::TensorList plan, const OptionalTensor& bias,
                                         double scale, double dropout_p, const OptionalTensor& seed,
                                         int64_t path) {
  const variable_list results =
      AttentionFunction::apply(q, k, v, bias, Constants{plan, scale, dropout_p, seed, path});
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

/// Every feature at once, over full, partial and empty blocks, with ragged ends.
Trial trial_like(const Tensor& q) {
  if (!holds_data(q)) return {};
  constexpr int kWidest = kernels::attention::kMaxGpuHeadSize;
  const int64_t width = (q.size(3) <= kWidest / 2 ? kWidest / 2 : kWidest) - 8;
  return {static_cast<int>(width), [width, dtype = q.scalar_type()](Path path, c10::Device device) {
            constexpr int64_t kQueries = 66;
            constexpr int64_t kKeys = 131;
            TrialData data(path, device, dtype);
            const auto plan =
                plan_mask(*window_rule(90, 3, Alignment::BottomRight), kQueries, kKeys, device);
            return data.results(
                {run_on(path, {data.input({1, 2, kQueries, width}),
                               data.input({1, 1, kKeys, width}), data.input({1, 1, kKeys, width}),
                               plan, data.input({kQueries, kKeys}), 0.1, 0.25, data.seed()})});
          }};
}

/// Under any other mask, or with dropout on the CPU, LibTorch's attention does all L x L entries.
bool sdpa_can_take(const AttentionArguments& a, const MaskPlan& plan) {
  if (plan.is(MaskKind::General) || a.bias.defined() || a.dropout_p > 0 || !holds_data(a.q) ||
      a.q.numel() == 0 || a.k.numel() == 0) {
    return false;
  }
  // Its kernels scale after masking with -inf, and on a GPU they load 16 bytes without checking.
  if ((!a.q.is_cpu() && !a.q.is_cuda()) || a.scale <= 0) return false;
  for (const Tensor& t : {a.q, a.k, a.v}) {
    const auto strides =
        static_cast<uintptr_t>((t.stride(0) | t.stride(1) | t.stride(2)) * t.element_size());
    if (t.is_cuda() && (reinterpret_cast<uintptr_t>(t.const_data_ptr()) | strides) % 16 != 0)
      return false;
  }
  const auto backend = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(a.q, a.k, a.v, std::nullopt, 0, plan.is(MaskKind::CausalTopLeft),
                            a.scale, a.q.size(1) != a.k.size(1)));
  return backend != at::SDPBackend::math && backend != at::SDPBackend::error;
}

template <bool Autocast>
Tensor public_op(const Tensor& q, const Tensor& k, const Tensor& v, at::TensorList plan_tensors,
                 const OptionalTensor& bias, std::optional<double> scale, double dropout_p) {
  AttentionArguments a{q, k, v, plan_tensors, bias.value_or(Tensor()), 1, dropout_p};
  if constexpr (Autocast) {
    for (Tensor* t : {&a.q, &a.k, &a.v}) *t = to_autocast_type(*t);
    a.bias = to_float(a.bias);
  }
  const NoAutocast no_autocast;
  const MaskPlan plan = a.checked_plan();
  const int64_t width = q.sym_size(3).guard_int(__FILE__, __LINE__);
  a.scale = scale.value_or(1 / std::sqrt(static_cast<double>(std::max<int64_t>(width, 1))));
  const bool sdpa_is_faster =
      q.is_cuda() || (!is_gpu(q.device()) && cpu_has_matrix_units(a.q.scalar_type()));
  if (hand_over(
          "sparse_attention", "scaled_dot_product_attention",
          [&] { return sdpa_can_take(a, plan); }, sdpa_is_faster)) {
    return at::scaled_dot_product_attention(a.q, a.k, a.v, std::nullopt, 0,
                                            plan.is(MaskKind::CausalTopLeft), a.scale,
                                            a.q.size(1) != a.k.size(1));
  }
  const bool too_wide = is_gpu(q.device()) && width > kernels::attention::kMaxGpuHeadSize;
  const Path path = choose_path("sparse_attention", a.q, trial_like(a.q),
                                too_wide ? "the gpu kernel takes head sizes up to 128" : "");
  a.seed = draw_seed(dropout_p, q).value_or(Tensor());
  return run_on(path, a);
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
  return op.call(q, k, v, mask.plan(q.size(2), k.size(2), q.device()),
                 detail::if_defined(options.bias), options.scale, options.dropout_p);
}

}  // namespace hearth
