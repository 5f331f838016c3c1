// Opens the `hearth` op namespace, with the path controls that Python needs.
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <hearth/ops/path.hpp>
#include <torch/library.h>

#include "ops/dispatch.hpp"
#include "ops/support.hpp"

namespace hearth {
namespace {

std::string force_path(const std::string& name) {
  for (const Path path :
       {Path::Auto, Path::CpuKernel, Path::GpuKernel, Path::Composite, Path::LibTorch}) {
    if (name == to_string(path)) return std::string(to_string(detail::exchange_forced_path(path)));
  }
  TORCH_CHECK(false, "force_path: unknown path \"", name,
              "\"; expected auto, cpu, gpu, composite or libtorch");
}

std::tuple<std::string, std::string> describe_last_path() {
  const PathReport report = last_path();
  return {std::string(to_string(report.path)), report.detail};
}

/// For `./dev gpu-check`: tells a fault in the tile product from one in a kernel built on it.
at::Tensor probe_tile(const at::Tensor& operands) {
  const detail::ArgumentCheck check("_probe_tile", "operands", operands);
  check.shape("operands", operands, {3, 16, 16}, "three tiles");
  const detail::KernelLaunch launch(Path::GpuKernel, operands.device());
  const at::Tensor tiles = detail::dense(operands, operands.scalar_type());
  at::Tensor out = tiles.new_empty({16, 16}, at::kFloat);
  launch.kernels().probe_tile(detail::kernel_type(tiles.scalar_type()), detail::allows_tf32(),
                              tiles.const_data_ptr(), out.mutable_data_ptr<float>(),
                              launch.stream());
  return out;
}

}  // namespace

TORCH_LIBRARY(hearth, m) {
  m.def("force_path(str path) -> str", force_path);
  m.def("last_path() -> (str, str)", describe_last_path);
  m.def("_probe_tile(Tensor operands) -> Tensor", probe_tile);
  m.def("_cpu_isas() -> str[]", detail::cpu_kernel_isas);
  m.def("_set_cpu_isa(str isa) -> ()", detail::set_cpu_kernel_isa);
}

}  // namespace hearth
