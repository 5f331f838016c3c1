// The rotary embedding as an op. skeleton/op.hpp says what each member is for.
#include "ops/skeleton/op.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <hearth/ops/rotary.hpp>

#include "ops/rotary/frequencies.hpp"
#include "rotary/params.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kRotaryEmbedding("rotary_embedding");

// In the order of the enum.
constexpr std::array<std::string_view, 2> kLayouts{"neighbors", "halves"};

struct Rotary {
  Tensor x = {};
  Tensor frequencies = {};
  Tensor positions = {};
  bool halves = false;
  int64_t offset = 0;
  int64_t heads = 0;  ///< That turn.

  struct Results {
    Tensor out = {};
  };

  static Signature<Rotary> signature() {
    return {.name = "rotary",
            .inputs = {{"x", &Rotary::x},
                       {"frequencies", &Rotary::frequencies},
                       {"positions", &Rotary::positions}},
            .attributes = {{"halves", &Rotary::halves},
                           {"offset", &Rotary::offset},
                           {"heads", &Rotary::heads}},
            .results = {{"out", &Results::out}},
            .saved_call = &Rotary::saved_call,
            .route_gradients = &Rotary::route_gradients};
  }

  static void autocast() {}

  void check() const {
    const ArgumentCheck check("rotary_embedding", "x", x);
    check.rank("x", x, 4, "[batch, length, heads, head size]");
    TORCH_CHECK(x.sym_size(3) % 2 == 0, "rotary_embedding: the head size is ", x.sym_size(3),
                "; expected an even number");
    TORCH_CHECK(heads >= 0 && x.sym_size(2) >= heads, "rotary_embedding: heads is ", heads,
                "; expected 0 to ", x.sym_size(2), ", the heads of x");
    check.placed("frequencies", frequencies);
    TORCH_CHECK(frequencies.scalar_type() == at::kFloat || frequencies.scalar_type() == at::kDouble,
                "rotary_embedding: frequencies has type ", frequencies.scalar_type(),
                "; expected Float or Double, since half precision gives wrong angles");
    TORCH_CHECK(frequencies.dim() == 1 && frequencies.sym_size(0) * 2 <= x.sym_size(3),
                "rotary_embedding: frequencies has shape ", frequencies.sym_sizes(), "; expected [",
                x.sym_size(3) / 2, "] or shorter, one value per pair of channels");
    if (!positions.defined()) return;
    check.placed("positions", positions);
    TORCH_CHECK(positions.scalar_type() == at::kLong, "rotary_embedding: positions has type ",
                positions.scalar_type(), "; expected Long");
    const bool fits_batch =
        positions.dim() == 1 || (positions.dim() == 2 && (positions.sym_size(0) == 1 ||
                                                          positions.sym_size(0) == x.sym_size(0)));
    TORCH_CHECK(fits_batch && positions.sym_size(-1) == x.sym_size(1),
                "rotary_embedding: positions has shape ", positions.sym_sizes(), "; expected [",
                x.sym_size(1), "] or [", x.sym_size(0), ", ", x.sym_size(1), "], one per token");
  }

  [[nodiscard]] std::string obstacle() const {
    return needs_grad(frequencies) ? "the frequencies need a gradient" : "";
  }

  /// Without the offset.
  [[nodiscard]] Tensor token_positions() const {
    return positions.defined() ? positions
                               : at::arange(x.sym_size(1), x.options().dtype(at::kLong));
  }

