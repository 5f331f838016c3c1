// The part of the skeleton that needs no op's type: schemas, dispatch keys and shared checks.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <hearth/ops/path.hpp>
#include <torch/library.h>

#include "ops/support.hpp"

namespace hearth::detail {

/// The names from which the schemas of an op's private ops are written.
struct PrivateSchemas {
  std::string name;
  std::vector<std::string> inputs = {};
  std::vector<std::string> attributes = {};  ///< Each with its type, as in "float eps".
  std::vector<std::string> results = {};
};

/// It takes its arguments from the end of the stack, and leaves its results there.
using StackKernel = void (*)(torch::jit::Stack&);

struct PrivateKernels {
  StackKernel forward_with_autograd;
  StackKernel forward;
  StackKernel backward;
};

/// The ops stay registered for as long as the result lives.
torch::Library register_private_ops(const PrivateSchemas& schemas, const PrivateKernels& kernels);

/// `hearth::_<name>_<direction>`.
c10::OperatorHandle find_private_op(const char* name, const char* direction);

/// Registers the function that `wrap` gives as a public op, for autocast too.
c10::OperatorHandle register_public_op(torch::Library& library, const char* schema,
                                       const std::function<torch::CppFunction()>& wrap,
                                       std::vector<at::Tag> tags);

torch::Library open_library();

/// Throws unless a private op's last argument is the number of a path.
Path path_from(const c10::IValue& value);

/// Throws unless there is one flag for each input, and each wanted input is given.
void check_wanted(const char* op, const c10::List<bool>& wanted, at::TensorList inputs);

/// Compares what a private backward op is given for one result with what forward makes.
struct ResultCheck {
  const char* op;
  const char* result;
  const Tensor& like;  ///< Undefined if the call has no such result.
  c10::Device device;

  void operator()(const Tensor& given, const char* prefix, bool required) const;
};

/// `grad` in the type of `input`. If it is undefined, then zeros in the layout of `empty_gradient`.
Tensor as_gradient_of(const Tensor& input, const Tensor& grad,
                      Tensor (*empty_gradient)(const Tensor&));

}  // namespace hearth::detail
