// Linked around a trainer's own `main`, this runs its ops as GPU kernels in the emulator. A last
// line of JSON gives, for each op, how many of its calls launched a kernel.
#include <ATen/record_function.h>
#include <hearth/ops/path.hpp>
#include <nlohmann/json.hpp>

#include <iostream>

#include "emulator/device.hpp"

namespace {

namespace emulator = hearth::emulator;

constexpr std::string_view kTrial = "hearth::first_use_check";

bool in_trial = false;  // Its calls are not the trainer's.
int64_t launches_counted = 0;

std::map<std::string, int>& launching_calls() {
  static std::map<std::string, int> calls;
  return calls;
}

struct Call : at::ObserverContext {
  int64_t launches_before = emulator::launch_count();
};

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& op) {
  if (op.name() == kTrial) in_trial = true;
  return std::make_unique<Call>();
}

/// A launch counts for the innermost op alone.
void leave(const at::RecordFunction& op, at::ObserverContext* call) {
  const int64_t before = std::max(static_cast<Call*>(call)->launches_before, launches_counted);
  if (emulator::launch_count() > before) {
    launches_counted = emulator::launch_count();
    if (!in_trial) ++launching_calls()[op.name()];
  }
  if (op.name() == kTrial) in_trial = false;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names.
extern "C" int __real_main(int argc, char** argv);

extern "C" int __wrap_main(int argc, char** argv) {
  emulator::on_overrun = [] {
    std::cerr << "a kernel wrote past the end of a tensor\n";
    std::abort();
  };
  const emulator::ScopedCard card(*emulator::cards().front());
  const hearth::PathGuard gpu_kernels_only(hearth::Path::GpuKernel);
  at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave));
  const int status = __real_main(argc, argv);
  std::cout << nlohmann::json(launching_calls()) << '\n';
  return status;
}
// NOLINTEND(bugprone-reserved-identifier)