  [[nodiscard]] Results composite() const {
    const at::ScalarType type = accumulator_type(x.scalar_type());
    const int64_t pairs = frequencies.size(0);
    const Tensor angles = token_positions().add(offset).to(type).unsqueeze(-1).unsqueeze(-1).mul(
        frequencies.to(type));
    const Tensor cos = angles.cos();
    const Tensor sin = angles.sin();
    const Tensor turned_heads = x.slice(2, 0, heads);
    const Tensor wide = turned_heads.slice(3, 0, 2 * pairs).to(type);
    const int64_t pair_dim = halves ? 3 : 4;
    const Tensor both = halves ? wide.unflatten(3, {2, pairs}) : wide.unflatten(3, {pairs, 2});
    const Tensor a = both.select(pair_dim, 0);
    const Tensor b = both.select(pair_dim, 1);
    const Tensor turned =
        at::stack({a.mul(cos).sub(b.mul(sin)), b.mul(cos).add(a.mul(sin))}, pair_dim).flatten(3);
    const Tensor whole_heads =
        at::cat({turned.to(x.scalar_type()), turned_heads.slice(3, 2 * pairs)}, 3);
    return {at::cat({whole_heads, x.slice(2, heads)}, 2).contiguous()};
  }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    return {new_buffer(x.sym_sizes(), options)};
  }

  static Families families() { return {Family::rotary}; }

  void forward(const KernelLaunch& launch, const Results& results) const {
    rotate(launch, x, results.out, /*backward=*/false);
  }

  /// The op is linear in x, so backward does not read it.
  [[nodiscard]] Rotary saved_call(const Results& /*results*/) const {
    Rotary call = *this;
    call.x = Tensor();
    return call;
  }

  /// The gradient has the shape and the type of x, and so stands in for it.
  [[nodiscard]] Rotary route_gradients(const Results& grad, UsualBackward<Rotary> usual) const {
    Rotary call = *this;
    call.x = grad.out.detach().requires_grad_();
    return usual(call);
  }

  [[nodiscard]] Rotary backward(const KernelLaunch& launch, const Backward<Rotary>& given) const {
    TORCH_CHECK(!given.wants(&Rotary::frequencies),
                "_rotary_backward makes no gradient of the frequencies");
    const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
    rotate(launch, given.grad.out, grad_x, /*backward=*/true);
    return {.x = grad_x};
  }

  [[nodiscard]] TrialCall<Rotary> trial() const {
    const int64_t pack =
        std::min(values_per_load(x, frequencies.size(0)), values_per_load(x, x.size(3) / 2));
    return {{pack, halves}, [pack, halves = halves](TrialData& data) {
              constexpr int64_t kLength = 19;
              constexpr int64_t kPositions = 100;
              const int64_t pairs = 3 * pack;
              return Rotary{.x = data.input({2, kLength, 6, 2 * (pairs + pack)}),
                            .frequencies = rotary_frequencies(2 * pairs).to(data.device()),
                            .positions = data.integers(kPositions, {2, kLength}),
                            .halves = halves,
                            .offset = 3,
                            .heads = 5};
            }};
  }

  void rotate(const KernelLaunch& launch, const Tensor& from, const Tensor& to,
              bool backward) const {
    if (x.numel() == 0) return;
    const Tensor input = dense(from, x.scalar_type());
    const Tensor rates = dense(frequencies, accumulator_type(x.scalar_type()));
    const Tensor places = dense(positions, at::kLong);
    launch.kernels().rotary->rotate({.dtype = kernel_type(x.scalar_type()),
                                     .tokens = x.size(0) * x.size(1),
                                     .heads = x.size(2),
                                     .width = x.size(3),
                                     .turned_heads = heads,
                                     .pairs = rates.size(0),
                                     .halves = halves,
                                     .backward = backward,
                                     .frequencies = read_pointer(rates),
                                     .positions = static_cast<const int64_t*>(read_pointer(places)),
                                     .period = places.defined() ? places.numel() : x.size(1),
                                     .offset = offset,
                                     .x = read_pointer(input),
                                     .out = write_pointer(to)},
                                    launch.stream());
  }
};

Tensor run_rotary(const Tensor& x, const Tensor& frequencies, std::string_view pairs,
                  const OptionalTensor& positions, c10::SymInt offset,
                  std::optional<int64_t> heads) {
  const auto layout =
      static_cast<RotaryPairs>(index_in(kLayouts, "rotary_embedding: pairs", pairs));
  const bool has_heads = x.defined() && x.dim() == 4;
  Rotary call{.x = x,
              .frequencies = frequencies,
              .positions = or_undefined(positions),
              .halves = layout == RotaryPairs::Halves,
              .offset = offset.maybe_as_int().value_or(0),
              .heads = heads.value_or(has_heads ? x.sym_size(2).guard_int(__FILE__, __LINE__) : 0)};
  // As part of the positions, an offset that changes needs no new compiled graph.
  if (offset.is_symbolic() && has_heads)
    call.positions = call.token_positions().add(c10::Scalar(std::move(offset)));
  return run_op(kRotaryEmbedding, call).out;
}

/// `scaling` has the fields of `Llama3Scaling` in their order.
Tensor run_frequencies(const Tensor& x, double base, std::optional<at::ArrayRef<double>> scaling) {
  ArgumentCheck("rotary_embedding", "x", x).rank("x", x, 4, "[batch, length, heads, head size]");
  if (!scaling) return frequencies_for(x, base, std::nullopt);
  return frequencies_for(x, base,
                         Llama3Scaling{scaling->at(0), scaling->at(1), scaling->at(2),
                                       static_cast<int64_t>(scaling->at(3))});
}

const PublicOp kFrequenciesOp(
    "_rotary_frequencies(Tensor x, float base, float[]? scaling) -> Tensor", run_frequencies);
const PrivateOps<Rotary> kRotaryOps;
const PublicOp kRotaryOp(
    "rotary_embedding(Tensor x, Tensor frequencies, str pairs, Tensor? positions=None, "
    "SymInt offset=0, int? heads=None) -> Tensor",
    run_rotary);

}  // namespace
}  // namespace detail

at::Tensor rotary_embedding(const at::Tensor& x, RotaryPairs pairs, const RotaryOptions& options) {
  const detail::ArgumentCheck check("rotary_embedding", "x", x);
  check.rank("x", x, 4, "[batch, length, heads, head size]");
  TORCH_CHECK(!options.frequencies.defined() || !options.scaling,
              "rotary_embedding: both frequencies and scaling were given; pass the scaling to "
              "rotary_frequencies");
  const at::Tensor frequencies = options.frequencies.defined()
                                     ? options.frequencies
                                     : detail::frequencies_for(x, options.base, options.scaling);
  return detail::kRotaryOp(x, frequencies, detail::kLayouts.at(static_cast<size_t>(pairs)),
                           detail::if_defined(options.positions), options.offset, options.heads);
}

}  // namespace hearth
