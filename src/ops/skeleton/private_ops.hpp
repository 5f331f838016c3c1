// An op's two private ops, below autograd. Each checks its arguments and runs the kernel. For meta
// and fake tensors it only allocates its results.
//
//   _name_forward(inputs, attributes, path) -> results
//   _name_backward(inputs, attributes, saved results, the results' gradients, wanted, path)
//       -> the inputs' gradients
//
// Like LibTorch's own ops, they return an undefined tensor for what was not asked for.
#pragma once

#include <ATen/ops/zeros.h>

#include "ops/backends.hpp"
#include "ops/skeleton/registration.hpp"
#include "ops/skeleton/signature.hpp"

namespace hearth::detail {

/// What an op's `backward` is given.
template <class Op>
struct Backward {
  typename Op::Results saved;  ///< A result is undefined here unless it is `Saved::Yes`.
  typename Op::Results grad;   ///< The gradient of each result.
  c10::List<bool> wanted;      ///< For each input of the signature, whether it needs a gradient.

  [[nodiscard]] bool wants(Tensor Op::* input) const {
    const auto& inputs = signature_of<Op>().inputs;
    return wanted.get(std::ranges::find(inputs, input, &Input<Op>::member) - inputs.begin());
  }
};

template <class Op>
PrivateSchemas private_schemas() {
  // In the order of the alternatives of `Attribute::member`.
  constexpr std::array kAttributeTypes{"bool", "int", "float", "Tensor[]", "SymInt[]"};
  const Signature<Op>& signature = signature_of<Op>();
  TORCH_INTERNAL_ASSERT(lists_every_field(signature), "the signature of the op ", signature.name,
                        " must name each of its fields and results exactly once");
  PrivateSchemas schemas{.name = signature.name};
  for (const auto& input : signature.inputs) schemas.inputs.emplace_back(input.name);
  for (const auto& attribute : signature.attributes) {
    schemas.attributes.push_back(
        c10::str(kAttributeTypes.at(attribute.member.index()), ' ', attribute.name));
  }
  for (const auto& result : signature.results) schemas.results.emplace_back(result.name);
  return schemas;
}

template <class Op>
size_t forward_argument_count() {
  const Signature<Op>& signature = signature_of<Op>();
  return signature.inputs.size() + signature.attributes.size() + 1;  // The last is the path.
}

/// Calls `_name_forward` through the dispatcher.
template <class Op>
typename Op::Results call_forward_op(const Op& call, Path path) {
  static const c10::OperatorHandle op = find_private_op(signature_of<Op>().name, "forward");
  torch::jit::Stack stack;
  stack.reserve(op.schema().arguments().size());
  push_call(stack, call);
  stack.emplace_back(static_cast<int64_t>(path));
  op.callBoxed(stack);
  StackReader reader(stack);
  typename Op::Results results;
  for (const auto& result : signature_of<Op>().results) reader.read(results.*result.member);
  return results;
}

/// Calls `_name_backward` through the dispatcher. Each input's field of the result is its gradient.
template <class Op>
Op call_backward_op(const Op& call, const Backward<Op>& backward, Path path) {
  static const c10::OperatorHandle op = find_private_op(signature_of<Op>().name, "backward");
  const Signature<Op>& signature = signature_of<Op>();
  torch::jit::Stack stack;
  stack.reserve(op.schema().arguments().size());
  push_call(stack, call);
  for (const auto* results : {&backward.saved, &backward.grad}) {
    for (const auto& result : signature.results)
      stack.emplace_back(if_defined(results->*result.member));
  }
  stack.emplace_back(backward.wanted);
  stack.emplace_back(static_cast<int64_t>(path));
  op.callBoxed(stack);
  StackReader reader(stack);
  Op grads;
  for (const auto& input : signature.inputs) reader.read(grads.*input.member);
  return grads;
}

template <class Op>
void forward_kernel(torch::jit::Stack& stack) {
  const Signature<Op>& signature = signature_of<Op>();
  StackReader reader(torch::jit::last(stack, forward_argument_count<Op>()));
  const Op call = read_call<Op>(reader);
  const Path path = path_from(reader.read());
  torch::jit::drop(stack, forward_argument_count<Op>());

  const NoAutocast no_autocast;
  call.check();
  const Tensor& like = first_input(call);
  const typename Op::Results results = call.empty_results(like.options());
  if (holds_data(like)) call.forward(KernelLaunch(path, like.device(), call.families()), results);
  for (const auto& result : signature.results) stack.emplace_back(results.*result.member);
}

/// Throws unless the saved results and the gradients are what `call` gives, since the kernels trust
/// their sizes. Fills in the zeros that `Gradient::Always` promises.
template <class Op>
void check_and_complete(const Op& call, Backward<Op>& backward) {
  const Signature<Op>& signature = signature_of<Op>();
  const at::TensorOptions options = first_input(call).options();
  const typename Op::Results expected = call.empty_results(options.device(at::kMeta));
  for (const auto& result : signature.results) {
    const Tensor& like = expected.*result.member;
    Tensor& saved = backward.saved.*result.member;
    Tensor& grad = backward.grad.*result.member;
    const ResultCheck check{signature.name, result.name, like, options.device()};
    check(saved, "saved_", /*required=*/like.defined() && result.saved == Saved::Yes);
    check(grad, "grad_", /*required=*/false);
    if (like.defined() && !grad.defined() && result.gradient == Gradient::Always)
      grad = at::zeros(like.sizes(), options.dtype(like.scalar_type()));
  }
}

template <class Op>
void backward_kernel(torch::jit::Stack& stack) {
  const Signature<Op>& signature = signature_of<Op>();
  const size_t arguments = forward_argument_count<Op>() + 2 * signature.results.size() + 1;
  StackReader reader(torch::jit::last(stack, arguments));
  const Op call = read_call<Op>(reader);
  Backward<Op> backward;
  for (auto* results : {&backward.saved, &backward.grad}) {
    for (const auto& result : signature.results) reader.read(results->*result.member);
  }
  backward.wanted = reader.read().toBoolList();
  const Path path = path_from(reader.read());
  torch::jit::drop(stack, arguments);

  const NoAutocast no_autocast;
  call.check();
  check_wanted(signature.name, backward.wanted, to_list(call, signature.inputs));
  const Tensor& like = first_input(call);
  Op grads;
  if (holds_data(like)) {
    check_and_complete(call, backward);
    grads = call.backward(KernelLaunch(path, like.device(), call.families()), backward);
  }
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    const Input<Op>& input = signature.inputs[i];
    stack.emplace_back(
        backward.wanted.get(i)
            ? as_gradient_of(call.*input.member, grads.*input.member, input.empty_gradient)
            : Tensor());
  }
}

}  // namespace hearth::detail
