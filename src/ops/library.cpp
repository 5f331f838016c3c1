// Opens the `hearth` op namespace, with the path controls that Python needs.
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <hearth/ops/path.hpp>
#include <torch/library.h>

namespace hearth {
namespace {

std::string force_path(const std::string& name) {
  for (const Path path : {Path::Auto, Path::CpuKernel, Path::GpuKernel, Path::Composite}) {
    if (name == to_string(path)) return std::string(to_string(detail::exchange_forced_path(path)));
  }
  TORCH_CHECK(false, "force_path: unknown path \"", name,
              "\"; expected auto, cpu, gpu or composite");
}

std::tuple<std::string, std::string> describe_last_path() {
  const PathReport report = last_path();
  return {std::string(to_string(report.path)), report.detail};
}

}  // namespace

TORCH_LIBRARY(hearth, m) {
  m.def("force_path(str path) -> str", force_path);
  m.def("last_path() -> (str, str)", describe_last_path);
  m.def("_cpu_isas() -> str[]", detail::cpu_kernel_isas);
  m.def("_set_cpu_isa(str isa) -> ()", detail::set_cpu_kernel_isa);
}

}  // namespace hearth
