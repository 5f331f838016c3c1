// The gated FFN as an op. skeleton/op.hpp says what each member is for.
#pragma once

#include "ops/skeleton/op.hpp"

namespace hearth::detail {

struct Ffn {
  Tensor x = {};
  Tensor w_gate_up = {};
  Tensor w_down = {};
  Tensor norm_weight = {};
  Tensor b_gate_up = {};
  Tensor b_down = {};
  bool residual = false;
  int64_t activation = 0;  ///< A `hearth::Activation`.
  double eps = 0;
  bool saves_pre = false;    ///< If not, backward computes the pre-activations again.
  bool dual = false;         ///< Whether the first product and the gate are one GPU kernel.
  int64_t product_path = 0;  ///< The `Path` that is forced on the products.

  struct Results {
    Tensor out = {};
    Tensor pre = {};  ///< The pre-activations, [tokens, 2 * hidden].
  };

  static Signature<Ffn> signature() {
    return {
        .name = "ffn",
        .inputs = {{"x", &Ffn::x},
                   {"w_gate_up", &Ffn::w_gate_up},
                   {"w_down", &Ffn::w_down},
                   {"norm_weight", &Ffn::norm_weight},
                   {"b_gate_up", &Ffn::b_gate_up},
                   {"b_down", &Ffn::b_down}},
        .attributes = {{"residual", &Ffn::residual},
                       {"activation", &Ffn::activation},
                       {"eps", &Ffn::eps},
                       {"saves_pre", &Ffn::saves_pre},
                       {"dual", &Ffn::dual},
                       {"product_path", &Ffn::product_path}},
        .results = {{"out", &Results::out}, {"pre", &Results::pre, Gradient::None, Saved::Yes}}};
  }

  // In op.cpp.
  void autocast();
  void check() const;
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] Results composite() const;
  [[nodiscard]] TrialCall<Ffn> trial() const;

  // In launch.cpp.
  /// Whether one of Hearth's products beats LibTorch's GEMM on this call.
  [[nodiscard]] bool own_product_is_faster() const;
  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const;
  [[nodiscard]] Families families() const;
  void forward(const KernelLaunch& launch, const Results& results) const;
  [[nodiscard]] Ffn backward(const KernelLaunch& launch, const Backward<Ffn>& given) const;
};

}  // namespace hearth::detail
