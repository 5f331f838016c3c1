#include "train/fake_graph.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>
#include <map>

namespace hearth::testing {
namespace {

/// LibTorch leaves this key free. It lies below autograd and autocast, which are host code.
constexpr c10::DispatchKey kRecorderKey = c10::DispatchKey::Fake;

struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  torch::jit::Stack results;
};

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensorList()) return value.toTensorVector();
  if (value.isTensor() && value.toTensor().defined()) return {value.toTensor()};
  return {};
}

/// The top of a stack, with each tensor tied to the memory and the shape that it has now.
torch::jit::Stack frozen(const torch::jit::Stack& stack, size_t count) {
  torch::jit::Stack values;
  for (const c10::IValue& value : torch::jit::last(stack, count)) {
    std::vector<at::Tensor> tensors = tensors_in(value);
    for (at::Tensor& tensor : tensors) tensor = tensor.tensor_data();
    if (tensors.empty()) {
      values.push_back(value);
    } else if (value.isTensor()) {
      values.emplace_back(tensors[0]);
    } else {
      values.emplace_back(tensors);
    }
  }
  return values;
}

/// The ops do run, to give their results' shapes, and `undo` then takes back what they wrote.
class Recording {
 public:
  void add(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op.schema();
    if (schema.name() == "aten::item" || schema.name() == "aten::_local_scalar_dense") {
      stack.back() = c10::Scalar(NAN);
      return;
    }
    torch::jit::Stack arguments = frozen(stack, schema.arguments().size());
    for (const c10::IValue& argument : arguments) {
      for (const at::Tensor& tensor : tensors_in(argument)) remember(tensor.storage());
    }
    op.callBoxed(stack);
    if (schema.name().starts_with("aten::empty")) return;  // It launches nothing.
    calls_.push_back({op, std::move(arguments), frozen(stack, schema.returns().size())});
  }

  void undo() const {
    for (const auto& [address, bytes] : before_) std::memcpy(address, bytes.data(), bytes.size());
  }

  void replay() const {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (const Call& call : calls_) {
      torch::jit::Stack stack = frozen(call.arguments, call.arguments.size());
      call.op.callBoxed(stack);
      for (size_t i = 0; i < stack.size(); ++i) {
        const std::vector<at::Tensor> fresh = tensors_in(stack[i]);
        const std::vector<at::Tensor> recorded = tensors_in(call.results[i]);
        for (size_t j = 0; j < fresh.size(); ++j) {
          if (!recorded[j].is_alias_of(fresh[j])) recorded[j].copy_(fresh[j]);
        }
      }
    }
  }

 private:
  void remember(const c10::Storage& storage) {
    if (storage.nbytes() == 0) return;
    held_.push_back(storage);
    before_.try_emplace(storage.mutable_data(), static_cast<const char*>(storage.data()),
                        storage.nbytes());
  }

  std::vector<Call> calls_;
  std::vector<c10::Storage> held_;
  std::map<void*, std::string> before_;
};

Recording* open_recording = nullptr;

void record_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops_are_not_recorded(kRecorderKey);
  open_recording->add(op, *stack);
}

}  // namespace

std::function<void()> capture_fake_graph(const std::function<void()>& work) {
  torch::Library recorder(torch::Library::IMPL, "_", kRecorderKey, __FILE__, __LINE__);
  recorder.fallback(torch::CppFunction::makeFromBoxedFunction<&record_op>());
  const auto recording = std::make_shared<Recording>();
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor random_state = generator.get_state();
  open_recording = recording.get();
  const auto undo = c10::make_scope_exit([&] {
    open_recording = nullptr;
    recording->undo();
    generator.set_state(random_state);
  });
  const c10::impl::IncludeDispatchKeyGuard every_op_is_recorded(kRecorderKey);
  work();
  return [recording] { recording->replay(); };
}

}  // namespace hearth::testing
