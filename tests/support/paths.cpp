#include "support/paths.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <torch/autograd.h>

namespace hearth::testing {

std::vector<Route> all_routes() {
  std::vector<Route> routes{{"composite", Path::Composite, "forced"}};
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
