// Hands a call to one of LibTorch's fused kernels, where route.cpp says so.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>

#include "ops/attention/attention.hpp"
#include "ops/attention/route.hpp"
#include "ops/autograd.hpp"
#include "ops/cpu_kernels.hpp"

namespace hearth::detail {
namespace {

std::atomic<std::optional<Platform>> emulated_platform;

Platform platform_of(const Tensor& q) {
  if (q.is_cuda()) return at::Context::hasROCM() ? Platform::Rocm : Platform::Cuda;
  if (const std::optional<Platform> emulated = emulated_platform) return *emulated;
  return !is_gpu(q.device()) && cpu_has_matrix_units(q.scalar_type()) ? Platform::CpuWithMatrixUnits
                                                                      : Platform::Cpu;
}

bool is_gpu_platform(Platform platform) {
  return platform == Platform::Cuda || platform == Platform::Rocm;
}

/// What LibTorch's kernels need, and `_fused_sdp_choice` does not check.
bool suits_libtorch(const Attention& a) {
  constexpr int64_t kMaxGridSide = 65535;
  constexpr uintptr_t kLoadBytes = 16;
  if (!holds_data(a.q) || (!a.q.is_cpu() && !a.q.is_cuda())) return false;
  // They scale after masking with -inf.
  if (a.q.numel() == 0 || a.k.numel() == 0 || !(a.scale > 0)) return false;
  const auto is_aligned = [](const Tensor& t) {
    const auto strides =
        static_cast<uintptr_t>((t.stride(0) | t.stride(1) | t.stride(2)) * t.element_size());
    return (reinterpret_cast<uintptr_t>(t.const_data_ptr()) | strides) % kLoadBytes == 0;
  };
  return a.q.is_cpu() || (std::max(a.q.size(0), a.q.size(1)) <= kMaxGridSide && is_aligned(a.q) &&
                          is_aligned(a.k) && is_aligned(a.v));
}

/// The part of a call in which each query sees a key, and each key is seen. LibTorch's kernels
/// differ on queries without keys, so they never get one.
struct Trimmed {
  Span queries;
  Span keys;
  MaskForm form = MaskForm::General;
  std::optional<int64_t> left = {};  ///< Of the window, from the bottom right. No value, no bound.
  std::optional<int64_t> right = {};
};

Trimmed trim(const std::optional<Band>& band, int64_t queries, int64_t keys) {
  const Trimmed whole{{0, queries - 1}, {0, keys - 1}};
  if (!band) return whole;
  Trimmed part{{std::max<int64_t>(-band->high, 0), std::min(keys - 1 - band->low, queries - 1)},
               {std::max<int64_t>(band->low, 0), std::min(queries - 1 + band->high, keys - 1)}};
  if (part.queries.size() <= 0 || part.keys.size() <= 0) return whole;
  // The key that the first query is aligned with, counted from that query.
  const int64_t diagonal = part.keys.last - part.queries.last;
  if (part.queries.last + band->low > part.keys.first) part.left = diagonal - band->low;
  if (part.queries.first + band->high < part.keys.last) part.right = band->high - diagonal;
  if (!part.left && !part.right) {
    part.form = MaskForm::Dense;
  } else if (!part.left && part.queries.first + band->high == part.keys.first) {
    part.form = MaskForm::CausalTopLeft;
  } else if (!part.left && part.right == 0) {
    part.form = MaskForm::CausalBottomRight;
  } else if (part.queries.size() <= part.keys.size()) {
    part.form = MaskForm::Window;  // With more queries, the flash kernel drops a far right bound.
  } else {
    return whole;
  }
  return part;
}

Tensor rows_in(const Tensor& t, Span rows) {
  return rows.size() == t.size(2) ? t : t.narrow(2, rows.first, rows.size());
}

Attention trimmed(Attention a, const Trimmed& part) {
  a.q = rows_in(a.q, part.queries);
  a.k = rows_in(a.k, part.keys);
  a.v = rows_in(a.v, part.keys);
  return a;
}

/// Keeps warnings from the user.
struct WarningCatcher : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override { warned = true; }
  bool warned = false;
};

bool is_grouped(const Attention& a) { return a.q.size(1) != a.k.size(1); }

/// Where the user has turned off the math back end, LibTorch warns and throws if no other fits.
at::SDPBackend ask_sdpa(const Attention& a, const OptionalTensor& keep, bool causal) {
  const auto ask = [&] {
    return static_cast<at::SDPBackend>(
        at::_fused_sdp_choice(a.q, a.k, a.v, keep, a.dropout_p, causal, a.scale, is_grouped(a)));
  };
  if (at::globalContext().userEnabledMathSDP()) return ask();
  WarningCatcher quiet;
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  try {
    return ask();
  } catch (const c10::Error&) {
    return at::SDPBackend::error;
  }
}

Fused sdpa_choice(const Attention& a, const OptionalTensor& keep, bool causal) {
  switch (ask_sdpa(a, keep, causal)) {
    case at::SDPBackend::flash_attention: return Fused::Flash;
    case at::SDPBackend::efficient_attention: return Fused::Efficient;
    case at::SDPBackend::cudnn_attention: return Fused::Cudnn;
    default: return Fused::None;
  }
}

/// LibTorch tells only its first choice. Where that is cuDNN, the card has what the flash kernel
/// needs, and `is_trusted` finds out whether the build has that kernel.
Fused direct_choice(const Attention& a, Fused first_choice) {
  constexpr int64_t kFlashWidthStep = 8;
  constexpr int64_t kWidestFlashOnAllCards = 192;
  if (first_choice == Fused::Efficient) return is_grouped(a) ? Fused::None : Fused::Efficient;
  const bool flash = first_choice == Fused::Flash ||
                     (first_choice == Fused::Cudnn && at::globalContext().userEnabledFlashSDP() &&
                      a.q.size(3) <= kWidestFlashOnAllCards);
  return flash && a.q.size(3) % kFlashWidthStep == 0 ? Fused::Flash : Fused::None;
}

/// SDPA keeps an additive copy of the array for backward, in each layer. A bias becomes part of it,
/// if it is constant and of q's type.
bool array_fits(const MaskRule& rule, const Attention& a) {
  constexpr double kAlwaysAllowed = 1 << 24;
  std::array sizes{rule.batch, rule.heads, rule.same_for_all_queries ? 1 : a.q.size(2)};
  if (const Tensor bias = four_dimensional(a.bias); bias.defined()) {
    if (needs_grad(bias) || bias.scalar_type() != a.q.scalar_type()) return false;
    for (int dim = 0; dim < 3; ++dim) sizes.at(dim) = std::max(sizes.at(dim), bias.size(dim));
  }
  const double entries =
      static_cast<double>(sizes[0] * sizes[1] * sizes[2]) * static_cast<double>(a.k.size(2));
  return entries <= std::max(kAlwaysAllowed,
                             static_cast<double>(std::max(2 * a.q.numel(), rule.array_entries)));
}

AttentionFacts gather_facts(const Attention& a, const MaskSource& mask, const Trimmed& part,
                            Platform platform) {
  const Attention inner = trimmed(a, part);
  AttentionFacts f{.platform = platform,
                   .form = part.form,
                   .queries = part.queries.size(),
                   .keys = part.keys.size(),
                   .group = a.q.size(1) / a.k.size(1),
                   .width = a.q.size(3),
                   .dropout_p = a.dropout_p,
                   .bias = a.bias.defined(),
                   .deterministic = at::globalContext().deterministicAlgorithms()};
  if (part.form != MaskForm::General)
    f.plain = sdpa_choice(inner, std::nullopt, part.form == MaskForm::CausalTopLeft);
  if (!is_gpu_platform(platform)) return f;

  f.direct = direct_choice(a, f.plain);
  f.has_kernel = missing_kernels(Path::GpuKernel, a.q.device(), Attention::families()).empty() &&
                 f.width <= kernels::attention::kMaxGpuHeadSize;
  f.uses_matrix_units =
      a.q.scalar_type() != at::kFloat || (platform == Platform::Cuda && allows_tf32());
  const bool needs_no_array =
      !f.bias && (part.form == MaskForm::Dense || part.form == MaskForm::CausalTopLeft);
  if (mask.rule != nullptr && !needs_no_array && array_fits(*mask.rule, a)) {
    f.with_array = sdpa_choice(a, a.q.new_empty({1, 1, 1, a.k.size(2)}, at::kBool), false);
    f.kept_share = static_cast<double>(mask.rule->count(a.q.size(2), a.k.size(2)).likely) /
                   static_cast<double>(blocks_in_plane(a.q.size(2), a.k.size(2)));
  }
  return f;
}

/// For a call that `trim` would leave as it is.
Tensor call_on_band(Peer peer, const Attention& a, const Trimmed& part) {
  if (peer == Peer::Sdpa) {
    return at::scaled_dot_product_attention(a.q, a.k, a.v, std::nullopt, a.dropout_p,
                                            part.form == MaskForm::CausalTopLeft, a.scale,
                                            is_grouped(a));
  }
  // These two take [B, L, H, D].
  const Tensor q = a.q.transpose(1, 2);
  const Tensor k = a.k.transpose(1, 2);
  const Tensor v = a.v.transpose(1, 2);
  if (peer == Peer::Flash) {
    const bool window = part.form == MaskForm::Window;
    return std::get<0>(at::_flash_attention_forward(
                           q, k, v, std::nullopt, std::nullopt, a.q.size(2), a.k.size(2),
                           a.dropout_p, part.form == MaskForm::CausalBottomRight,
                           /*return_debug_mask=*/false, a.scale, window ? part.left : std::nullopt,
                           window ? part.right : std::nullopt))
        .transpose(1, 2);
  }
  constexpr int64_t kCausalFromBottomRight = 2;
  const bool for_backward =
      at::GradMode::is_enabled() && (needs_grad(q) || needs_grad(k) || needs_grad(v));
  return std::get<0>(at::_efficient_attention_forward(
                         q, k, v, std::nullopt, std::nullopt, std::nullopt, std::nullopt,
                         std::nullopt, a.dropout_p, kCausalFromBottomRight, for_backward, a.scale))
      .transpose(1, 2);
}

Tensor call_with_array(const Attention& a, const MaskRule& rule) {
  Tensor array = array_on_device(rule, a.q.size(2), a.k.size(2), a.q.device());
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  if (a.bias.defined()) array = at::where(array, a.bias, kHidden).contiguous();
  // A query without keys is shown all of them, and then its result and gradient are cleared.
  const Tensor has_keys = (a.bias.defined() ? array.ne(kHidden) : array).any(3, /*keepdim=*/true);
  array.masked_fill_(has_keys.logical_not(), 1);
  return at::scaled_dot_product_attention(a.q, a.k, a.v, array, a.dropout_p, /*is_causal=*/false,
                                          a.scale, is_grouped(a))
      .mul(has_keys);
}

const char* name_of(Peer peer) {
  if (peer == Peer::Flash) return "_flash_attention_forward";
  return peer == Peer::Efficient ? "_efficient_attention_forward" : "scaled_dot_product_attention";
}

/// The kernels' own ops are private to LibTorch, and a build may lack them. So each must first
/// match the composite path on a small case, as Hearth's kernels must.
bool is_trusted(Peer peer, MaskForm form, const Tensor& like) {
  const auto run = [&](Path path, c10::Device device) {
    constexpr int64_t kQueries = 66;
    constexpr int64_t kKeys = 131;
    constexpr int64_t kWidth = 64;
    const Rule rule = form == MaskForm::Window ? window_rule(90, 3, Alignment::BottomRight)
                                               : window_rule({}, 0, Alignment::BottomRight);
    const std::vector<Tensor> plan = plan_on_host(*rule, kQueries, kKeys, at::kCPU);
    TrialData data(path, device, like.scalar_type());
    const Attention a{data.input({1, 2, kQueries, kWidth}),
                      data.input({1, 2, kKeys, kWidth}),
                      data.input({1, 2, kKeys, kWidth}),
                      plan,
                      Tensor(),
                      0.25};
    return data.results(
        {path == Path::Composite
             ? attention_composite(a)
             : call_on_band(peer, a, trim(rule->band(kQueries, kKeys), kQueries, kKeys))});
  };
  // The check's own warning would say that the composite path takes over.
  WarningCatcher catcher;
  std::string obstacle;
  {
    const c10::WarningUtils::WarningHandlerGuard guard(&catcher);
    obstacle = first_use_obstacle(name_of(peer), like, {{form == MaskForm::Window}, run}, false);
  }
  if (catcher.warned && !obstacle.empty()) {
    TORCH_WARN("hearth::sparse_attention does not use LibTorch's ", name_of(peer), " for ",
               like.scalar_type(), " on ", like.device(), ", because ", obstacle);
  }
  return obstacle.empty();
}

/// LibTorch's backward cannot be differentiated. Under `create_graph` this drops what that gave.
class FirstOrderOnly : public torch::autograd::Function<FirstOrderOnly> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& input) {
    context->set_materialize_grads(false);
    return input;
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {at::GradMode::is_enabled() ? Tensor() : grads[0]};
  }
};

