// The autograd node of every fused op.
#pragma once

#include <bitset>

#include "ops/autograd.hpp"
#include "ops/skeleton/private_ops.hpp"

namespace hearth::detail {

/// Which of an op's inputs or results a call has. An autograd function takes and gives only those.
class Presence {
 public:
  explicit Presence(int64_t bits = 0) : bits_(bits) {}

  static Presence in(const variable_list& all) {
    Presence presence;
    for (size_t i = 0; i < all.size(); ++i) presence.bits_.set(i, all[i].defined());
    return presence;
  }

  [[nodiscard]] int64_t bits() const { return static_cast<int64_t>(bits_.to_ullong()); }

  /// Those of `all` that are present.
  [[nodiscard]] variable_list select(const variable_list& all) const {
    variable_list present;
    for (size_t i = 0; i < all.size(); ++i) {
      if (bits_[i]) present.push_back(all[i]);
    }
    return present;
  }

  /// The reverse, which leaves the others of `count` tensors undefined.
  [[nodiscard]] variable_list spread(const variable_list& present, size_t count) const {
    variable_list all(count);
    auto next = present.begin();
    for (size_t i = 0; i < count; ++i) {
      if (bits_[i]) all[i] = *next++;
    }
    return all;
  }

 private:
  std::bitset<32> bits_;
};

template <class Op>
class OpNode : public torch::autograd::Function<OpNode<Op>> {
 public:
  using Results = typename Op::Results;

  /// Runs `call` on `path`, and records it in the graph.
  static Results run(const Op& call, Path path) {
    const Signature<Op>& signature = signature_of<Op>();
    const variable_list inputs = to_list(call, signature.inputs);
    const Presence given = Presence::in(inputs);
    const variable_list tracked = given.select(inputs);
    Presence made;
    const variable_list results = OpNode::apply(at::TensorList(tracked), call, path, given, &made);
    return from_list(Results(), signature.results, made.spread(results, signature.results.size()));
  }

  /// Autograd finds the inputs in the list, and this function finds them by name in `call`.
  static variable_list forward(AutogradContext* context, at::TensorList /*tracked*/, const Op& call,
                               Path path, Presence given, Presence* made) {
    const Signature<Op>& signature = signature_of<Op>();
    const Results results = results_without_graph(call, path);
    std::optional<Op> cheaper;
    if (signature.saved_call != nullptr) cheaper = (call.*signature.saved_call)(results);
    const Op& kept = cheaper ? *cheaper : call;
    variable_list saved = to_list(kept, signature.inputs);
    variable_list not_differentiable;
    for (const auto& result : signature.results) {
      const Tensor& tensor = results.*result.member;
      const bool is_read = result.saved == Saved::Yes && path != Path::Composite;
      saved.push_back(is_read ? tensor : Tensor());
      if (tensor.defined() && result.gradient == Gradient::None)
        not_differentiable.push_back(tensor);
    }
    context->save_for_backward(std::move(saved));
    context->mark_non_differentiable(not_differentiable);
    context->set_materialize_grads(false);

    const variable_list result_list = to_list(results, signature.results);
    *made = Presence::in(result_list);
    torch::jit::Stack constants{static_cast<int64_t>(path), given.bits(), made->bits()};
    push_attributes(constants, kept);
    context->saved_data["constants"] = c10::ivalue::Tuple::create(std::move(constants));
    return made->select(result_list);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_list) {
    const Signature<Op>& signature = signature_of<Op>();
    StackReader constants(context->saved_data["constants"].toTupleRef().elements().asArrayRef());
    const Path path = path_from(constants.read());
    const Presence given(constants.read().toInt());
    const Presence made(constants.read().toInt());
    const variable_list tensors = context->get_saved_variables();
    Op call = from_list(Op(), signature.inputs, tensors);
    read_attributes(constants, call);
    const Results saved = from_list(Results(), signature.results,
                                    at::TensorList(tensors).slice(signature.inputs.size()));
    const Results grad =
        from_list(Results(), signature.results, made.spread(grad_list, signature.results.size()));

    const NoAutocast no_autocast;
    Op grads;
    if (std::ranges::any_of(grad_list, &Tensor::defined)) {
      const auto usual = [&](const Op& which) { return gradients(which, saved, grad, path); };
      const auto route = signature.route_gradients;
      grads = route != nullptr ? (call.*route)(grad, usual) : usual(call);
    }
    variable_list result = given.select(to_list(grads, signature.inputs));
    result.insert(result.end(), 4, Tensor());  // For `call`, `path`, `given` and `made`.
    return result;
  }

 private:
  static Results results_without_graph(const Op& call, Path path) {
    if (path == Path::Composite) return call.composite();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_forward_op(call, path);
  }

  static Op gradients(const Op& call, const Results& saved, const Results& grad, Path path) {
    // Grad mode is on under `create_graph`, and the kernels' backward cannot be differentiated.
    if (at::GradMode::is_enabled() || path == Path::Composite)
      return composite_gradients(call, grad);
    Backward<Op> backward{saved, grad, c10::List<bool>()};
    for (const auto& input : signature_of<Op>().inputs)
      backward.wanted.push_back(needs_grad(call.*input.member));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_backward_op(call, backward, path);
  }

  static Op composite_gradients(const Op& call, const Results& grad) {
    const Signature<Op>& signature = signature_of<Op>();
    if (signature.composite_backward != nullptr) return (call.*signature.composite_backward)(grad);
    const auto composite = [&](const variable_list& inputs) {
      return to_list(from_list(call, signature.inputs, inputs).composite(), signature.results);
    };
    return from_list(Op(), signature.inputs,
                     differentiable_gradients(to_list(call, signature.inputs),
                                              to_list(grad, signature.results), composite));
  }
};

/// The autograd kernel of `_name_forward`.
template <class Op>
void forward_with_autograd(torch::jit::Stack& stack) {
  StackReader reader(torch::jit::last(stack, forward_argument_count<Op>()));
  const Op call = read_call<Op>(reader);
  const Path path = path_from(reader.read());
  torch::jit::drop(stack, forward_argument_count<Op>());
  TORCH_CHECK(path != Path::Composite, "the composite path has no private op");
  const typename Op::Results results = OpNode<Op>::run(call, path);
  for (const auto& result : signature_of<Op>().results) stack.emplace_back(results.*result.member);
}

}  // namespace hearth::detail
