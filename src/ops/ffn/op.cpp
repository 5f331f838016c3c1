// The public FFN op: checks, autocast, the choice of a path, the composite path and autograd.
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <hearth/ops/ffn.hpp>
#include <torch/library.h>

#include "ops/autograd.hpp"
#include "ops/ffn/ffn.hpp"
#include "ops/first_use.hpp"

namespace hearth {
namespace detail {
namespace {

// In the order of the enums.
constexpr std::array<std::string_view, 4> kActivations{"silu", "gelu", "gelu_tanh", "relu"};
constexpr std::array<std::string_view, 3> kGemms{"auto", "vendor", "dual"};

template <size_t N>
int64_t index_in(const std::array<std::string_view, N>& names, const char* what,
                 std::string_view name) {
  const auto found = std::ranges::find(names, name);
  TORCH_CHECK(found != names.end(), "gated_ffn: ", what, " is \"", name, "\"; expected one of ",
              c10::Join(", ", names));
  return found - names.begin();
}

Tensor activated(const Tensor& gate, int64_t activation) {
  switch (static_cast<Activation>(activation)) {
    case Activation::GELU: return at::gelu(gate);
    case Activation::GELUTanh: return at::gelu(gate, "tanh");
    case Activation::ReLU: return gate.relu();
    default: return at::silu(gate);
  }
}

Tensor composite(const FfnArguments& a) {
  const NoAutocast no_autocast;
  const Tensor n = a.norm_weight.defined() ? norm_composite(a.x, a.norm_weight, a.eps) : a.x;
  const c10::SymInt hidden = a.w_down.sym_size(1);
  const auto pre =
      at::linear(n, a.w_gate_up, a.b_gate_up).split_with_sizes_symint({hidden, hidden}, -1);
  const Tensor out = at::linear(activated(pre[0], a.activation).mul(pre[1]), a.w_down, a.b_down);
  return a.residual ? out.add(a.x) : out;
}

struct Constants {
  bool residual;
  int64_t activation;
  double eps;
  bool save;
  bool dual;
  int64_t path;
};

class FfnFunction : public torch::autograd::Function<FfnFunction> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& w_gate_up,
                               const Tensor& w_down, const OptionalTensor& norm_weight,
                               const OptionalTensor& b_gate_up, const OptionalTensor& b_down,
                               const Constants& c) {
    static const auto op = find_op<FfnForward>("hearth::_ffn_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [out, pre] = op.call(x, w_gate_up, w_down, norm_weight, b_gate_up, b_down,
                                    c.residual, c.activation, c.eps, c.save, c.dual, c.path);
    context->set_materialize_grads(false);
    context->mark_non_differentiable({pre});
    context->save_for_backward({x, w_gate_up, w_down, norm_weight.value_or(Tensor()),
                                b_gate_up.value_or(Tensor()), b_down.value_or(Tensor()),
                                c.save ? pre : Tensor()});
    context->saved_data["constants"] = std::tuple(c.residual, c.activation, c.eps, c.path);
    return {out, pre};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_op<FfnBackward>("hearth::_ffn_backward");
    constexpr int kTensors = 6;
    if (!grads[0].defined()) return variable_list(kTensors + 1);
    const variable_list saved = context->get_saved_variables();
    const auto constants =
        context->saved_data["constants"].to<std::tuple<bool, int64_t, double, int64_t>>();
    const bool residual = std::get<0>(constants);
    const int64_t activation = std::get<1>(constants);
    const double eps = std::get<2>(constants);
    variable_list result;
    if (at::GradMode::is_enabled()) {
      result = differentiable_gradients(
          {saved.begin(), saved.begin() + kTensors}, grads, [&](const variable_list& in) {
            return variable_list{
                composite({in[0], in[1], in[2], in[3], in[4], in[5], residual, activation, eps})};
          });
    } else {
      c10::List<bool> wanted;
      for (int i = 0; i < kTensors; ++i) wanted.push_back(needs_grad(saved[i]));
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      result = op.call(grads[0], if_defined(saved[kTensors]), saved[0], saved[1], saved[2],
                       if_defined(saved[3]), if_defined(saved[4]), residual, activation, eps,
                       wanted, std::get<3>(constants));
      for (int i = 0; i < kTensors; ++i) result[i] = wanted.get(i) ? result[i] : Tensor();
    }
    result.emplace_back();  // for the constants
    return result;
  }
};

std::tuple<Tensor, Tensor> with_autograd(const Tensor& x, const Tensor& w_gate_up,
                                         const Tensor& w_down, const OptionalTensor& norm_weight,
                                         const OptionalTensor& b_gate_up,
                                         const OptionalTensor& b_down, bool residual,
                                         int64_t activation, double eps, bool save, bool dual,
                                         int64_t path) {
  const variable_list results =
      FfnFunction::apply(x, w_gate_up, w_down, norm_weight, b_gate_up, b_down,
                         Constants{residual, activation, eps, save, dual, path});
  return {results[0], results[1]};
}

Tensor run_on(Path path, const FfnArguments& a, bool recompute, bool dual) {
  static const auto op = find_op<FfnForward>("hearth::_ffn_forward");
  if (path == Path::Composite) return composite(a);
  return std::get<0>(op.call(a.x, a.w_gate_up, a.w_down, if_defined(a.norm_weight),
                             if_defined(a.b_gate_up), if_defined(a.b_down), a.residual,
                             a.activation, a.eps, !recompute && at::GradMode::is_enabled(), dual,
                             static_cast<int64_t>(path)));
}

/// With GELU, whose code is the longest. ReLU's kink would turn rounding into large differences.
Trial trial_like(const FfnArguments& a, bool dual) {
  if (!holds_data(a.x)) return {};
  const int64_t width = trial_width(a.x, a.w_down.size(0));
  const int64_t hidden = a.w_down.size(1) * a.x.element_size() % 16 == 0 ? 72 : 67;
  const int product = dual ? 1 + int{allows_tf32()} : 0;
  return {static_cast<int>((width * 100 + hidden) * 3 + product),
          [=, dtype = a.x.scalar_type()](Path path, c10::Device device) {
            TrialData data(path, device, dtype);
            const double scale = 1 / std::sqrt(static_cast<double>(width));
            const FfnArguments tiny{data.input({35, width}),
                                    data.input({2 * hidden, width}, scale),
                                    data.input({width, hidden}, scale),
                                    data.input({width}),
                                    data.input({2 * hidden}),
                                    data.input({width}),
                                    true,
                                    static_cast<int64_t>(Activation::GELU),
                                    0.5};
            return data.results({run_on(path, tiny, /*recompute=*/false, dual)});
          }};
}

template <bool Autocast>
Tensor public_op(const Tensor& x, const Tensor& w_gate_up, const Tensor& w_down,
                 const OptionalTensor& norm_weight, bool residual, std::string_view activation,
                 double eps, bool recompute, const OptionalTensor& b_gate_up,
                 const OptionalTensor& b_down, std::string_view gemm) {
  FfnArguments a{x,
                 w_gate_up,
                 w_down,
                 norm_weight.value_or(Tensor()),
                 b_gate_up.value_or(Tensor()),
                 b_down.value_or(Tensor()),
                 residual,
                 index_in(kActivations, "activation", activation),
                 eps};
  if constexpr (Autocast) {
    for (Tensor* t : {&a.x, &a.w_gate_up, &a.w_down, &a.b_gate_up, &a.b_down})
      *t = to_autocast_type(*t);
    a.norm_weight = to_float(a.norm_weight);
  }
  const NoAutocast no_autocast;
  a.check();
  a.residual = residual && a.x.scalar_type() == x.scalar_type();
  const bool dual = static_cast<FFNGemm>(index_in(kGemms, "gemm", gemm)) == FFNGemm::Dual;
  TORCH_CHECK(!dual || is_gpu(x.device()), "gated_ffn: the dual product is for GPUs, but x is on ",
              x.device());
  const Path path = choose_path("gated_ffn", a.x, trial_like(a, dual),
                                a.w_down.sym_numel() == 0 ? "the weights are empty" : "");
  const Tensor out = run_on(path, a, recompute, dual);
  return residual && !a.residual ? x.add(out) : out;
}

}  // namespace

