#include "support/paths.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <torch/autograd.h>

#include "emulator/device.hpp"

namespace hearth::testing {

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

std::vector<Route> all_routes() {
  std::vector<Route> routes = gpu_routes();
  routes.push_back({"composite", Path::Composite, "forced"});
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
