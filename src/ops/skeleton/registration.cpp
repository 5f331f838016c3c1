#include "ops/skeleton/registration.hpp"

#include <ATen/autocast_mode.h>
#include <c10/util/StringUtil.h>
#include <hearth/ops/detail/device_backend.hpp>

namespace hearth::detail {
namespace {

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(StackKernel kernel) : kernel_(kernel) {}
  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    kernel_(*stack);
  }

 private:
  StackKernel kernel_;
};

torch::CppFunction boxed(c10::DispatchKey key, StackKernel kernel) {
  return torch::dispatch(
      key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(kernel)));
}

/// Such as "Tensor? grad_out, Tensor? grad_sum", for the prefix "Tensor? grad_".
std::string listed(const char* prefix, const std::vector<std::string>& names) {
  return prefix + c10::Join(c10::str(", ", prefix), names);
}

}  // namespace

torch::Library open_library() {
  return {torch::Library::FRAGMENT, "hearth", std::nullopt, __FILE__, __LINE__};
}

torch::Library register_private_ops(const PrivateSchemas& schemas, const PrivateKernels& kernels) {
  const std::string forward = "_" + schemas.name + "_forward";
  const std::string backward = "_" + schemas.name + "_backward";
  std::string call = listed("Tensor? ", schemas.inputs);
  for (const std::string& attribute : schemas.attributes) call += ", " + attribute;

  torch::Library library = open_library();
  library.def(
      c10::str(forward, "(", call, ", int path) -> (", listed("Tensor ", schemas.results), ")")
          .c_str());
  library.def(c10::str(backward, "(", call, ", ", listed("Tensor? saved_", schemas.results), ", ",
                       listed("Tensor? grad_", schemas.results), ", bool[] wanted, int path) -> (",
                       listed("Tensor grad_", schemas.inputs), ")")
                  .c_str());
  library.impl(forward.c_str(), boxed(c10::DispatchKey::Autograd, kernels.forward_with_autograd));
  // The first key stands for every device. `KernelLaunch` refuses those that have no kernels.
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl(forward.c_str(), boxed(key, kernels.forward));
    library.impl(backward.c_str(), boxed(key, kernels.backward));
  }
  return library;
}

c10::OperatorHandle find_private_op(const char* name, const char* direction) {
  const std::string qualified = c10::str("hearth::_", name, "_", direction);
  const auto op = c10::Dispatcher::singleton().findSchema({qualified, ""});
  TORCH_INTERNAL_ASSERT(op.has_value(), "no PrivateOps object registers ", qualified);
  return *op;
}

c10::OperatorHandle register_public_op(torch::Library& library, const char* schema,
                                       const std::function<torch::CppFunction()>& wrap,
                                       std::vector<at::Tag> tags) {
  tags.push_back(at::Tag::pt2_compliant_tag);
  const std::string name = torch::schema(schema).name();
  library.def(schema, wrap(), tags);
  // The function applies autocast itself. Under these keys it runs before tracing and Python's
  // dispatch modes, as the autocast kernels of LibTorch's ops do.
  for (const c10::DeviceType device : kAutocastDevices) {
    const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
    library.impl(name.c_str(), torch::dispatch(key, wrap()));
  }
  return c10::Dispatcher::singleton().findSchemaOrThrow(("hearth::" + name).c_str(), "");
}

Path path_from(const c10::IValue& value) {
  const int64_t number = value.toInt();
  TORCH_CHECK(number >= 0 && number <= static_cast<int64_t>(Path::LibTorch), "path is ", number,
              "; expected the number of a hearth::Path");
  return static_cast<Path>(number);
}

void check_wanted(const char* op, const c10::List<bool>& wanted, at::TensorList inputs) {
  TORCH_CHECK(wanted.size() == inputs.size(), "_", op, "_backward: wanted has ", wanted.size(),
              " flags; expected ", inputs.size(), ", one for each input");
  for (size_t i = 0; i < inputs.size(); ++i) {
    TORCH_CHECK(!wanted.get(i) || inputs[i].defined(), "_", op, "_backward: the gradient of input ",
                i, " is wanted, but that input is not given");
  }
}

void ResultCheck::operator()(const Tensor& given, const char* prefix, bool required) const {
  const auto name = [&] { return c10::str("_", op, "_backward: ", prefix, result); };
  if (!given.defined()) {
    TORCH_CHECK(!required, name(), " is missing");
    return;
  }
  TORCH_CHECK(like.defined(), name(), " is given, but this call has no such result");
  TORCH_CHECK(given.layout() == at::kStrided && !given.is_nested(), name(),
              " is sparse or nested; expected a dense tensor");
  TORCH_CHECK(given.device() == device, name(), " is on ", given.device(), "; expected ", device);
  TORCH_CHECK(given.scalar_type() == like.scalar_type(), name(), " has type ", given.scalar_type(),
              "; expected ", like.scalar_type());
  TORCH_CHECK(given.sizes() == like.sizes(), name(), " has shape ", given.sizes(), "; expected ",
              like.sizes());
}

Tensor as_gradient_of(const Tensor& input, const Tensor& grad,
                      Tensor (*empty_gradient)(const Tensor&)) {
  if (!grad.defined()) {
    return empty_gradient != nullptr ? empty_gradient(input).zero_()
                                     : input.new_zeros_symint(input.sym_sizes());
  }
  // The meta kernel promises this, and compiled graphs rely on it.
  TORCH_INTERNAL_ASSERT(grad.sizes() == input.sizes(), "a gradient has shape ", grad.sizes(),
                        " but its input has ", input.sizes());
  const Tensor laid_out = empty_gradient != nullptr ? grad : grad.contiguous();
  return grad.scalar_type() == input.scalar_type() ? laid_out : laid_out.to(input.scalar_type());
}

}  // namespace hearth::detail
