#include "support/paths.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/record_function.h>
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <torch/autograd.h>

#include "emulator/device.hpp"

namespace hearth::testing {
namespace {

struct LatestCall {
  bool in_trial = false;
  bool empty_operand = false;
  int64_t launches_before = 0;
  bool proven = false;
};

thread_local LatestCall latest;

bool is_trial(const at::RecordFunction& call) {
  return std::string_view(call.name()) == "hearth::first_use_check";
}

bool is_forward_op(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  return name.starts_with("hearth::") && name.find("backward") == std::string_view::npos &&
         call.operator_name().has_value();
}

std::unique_ptr<at::ObserverContext> enter_call(const at::RecordFunction& call) {
  if (is_trial(call)) latest.in_trial = true;
  if (latest.in_trial || !is_forward_op(call)) return nullptr;
  // Each op's operands come first, and there are at most three.
  const auto operands = call.inputs().slice(0, std::min<size_t>(3, call.inputs().size()));
  const auto is_empty = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() == 0;
  };
  latest = {.empty_operand = std::ranges::any_of(operands, is_empty),
            .launches_before = emulator::launch_count()};
  return nullptr;
}

void leave_call(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (is_trial(call)) {
    latest.in_trial = false;
    latest.launches_before = emulator::launch_count();
  } else if (!latest.in_trial && is_forward_op(call)) {
    latest.proven = latest.empty_operand || emulator::launch_count() > latest.launches_before;
  }
}

}  // namespace

LaunchWatch::LaunchWatch()
    : callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(enter_call, leave_call).needsInputs(true))) {
  latest = {};
}

LaunchWatch::~LaunchWatch() { at::removeCallback(callback_); }

bool LaunchWatch::take_proof() { return std::exchange(latest.proven, false); }

std::vector<Route> gpu_routes() {
  std::vector<Route> routes;
  for (const kernels::KernelSet* card : emulator::cards()) {
    for (const bool reverse : {false, true}) {
      routes.push_back({card->name + std::string(reverse ? "_reversed" : ""), Path::GpuKernel,
                        card->name, at::kCPU, [=] {
                          return std::make_shared<emulator::ScopedCard>(
                              *card, emulator::Options{.reverse = reverse});
                        }});
    }
  }
  if (test_device().is_cuda()) {
    routes.push_back(
        {"gpu", Path::GpuKernel, at::Context::hasROCM() ? "hip" : "cuda", test_device()});
  }
  return routes;
}

std::vector<Route> cpu_routes() {
  std::vector<Route> routes;
  for (const std::string& isa : detail::cpu_kernel_isas()) {
    routes.push_back({isa, Path::CpuKernel, isa, at::kCPU, [isa] {
                        const std::string before = detail::cpu_kernel_isa();
                        detail::set_cpu_kernel_isa(isa);
                        return std::shared_ptr<void>(
                            nullptr, [before](void*) { detail::set_cpu_kernel_isa(before); });
                      }});
  }
  return routes;
}

std::vector<Route> all_routes() {
  std::vector<Route> routes = gpu_routes();
  routes.push_back({"composite", Path::Composite, "forced"});
  std::ranges::move(cpu_routes(), std::back_inserter(routes));
  return routes;
}

std::vector<CaseLine> CaseLine::read(const std::string& table) {
  std::vector<CaseLine> cases;
  std::ifstream file("tests/cases/" + table + ".txt");
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line.starts_with('#')) continue;
    CaseLine next = cases.empty() ? CaseLine() : cases.front();
    std::istringstream words(next.text_ = line);
    for (std::string word; words >> word;) {
      const std::string name = word.substr(0, word.find('='));
      TORCH_CHECK(cases.empty() || next.values_.contains(name), table, ": unknown name ", name);
      next.values_[name] = word.substr(name.size() + 1);
    }
    cases.push_back(std::move(next));
  }
  TORCH_CHECK(!cases.empty(), "no table ", table, "; run the tests from the project's root");
  return cases;
}

std::vector<Tensor> with_gradients(std::vector<Tensor> outputs, const std::vector<Tensor>& inputs) {
  const at::Generator random = at::detail::createCPUGenerator(1);
  std::vector<Tensor> grad_outputs;
  grad_outputs.reserve(outputs.size());
  for (const Tensor& out : outputs) {
    grad_outputs.push_back((at::randint(-16, 17, out.sizes(), random) / 16).to(out.options()));
  }
  std::vector<Tensor> defined;
  std::ranges::copy_if(inputs, std::back_inserter(defined), &Tensor::defined);
  std::ranges::move(torch::autograd::grad(outputs, defined, grad_outputs),
                    std::back_inserter(outputs));
  return outputs;
}

}  // namespace hearth::testing
