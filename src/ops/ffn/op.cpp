// The gated FFN above its kernels: the public op, its checks and its composite form.
#include <ATen/ops/linear.h>
#include <hearth/ops/ffn.hpp>

#include "ops/ffn/ffn.hpp"
#include "ops/ffn/gate.hpp"
#include "ops/gemm.hpp"
#include "ops/norm/norm.hpp"
#include "ops/product.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kGatedFfn("gated_ffn");
const OpName kFfnProduct("ffn_product", &kGatedFfn);

// In the order of the enum.
constexpr std::array<std::string_view, 3> kGemms{"auto", "vendor", "dual"};

Tensor run_ffn(const Tensor& x, const Tensor& w_gate_up, const Tensor& w_down,
               const OptionalTensor& norm_weight, bool residual, std::string_view activation,
               double eps, bool recompute, const OptionalTensor& b_gate_up,
               const OptionalTensor& b_down, std::string_view gemm) {
  Ffn call = prepared(Ffn{
      .x = x,
      .w_gate_up = w_gate_up,
      .w_down = w_down,
      .norm_weight = or_undefined(norm_weight),
      .b_gate_up = or_undefined(b_gate_up),
      .b_down = or_undefined(b_down),
      .activation = index_in(kActivations, "gated_ffn: activation", activation),
      .eps = eps,
      .saves_pre = !recompute && at::GradMode::is_enabled(),
      .dual = static_cast<FFNGemm>(index_in(kGemms, "gated_ffn: gemm", gemm)) == FFNGemm::Dual});
  TORCH_CHECK(!call.dual || is_gpu(x.device()),
              "gated_ffn: the dual GEMM is for GPUs, but x is on ", x.device());
  // If autocast rounded x, the residual is added afterwards, so that it keeps its precision.
  const bool rounded = call.x.scalar_type() != x.scalar_type();
  call.residual = residual && !rounded;
  const Path path = path_for(kGatedFfn, call);
  // The private ops decide again from this, since a traced call does not know its sizes yet.
  call.product_path = static_cast<int64_t>(forced_path(kFfnProduct));
  if (path != Path::Composite && holds_data(x))
    takes_tiled_product(kFfnProduct, Gemm::obstacle(call.x), call.own_product_is_faster());
  const Tensor out = run_on(path, call).out;
  return residual && rounded ? x.add(out) : out;
}

const PrivateOps<Ffn> kFfnOps;
const PublicOp kGatedFfnOp(
    "gated_ffn(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor? norm_weight=None, "
    "bool residual=False, str activation=\"silu\", float eps=1e-06, bool recompute=False, "
    "Tensor? b_gate_up=None, Tensor? b_down=None, str gemm=\"auto\") -> Tensor",
    run_ffn);

}  // namespace

void Ffn::autocast() {
  for (Tensor* t : {&x, &w_gate_up, &w_down, &b_gate_up, &b_down}) *t = to_autocast_type(*t);
  norm_weight = to_float(norm_weight);
}

void Ffn::check() const {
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

std::string Ffn::obstacle() const { return w_down.sym_numel() == 0 ? "the weights are empty" : ""; }

Ffn::Results Ffn::composite() const {
  const Tensor normalized = norm_weight.defined() ? norm_composite(x, norm_weight, eps) : x;
  const Tensor h = gate_composite(at::linear(normalized, w_gate_up, b_gate_up), activation);
  const Tensor out = at::linear(h, w_down, b_down);
  return {.out = residual ? out.add(x) : out};
}

/// With GELU, whose code is the longest. ReLU's kink would turn rounding into large differences.
TrialCall<Ffn> Ffn::trial() const {
  constexpr int64_t kAlignedHidden = 72;
  constexpr int64_t kUnalignedHidden = 67;
  const int64_t width = trial_width(x, w_down.size(0));
  const int64_t hidden = values_per_load(x, w_down.size(1)) > 1 ? kAlignedHidden : kUnalignedHidden;
  const bool tf32 = dual && allows_tf32();
  // A back end without the norm can still take the calls that have none.
  const bool with_norm = missing_kernels(Path::GpuKernel, x.device(), {Family::norm}).empty();
  return {{width, hidden, dual, tf32}, [width, hidden, with_norm, dual = dual](TrialData& data) {
            const double scale = 1 / std::sqrt(static_cast<double>(width));
            return Ffn{.x = data.input({kTrialRows, width}),
                       .w_gate_up = data.input({2 * hidden, width}, scale),
                       .w_down = data.input({width, hidden}, scale),
                       .norm_weight = with_norm ? data.input({width}) : Tensor(),
                       .b_gate_up = data.input({2 * hidden}),
                       .b_down = data.input({width}),
                       .residual = true,
                       .activation = static_cast<int64_t>(Activation::GELU),
                       .eps = kTrialEps,
                       .saves_pre = true,
                       .dual = dual};
          }};
}

}  // namespace detail

at::Tensor gated_ffn(const at::Tensor& x, const at::Tensor& w_gate_up, const at::Tensor& w_down,
                     const GatedFFNOptions& options) {
  using detail::if_defined;
  return detail::kGatedFfnOp(
      x, w_gate_up, w_down, if_defined(options.norm_weight), options.residual,
      detail::kActivations.at(static_cast<size_t>(options.activation)), options.eps,
      options.recompute, if_defined(options.b_gate_up), if_defined(options.b_down),
      detail::kGemms.at(static_cast<size_t>(options.gemm)));
}

}  // namespace hearth
