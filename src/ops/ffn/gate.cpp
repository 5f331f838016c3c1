// The FFN's gate as an op of its own. skeleton/op.hpp says what each member is for.
#include "ops/ffn/gate.hpp"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "ops/norm/norm.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth {
namespace detail {
namespace {

const OpName kGatedActivation("gated_activation");

struct GateCall {
  Tensor gate_up = {};
  int64_t activation = 0;

  struct Results {
    Tensor out = {};
  };

  static Signature<GateCall> signature() {
    return {.name = "gate",
            .inputs = {{"gate_up", &GateCall::gate_up}},
            .attributes = {{"activation", &GateCall::activation}},
            .results = {{"out", &Results::out}}};
  }

  static void autocast() {}

  void check() const {
    const ArgumentCheck check("gated_activation", "gate_up", gate_up);
    TORCH_CHECK(gate_up.dim() >= 1 && gate_up.sym_size(-1) % 2 == 0,
                "gated_activation: gate_up has shape ", gate_up.sym_sizes(),
                "; expected [..., 2 * hidden], the gate and then up");
    TORCH_CHECK(activation >= 0 && activation < std::ssize(kActivations),
                "gated_activation: unknown activation ", activation);
  }

  static std::string obstacle() { return {}; }

  [[nodiscard]] Results composite() const { return {gate_composite(gate_up, activation)}; }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    std::vector<c10::SymInt> shape = gate_up.sym_sizes().vec();
    shape.back() /= 2;
    return {new_buffer(shape, options)};
  }

  static Families families() { return {Family::ffn}; }

  void forward(const KernelLaunch& launch, const Results& results) const {
    if (gate_up.numel() > 0)
      launch_gate(launch, activation, as_rows(gate_up), as_rows(results.out));
  }

  [[nodiscard]] GateCall backward(const KernelLaunch& launch,
                                  const Backward<GateCall>& given) const {
    if (gate_up.numel() == 0) return {};
    // The kernel overwrites the gradient that it is given.
    const Tensor grad_out = empty_results(gate_up.options()).out.copy_(given.grad.out);
    const Tensor grad = new_buffer(gate_up.sym_sizes(), gate_up.options());
    launch_gate(launch, activation, as_rows(gate_up), as_rows(grad_out), grad);
    return {.gate_up = grad};
  }

  [[nodiscard]] TrialCall<GateCall> trial() const {
    const int64_t hidden = trial_width(gate_up, gate_up.size(-1) / 2);
    return {{values_per_load(gate_up, hidden)}, [hidden](TrialData& data) {
              return GateCall{.gate_up = data.input({kTrialRows, 2 * hidden}),
                              .activation = static_cast<int64_t>(Activation::GELU)};
            }};
  }
};

Tensor run_gate(const Tensor& gate_up, std::string_view activation) {
  const int64_t index = index_in(kActivations, "gated_activation: activation", activation);
  return run_op(kGatedActivation, GateCall{gate_up, index}).out;
}

const PrivateOps<GateCall> kGateOps;
const PublicOp kGatedActivationOp(
    "gated_activation(Tensor gate_up, str activation=\"silu\") -> Tensor", run_gate);

}  // namespace

Tensor gate_composite(const Tensor& gate_up, int64_t activation) {
  const c10::SymInt hidden = gate_up.sym_size(-1) / 2;
  const std::vector<Tensor> halves = gate_up.split_with_sizes_symint({hidden, hidden}, -1);
  const Tensor& gate = halves[0];
  const Tensor& up = halves[1];
  switch (static_cast<Activation>(activation)) {
    case Activation::GELU: return at::gelu(gate).mul(up);
    case Activation::GELUTanh: return at::gelu(gate, "tanh").mul(up);
    case Activation::ReLU: return gate.relu().mul(up);
    default: return at::silu(gate).mul(up);
  }
}

kernels::ffn::Gate gate_problem(int64_t activation, const Tensor& pre, const Tensor& h,
                                const Tensor& grad_pre) {
  return {.dtype = kernel_type(h.scalar_type()),
          .rows = h.size(0),
          .hidden = h.size(1),
          .activation = static_cast<kernels::ffn::Activation>(activation),
          .pre = const_cast<void*>(read_pointer(pre)),
          .out = write_pointer(h),
          .grad_pre = write_pointer(grad_pre)};
}

}  // namespace detail

at::Tensor gated_activation(const at::Tensor& gate_up, Activation activation) {
  return detail::kGatedActivationOp(gate_up,
                                    detail::kActivations.at(static_cast<size_t>(activation)));
}

}  // namespace hearth