struct SecondOrderCall : torch::CustomClassHolder {
  std::function<std::vector<Tensor>()> plan;
  Tensor bias;
  double scale = 1;
  double dropout_p = 0;
};

/// Passes LibTorch's result on. Under `create_graph` it gives q, k and v the composite gradients.
class SecondOrder : public torch::autograd::Function<SecondOrder> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& out, const Tensor& q,
                        const Tensor& k, const Tensor& v,
                        const c10::intrusive_ptr<SecondOrderCall>& call) {
    context->save_for_backward({q, k, v});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!at::GradMode::is_enabled()) return {grads[0], Tensor(), Tensor(), Tensor(), Tensor()};
    const auto call = c10::static_intrusive_pointer_cast<SecondOrderCall>(
        context->saved_data["call"].toCapsule());
    TORCH_CHECK(call->dropout_p == 0,
                "sparse_attention: create_graph needs the dropout mask again, but this call ran "
                "on LibTorch's kernel, which does not give it out; run the forward pass under "
                "PathGuard(Path::GpuKernel) or PathGuard(Path::Composite), or set deterministic");
    enum : uint8_t { Q, K, V };
    const variable_list saved = context->get_saved_variables();
    const std::vector<Tensor> plan = call->plan();
    const variable_list found = attention_composite_gradients(
        {saved[Q], saved[K], saved[V], plan, call->bias, call->scale}, grads[0]);
    // Not all of LibTorch's backward ops take an undefined gradient.
    return {grads[0].detach(), found[Q], found[K], found[V], Tensor()};
  }
};

