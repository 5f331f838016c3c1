// The parts of the FFN op, shared between its files.
#pragma once

#include "ops/ffn/norm.hpp"

namespace hearth::detail {

/// One call's arguments. The optional tensors are undefined when absent.
struct FfnArguments {
  Tensor x;
  Tensor w_gate_up;
  Tensor w_down;
  Tensor norm_weight;
  Tensor b_gate_up;
  Tensor b_down;
  bool residual = false;
  int64_t activation = 0;
  double eps = 0;

  /// Throws unless the arguments fit each other.
  void check() const;
};

/// `hearth::_ffn_forward`: the output, and the pre-activations [tokens, 2F], which are empty unless
/// `save`.
using FfnForward = std::tuple<Tensor, Tensor>(const Tensor& x, const Tensor& w_gate_up,
                                              const Tensor& w_down,
                                              const OptionalTensor& norm_weight,
                                              const OptionalTensor& b_gate_up,
                                              const OptionalTensor& b_down, bool residual,
                                              int64_t activation, double eps, bool save, bool dual,
                                              int64_t path);

/// `hearth::_ffn_backward`: the gradients of the six tensors, each empty unless `wanted`. Without
/// the pre-activations it makes them again.
using FfnBackward = std::vector<Tensor>(const Tensor& grad_out, const OptionalTensor& pre,
                                        const Tensor& x, const Tensor& w_gate_up,
                                        const Tensor& w_down, const OptionalTensor& norm_weight,
                                        const OptionalTensor& b_gate_up, bool residual,
                                        int64_t activation, double eps, c10::List<bool> wanted,
                                        int64_t path);

}  // namespace hearth::detail
