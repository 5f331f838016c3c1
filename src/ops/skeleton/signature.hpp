// How an op names its fields. From these lists come its schemas, what autograd saves, and the
// conversion between its struct and the dispatcher's stack.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <variant>

#include "ops/support.hpp"

namespace hearth::detail {

/// A tensor that the op reads. It is undefined when the caller leaves it out.
template <class Op>
struct Input {
  const char* name;
  Tensor Op::* member;
  /// An empty tensor with the layout of this input's gradient, if that is not always contiguous.
  Tensor (*empty_gradient)(const Tensor& input) = nullptr;
};

/// A `bool`, an `int64_t`, a `double`, a plan, or a list of integers. None of these has a gradient.
template <class Op>
struct Attribute {
  const char* name;
  std::variant<bool Op::*, int64_t Op::*, double Op::*, std::vector<Tensor> Op::*,
               std::vector<c10::SymInt> Op::*>
      member;
};

/// What backward is given for a result's gradient.
enum class Gradient : uint8_t {
  Always,  ///< Zeros, if the result was not used.
  IfUsed,  ///< An undefined tensor, if the result was not used.
  None,    ///< The result is not differentiable.
};

/// Whether backward reads the result itself.
enum class Saved : uint8_t { No, Yes };

/// A tensor that the op returns. It is undefined when the call does not ask for it.
template <class Op>
struct Result {
  const char* name;
  Tensor Op::Results::* member;
  Gradient gradient = Gradient::Always;
  Saved saved = Saved::No;
};

/// Gives the gradients of a call's inputs, as the skeleton makes them.
template <class Op>
using UsualBackward = c10::function_ref<Op(const Op& call)>;

template <class Op>
struct Signature {
  using Results = typename Op::Results;

  /// The private ops are `hearth::_<name>_forward` and `hearth::_<name>_backward`.
  const char* name;
  /// The first one is never left out, and gives the call's device and type.
  std::vector<Input<Op>> inputs;
  std::vector<Attribute<Op>> attributes;
  std::vector<Result<Op>> results;

  // Most ops need none of these members.

  /// For an op whose composite form would hold too much if autograd recorded it. The composite path
  /// then saves the inputs alone. In grad mode the gradients must be differentiable.
  Op (Op::*composite_backward)(const Results& grad) const = nullptr;
  /// A call with the same gradients that holds fewer tensors, to be saved in this one's place.
  Op (Op::*saved_call)(const Results& results) const = nullptr;
  /// Stands in for backward, above the dispatcher, where a gradient is simply passed on or belongs
  /// to another input. It may call `usual`.
  Op (Op::*route_gradients)(const Results& grad, UsualBackward<Op> usual) const = nullptr;
};

/// Converts to the type of any field. It is only ever named, in `field_count`.
struct AnyField {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

/// How many fields a plain struct has: the most values that can stand in its braces.
template <class Struct, class... Fields>
constexpr size_t field_count() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return field_count<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class Field>
size_t count_distinct(const std::vector<Field>& fields) {
  return std::ranges::count_if(fields, [&](const Field& field) {
    return &*std::ranges::find(fields, field.member, &Field::member) == &field;
  });
}

/// Whether the signature names each field exactly once. One that it left out would never reach the
/// kernels, which would silently run with its default.
template <class Op>
bool lists_every_field(const Signature<Op>& signature) {
  const size_t arguments = signature.inputs.size() + signature.attributes.size();
  return arguments == field_count<Op>() &&
         arguments == count_distinct(signature.inputs) + count_distinct(signature.attributes) &&
         signature.results.size() == field_count<typename Op::Results>() &&
         signature.results.size() == count_distinct(signature.results);
}

template <class Op>
const Signature<Op>& signature_of() {
  static const Signature<Op> signature = Op::signature();
  return signature;
}

template <class Op>
const Tensor& first_input(const Op& call) {
  return call.*signature_of<Op>().inputs.front().member;
}

/// Reads a stack's values from the first to the last.
class StackReader {
 public:
  explicit StackReader(c10::ArrayRef<c10::IValue> values) : next_(values.begin()) {}

  void read(Tensor& to) {
    const c10::IValue& value = *next_++;
    to = value.isNone() ? Tensor() : value.toTensor();
  }
  void read(bool& to) { to = next_++->toBool(); }
  void read(int64_t& to) { to = next_++->toInt(); }
  void read(double& to) { to = next_++->toDouble(); }
  void read(std::vector<Tensor>& to) { to = next_++->toTensorVector(); }
  void read(std::vector<c10::SymInt>& to) { to = next_++->toSymIntVector(); }
  const c10::IValue& read() { return *next_++; }

 private:
  const c10::IValue* next_;
};

template <class Op>
void push_attributes(torch::jit::Stack& stack, const Op& call) {
  for (const auto& attribute : signature_of<Op>().attributes)
    std::visit([&](auto member) { stack.emplace_back(call.*member); }, attribute.member);
}

template <class Op>
void read_attributes(StackReader& reader, Op& call) {
  for (const auto& attribute : signature_of<Op>().attributes)
    std::visit([&](auto member) { reader.read(call.*member); }, attribute.member);
}

/// The inputs, and then the attributes.
template <class Op>
void push_call(torch::jit::Stack& stack, const Op& call) {
  for (const auto& input : signature_of<Op>().inputs)
    stack.emplace_back(if_defined(call.*input.member));
  push_attributes(stack, call);
}

template <class Op>
Op read_call(StackReader& reader) {
  Op call;
  for (const auto& input : signature_of<Op>().inputs) reader.read(call.*input.member);
  read_attributes(reader, call);
  return call;
}

/// The tensors that `fields`, which are a signature's inputs or results, name in `owner`.
template <class Owner, class Field>
std::vector<Tensor> to_list(const Owner& owner, const std::vector<Field>& fields) {
  std::vector<Tensor> tensors;
  tensors.reserve(fields.size());
  for (const Field& field : fields) tensors.push_back(owner.*field.member);
  return tensors;
}

/// The reverse: `owner` with the first of `tensors` in those fields.
template <class Owner, class Field>
Owner from_list(Owner owner, const std::vector<Field>& fields, at::TensorList tensors) {
  for (size_t i = 0; i < fields.size(); ++i) owner.*fields[i].member = tensors[i];
  return owner;
}

}  // namespace hearth::detail
