// Counts the calls that would make the host wait for a GPU. It works on CPU tensors too.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace hearth::testing {

/// Watches the ATen calls that this thread makes in a scope. Calls made inside a waiting call don't
/// count again. Every tensor is taken to be on the GPU, so `item` counts on a host tensor too. A
/// copy between devices is seen only through `detail::read_on_host`. Scopes must not overlap.
class HostWaits {
 public:
  HostWaits() { state() = {}; }
  ~HostWaits() { at::removeCallback(handle_); }
  HostWaits(const HostWaits&) = delete;
  HostWaits& operator=(const HostWaits&) = delete;

  [[nodiscard]] int64_t count() const { return std::ssize(seen_.waits); }
  /// The names of the calls that waited, in order.
  [[nodiscard]] const std::vector<std::string>& names() const { return seen_.waits; }
  /// How often `name`, such as "aten::sort", was called, whether or not it waits.
  [[nodiscard]] int64_t calls(std::string_view name) const {
    return std::ranges::count(seen_.calls, name);
  }

 private:
  struct State {
    std::vector<std::string> waits;
    std::vector<std::string> calls;
    const at::RecordFunction* waiting = nullptr;
  };

  static State& state() {
    thread_local State seen;
    return seen;
  }

  static bool is_mask(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           value.toTensor().scalar_type() == at::kBool;
  }

  static bool waits(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
    static constexpr auto kAlways = std::to_array<std::string_view>(
        {"hearth::read_on_host", "aten::item", "aten::_local_scalar_dense", "aten::is_nonzero",
         "aten::nonzero", "aten::argwhere", "aten::equal", "aten::allclose", "aten::masked_select",
         "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim",
         "aten::unique_consecutive", "aten::_coalesce"});
    // Its last argument is `output_size`.
    if (name == "aten::repeat_interleave") {
      const bool fixed_repeats = inputs.size() > 2 && !inputs[1].isTensor();
      return !fixed_repeats && inputs.back().isNone();
    }
    if (name == "aten::index") return std::ranges::any_of(inputs[1].toListRef(), is_mask);
    return std::ranges::find(kAlways, name) != kAlways.end();
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    State& seen = state();
    seen.calls.emplace_back(call.name());
    if (seen.waiting == nullptr && waits(call.name(), call.inputs())) {
      seen.waits.emplace_back(call.name());
      seen.waiting = &call;
    }
    return nullptr;
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (state().waiting == &call) state().waiting = nullptr;
  }

  const State& seen_ = state();
  at::CallbackHandle handle_ =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).needsInputs(true));
};

}  // namespace hearth::testing