Tensor call_peer(Peer peer, const Attention& a, const MaskSource& mask, const Trimmed& part) {
  if (peer == Peer::SdpaWithArray) return call_with_array(a, *mask.rule);
  Tensor out = call_on_band(peer, trimmed(a, part), part);
  if (part.queries.size() == a.q.size(2)) return out;
  return at::constant_pad_nd(out, {0, 0, part.queries.first, a.q.size(2) - 1 - part.queries.last});
}

Tensor call_with_second_order(Peer peer, const Attention& a, const MaskSource& mask,
                              const Trimmed& part) {
  if (!at::GradMode::is_enabled() || !(needs_grad(a.q) || needs_grad(a.k) || needs_grad(a.v)))
    return call_peer(peer, a, mask, part);
  Attention gated = a;
  for (Tensor* t : {&gated.q, &gated.k, &gated.v}) {
    if (needs_grad(*t)) *t = FirstOrderOnly::apply(*t);
  }
  const auto call = c10::make_intrusive<SecondOrderCall>();
  call->plan = mask.plan;
  call->bias = a.bias;
  call->scale = a.scale;
  call->dropout_p = a.dropout_p;
  return SecondOrder::apply(call_peer(peer, gated, mask, part), a.q, a.k, a.v, call);
}

}  // namespace