void FfnArguments::check() const {
  const ArgumentCheck check("gated_ffn", "x", x);
  TORCH_CHECK(x.dim() >= 1, "gated_ffn: x has no dimensions; expected [..., channels]");
  check.same_type("w_down", w_down);
  check.rank("w_down", w_down, 2, "[channels, hidden]");
  const c10::SymInt channels = x.sym_size(-1);
  const c10::SymInt hidden = w_down.sym_size(1);
  check.shape("w_down", w_down, {channels, hidden}, "one row per channel of x");
  check.same_type("w_gate_up", w_gate_up);
  check.shape("w_gate_up", w_gate_up, {hidden * 2, channels},
              "the gate's rows and then the up rows");
  if (norm_weight.defined()) check_norm(check, "norm_weight", x, norm_weight, eps);
  for (const auto& [name, bias, size] :
       {std::tuple{"b_gate_up", b_gate_up, hidden * 2}, {"b_down", b_down, channels}}) {
    if (!bias.defined()) continue;
    check.same_type(name, bias);
    check.shape(name, bias, {size}, "one value per row of its weight");
  }
  TORCH_CHECK(activation >= 0 && activation < std::ssize(kActivations),
              "gated_ffn: unknown activation ", activation);
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "gated_ffn(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor? norm_weight=None, "
      "bool residual=False, str activation=\"silu\", float eps=1e-06, bool recompute=False, "
      "Tensor? b_gate_up=None, Tensor? b_down=None, str gemm=\"auto\") -> Tensor",
      &public_op<false>);
  for (const c10::DispatchKey key : kAutocastKeys)
    m.impl("gated_ffn", torch::dispatch(key, &public_op<true>));
  m.impl("_ffn_forward", torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(with_autograd)));
}

}  // namespace detail

at::Tensor gated_ffn(const at::Tensor& x, const at::Tensor& w_gate_up, const at::Tensor& w_down,
                     const GatedFFNOptions& options) {
  using detail::if_defined;
  static const auto op = detail::find_op<decltype(detail::public_op<false>)>("hearth::gated_ffn");
  return op.call(x, w_gate_up, w_down, if_defined(options.norm_weight), options.residual,
                 detail::kActivations.at(static_cast<size_t>(options.activation)), options.eps,
                 options.recompute, if_defined(options.b_gate_up), if_defined(options.b_down),
                 detail::kGemms.at(static_cast<size_t>(options.gemm)));
}

}  // namespace hearth
