// Opens the `hearth` op namespace, with the path controls that Python needs.
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <hearth/ops/path.hpp>
#include <torch/library.h>

#include "ops/dispatch.hpp"
#include "ops/support.hpp"

namespace hearth {
namespace {

Path path_named(const std::string& name) {
  for (const Path path :
       {Path::Auto, Path::CpuKernel, Path::GpuKernel, Path::Composite, Path::LibTorch}) {
    if (name == to_string(path)) return path;
  }
  TORCH_CHECK(false, "cannot force the unknown path \"", name,
              "\"; expected auto, cpu, gpu, composite or libtorch");
}

std::string force_path(const std::string& name) {
  return std::string(to_string(detail::exchange_forced_path(path_named(name))));
}

std::optional<std::string> force_path_for(const std::string& op,
                                          const std::optional<std::string>& name) {
  const std::optional<Path> previous =
      detail::exchange_forced_path(op, name ? std::optional(path_named(*name)) : std::nullopt);
  return previous ? std::optional<std::string>(to_string(*previous)) : std::nullopt;
}

std::optional<PathRecorder>& python_recorder() {
  thread_local std::optional<PathRecorder> recorder;
  return recorder;
}

void start_recording_paths() {
  TORCH_CHECK(!python_recorder().has_value(),
              "start_recording_paths: this thread is already recording");
  python_recorder().emplace();
}

std::vector<std::vector<std::string>> stop_recording_paths() {
  TORCH_CHECK(
      python_recorder().has_value(),
      "stop_recording_paths: this thread is not recording; call start_recording_paths first");
  std::vector<std::vector<std::string>> rows;
  for (const PathReport& report : python_recorder()->reports())
    rows.push_back({report.op, std::string(to_string(report.path)), report.detail});
  python_recorder().reset();
  return rows;
}

std::tuple<std::string, std::string> describe_last_path() {
  const PathReport report = last_path();
  return {std::string(to_string(report.path)), report.detail};
}

/// For `./dev gpu-check`: tells a fault in the MMA tiles from one in a kernel built on them.
at::Tensor probe_tile(const at::Tensor& operands) {
  const detail::ArgumentCheck check("_probe_tile", "operands", operands);
  check.shape("operands", operands, {3, 16, 16}, "three tiles");
  const detail::KernelLaunch launch(Path::GpuKernel, operands.device(), {});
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
  m.def("force_path_for(str op, str? path) -> str?", force_path_for);
  m.def("start_recording_paths() -> ()", start_recording_paths);
  m.def("stop_recording_paths() -> str[][]", stop_recording_paths);
  m.def("last_path() -> (str, str)", describe_last_path);
  m.def("_probe_tile(Tensor operands) -> Tensor", probe_tile);
  m.def("_cpu_isas() -> str[]", detail::cpu_kernel_isas);
  m.def("_set_cpu_isa(str isa) -> ()", detail::set_cpu_kernel_isa);
}

}  // namespace hearth
