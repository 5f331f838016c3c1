// The skeleton of every fused op. docs/architecture.md lists the files that a new one needs.
//
// An op is a struct whose fields are the arguments of one call, with the members that `FusedOp`
// lists. From those the skeleton makes the private ops with their meta kernels, the autograd node,
// the second derivative, the choice of a path and the first-use check. Autocast is off in every
// member that computes.
//
// The same struct carries gradients. Each input's field then holds the gradient of that input, and
// the attributes mean nothing.
#pragma once

#include "ops/dispatch.hpp"
#include "ops/skeleton/node.hpp"

namespace hearth::detail {

/// A tiny call, with every option in use, that runs the same compiled kernels as the real one.
template <class Op>
struct TrialCall {
  Variant variant;
  std::function<Op(TrialData&)> make;
};

template <class Op>
concept FusedOp = requires(Op& changed, const Op& call, const typename Op::Results& results,
                           const KernelLaunch& launch, const Backward<Op>& backward,
                           const at::TensorOptions& options) {
  // Names each field, as a tensor or as an attribute. signature.hpp has the types of those.
  { Op::signature() } -> std::same_as<Signature<Op>>;
  // Casts the inputs. It is called only where autocast is on, and before `check`.
  changed.autocast();
  // Throws unless the arguments fit each other. It reads no tensor's values.
  call.check();
  // Why no kernel takes this call, which then goes to the composite path. Empty if one does.
  { call.obstacle() } -> std::same_as<std::string>;
  // The differentiable results through plain ATen calls. This is the fallback, the reference for
  // the tests and the first-use check, and the source of the second derivative.
  { call.composite() } -> std::same_as<typename Op::Results>;
  // Allocates the results, from symbolic sizes and from `options`, which has the first input's
  // type.
  { call.empty_results(options) } -> std::same_as<typename Op::Results>;
  // Every family of kernels that `forward` and `backward` launch. The others' tables may be null.
  { call.families() } -> std::same_as<Families>;
  // Fills the results. Tensors may be empty.
  call.forward(launch, results);
  // The gradient of each wanted input, in any float type. It is a new tensor of the input's shape,
  // contiguous or as the input's `empty_gradient` lays it out. One that is left undefined is zero.
  { call.backward(launch, backward) } -> std::same_as<Op>;
  // What a GPU must get right before it is trusted with calls like this one.
  { call.trial() } -> std::same_as<TrialCall<Op>>;
};

/// Defined once for each op, at namespace scope, this registers its private ops.
template <FusedOp Op>
class PrivateOps {
  torch::Library library_ = register_private_ops(
      private_schemas<Op>(), {forward_with_autograd<Op>, forward_kernel<Op>, backward_kernel<Op>});
};

/// Defined at namespace scope, this registers a function as an op of the library `hearth`. Calling
/// it goes through the dispatcher, so that profilers, tracing and Python's modes see the op.
template <class Result, class... Arguments>
class PublicOp {
 public:
  PublicOp(const std::string& schema, Result (*function)(Arguments...),
           const std::vector<at::Tag>& tags = {})
      : op_(register_public_op(
                library_, schema.c_str(), [=] { return torch::CppFunction(function); }, tags)
                .template typed<Result(Arguments...)>()) {}

  Result operator()(Arguments... arguments) const {
    return op_.call(std::forward<Arguments>(arguments)...);
  }

 private:
  torch::Library library_ = open_library();
  c10::TypedOperatorHandle<Result(Arguments...)> op_;
};

/// `call` after autocast, and checked.
template <FusedOp Op>
Op prepared(Op call) {
  const Tensor& first = first_input(call);
  if (first.defined() && is_autocast_on(first.device())) call.autocast();
  call.check();
  return call;
}

/// Runs a `prepared` call, and records it in the autograd graph.
template <FusedOp Op>
typename Op::Results run_on(Path path, const Op& call) {
  const NoAutocast no_autocast;
  if (path != Path::Composite) return call_forward_op(call, path);
  if (signature_of<Op>().composite_backward != nullptr) return OpNode<Op>::run(call, path);
  return call.composite();
}

template <FusedOp Op>
Trial trial_for(const Op& call) {
  TrialCall<Op> tiny = call.trial();
  const at::ScalarType dtype = first_input(call).scalar_type();
  return {tiny.variant, [make = std::move(tiny.make), dtype](Path path, c10::Device device) {
            TrialData data(path, device, dtype);
            const typename Op::Results results = run_on(path, make(data));
            std::vector<Tensor> outputs = to_list(results, signature_of<Op>().results);
            std::erase_if(outputs, [](const Tensor& output) { return !needs_grad(output); });
            return data.results(std::move(outputs));
          }};
}

/// Chooses the path of a `prepared` call, and reports that under `name`.
template <FusedOp Op>
Path path_for(const OpName& name, const Op& call) {
  const auto trial = [&] { return trial_for(call); };
  return choose_path(name, first_input(call), call.families(), call.obstacle(), trial);
}

/// `prepared`, `path_for` and `run_on`. An op that has work to do between them calls them itself.
template <FusedOp Op>
typename Op::Results run_op(const OpName& name, Op call) {
  const Op ready = prepared(std::move(call));
  return run_on(path_for(name, ready), ready);
}

}  // namespace hearth::detail
