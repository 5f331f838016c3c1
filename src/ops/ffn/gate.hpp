// The gate, h = activation(gate) * up, which the FFN shares with the op gated_activation.
#pragma once

#include <hearth/ops/ffn.hpp>

#include "ffn/params.hpp"
#include "ops/backends.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

// In the order of the enum.
inline constexpr std::array<std::string_view, 4> kActivations{"silu", "gelu", "gelu_tanh", "relu"};

/// `gate_up` is [..., 2 * hidden], and `activation` a `hearth::Activation`.
Tensor gate_composite(const Tensor& gate_up, int64_t activation);

/// The tensors are dense, and `h` is a matrix. ffn/params.hpp says which may be undefined.
kernels::ffn::Gate gate_problem(int64_t activation, const Tensor& pre, const Tensor& h,
                                const Tensor& grad_pre = {});

inline void launch_gate(const KernelLaunch& launch, int64_t activation, const Tensor& pre,
                        const Tensor& h, const Tensor& grad_pre = {}) {
  launch.kernels().ffn->gate(gate_problem(activation, pre, h, grad_pre), launch.stream());
}

}  // namespace hearth::detail