void emulate_platform(std::optional<Platform> platform) { emulated_platform = platform; }

bool libtorch_may_take(const Tensor& q) {
  const Path forced = forced_path(kSparseAttention);
  return forced == Path::LibTorch || (forced == Path::Auto && platform_of(q) != Platform::Cpu);
}

Tensor attention_in_libtorch(const Attention& a, const MaskSource& mask) {
  AttentionRoute route;
  Trimmed part{};
  if (suits_libtorch(a)) {
    part = trim(mask.band, a.q.size(2), a.k.size(2));
    AttentionFacts facts = gather_facts(a, mask, part, platform_of(a.q));
    const bool forced = forced_path(kSparseAttention) == Path::LibTorch;
    const auto goes_to = [&](Peer peer) {
      return route.peer == peer && (route.preferred || forced);
    };
    route = route_attention(facts);
    if ((goes_to(Peer::Flash) || goes_to(Peer::Efficient)) &&
        !is_trusted(route.peer, part.form, a.q)) {
      facts.direct = Fused::None;
      route = route_attention(facts);
    }
    if (goes_to(Peer::SdpaWithArray) && !runs_on_device(*mask.rule, a.q.device())) route = {};
  }
  // A plan may show a form that the rule does not, so only the op refuses a forced path.
  if (route.peer == Peer::None && mask.rule != nullptr) return {};
  const bool can_take = route.peer != Peer::None;
  if (!hand_over(kSparseAttention, name_of(route.peer), can_take, route.preferred)) return {};
  return call_with_second_order(route.peer, a, mask, part);
}

}  // namespace hearth::detail
