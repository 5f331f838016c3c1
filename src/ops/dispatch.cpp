#include "ops/dispatch.hpp"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/util/StringUtil.h>
#include <hearth/ops/detail/cpu_kernels.hpp>

#include <atomic>
#include <utility>

#include "ops/first_use.hpp"
#include "ops/gpu.hpp"

namespace hearth {
namespace {

using kernels::KernelSet;

thread_local Path forced_path = Path::Auto;
thread_local PathReport last_report;
thread_local std::vector<PathReport>* path_log = nullptr;
std::atomic<const KernelSet*> emulated_gpu{nullptr};

std::vector<const KernelSet*> runnable_cpu_kernels() {
  std::vector<const KernelSet*> sets{&kernels::cpu::baseline::kKernels};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&kernels::cpu::avx2::kKernels);
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kernels::cpu::avx512::kKernels);
  }
#endif
  return sets;
}

std::atomic<const KernelSet*>& cpu_kernels() {
  static std::atomic<const KernelSet*> selected = [] {
    const std::string capability = at::get_cpu_capability();
    const size_t level = capability == "AVX512" ? 2 : static_cast<size_t>(capability == "AVX2");
    const auto sets = runnable_cpu_kernels();
    return sets[std::min(level, sets.size() - 1)];
  }();
  return selected;
}

const KernelSet* find_kernels(Path path, c10::Device device) {
  if (path == Path::CpuKernel && (device.is_cpu() || device.is_meta())) return cpu_kernels();
  if (path != Path::GpuKernel) return nullptr;
  if (device.is_cpu()) return emulated_gpu;
  return device.is_cuda() ? detail::built_gpu_kernels() : nullptr;
}

}  // namespace

std::string_view to_string(Path path) {
  switch (path) {
    case Path::CpuKernel: return "cpu";
    case Path::GpuKernel: return "gpu";
    case Path::Composite: return "composite";
    case Path::LibTorch: return "libtorch";
    default: return "auto";
  }
}

PathReport last_path() { return last_report; }

namespace detail {

Path exchange_forced_path(Path path) { return std::exchange(forced_path, path); }

std::vector<PathReport>* exchange_path_log(std::vector<PathReport>* log) {
  return std::exchange(path_log, log);
}

bool is_gpu(c10::Device device) {
  return device.is_cuda() || (device.is_cpu() && emulated_gpu != nullptr);
}

bool is_capturing(c10::Device device) {
  if (find_kernels(Path::GpuKernel, device) == nullptr) return false;
  const KernelLaunch launch(Path::GpuKernel, device);
  return launch.kernels().is_capturing(launch.stream());
}

void emulate_gpu(const KernelSet* kernels) {
  emulated_gpu = kernels;
  forget_first_uses();
}

Path choose_path(const char* op, const at::Tensor& like, const Trial& trial, std::string obstacle) {
  const c10::Device device = like.device();
  const Path native = is_gpu(device) ? Path::GpuKernel : Path::CpuKernel;
  const Path path = forced_path == Path::Auto ? native : forced_path;
  const KernelSet* set = find_kernels(path, device);
  if (path == Path::Composite) {
    obstacle = "forced";
  } else if (set == nullptr) {
    obstacle = c10::str("this build has no ", to_string(path), " kernel for tensors on ", device);
  } else if (path == Path::GpuKernel && like.scalar_type() == c10::kDouble) {
    obstacle = "the gpu kernel does not take float64";
  } else if (path == Path::GpuKernel && obstacle.empty()) {
    obstacle = first_use_obstacle(op, like, trial, forced_path == path);
  }
  if (set != nullptr && obstacle.empty()) {
    last_report = {op, path, set->name};
  } else {
    TORCH_CHECK(forced_path == Path::Auto || forced_path == Path::Composite, op, ": the ",
                to_string(path), " path was forced, but ", obstacle);
    last_report = {op, Path::Composite, std::move(obstacle)};
  }
  if (path_log != nullptr) path_log->push_back(last_report);
  return last_report.path;
}

bool hand_over(const char* op, const char* peer, const std::function<bool()>& can_take,
               bool faster) {
  const bool forced = forced_path == Path::LibTorch;
  if (!forced && (forced_path != Path::Auto || !faster)) return false;
  if (!can_take()) {
    TORCH_CHECK(!forced, op, ": the libtorch path was forced, but ", peer,
                " has no fused kernel for this call");
    return false;
  }
  last_report = {op, Path::LibTorch, peer};
  return true;
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

bool cpu_has_matrix_units([[maybe_unused]] at::ScalarType dtype) {
#ifdef __x86_64__
  return dtype == at::kBFloat16 && __builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

KernelLaunch::KernelLaunch(Path path, c10::Device device)
    : guard_(device), kernels_(find_kernels(path, device)) {
  TORCH_CHECK(kernels_ != nullptr, "no ", to_string(path), " kernel for tensors on ", device);
  if (device.is_cuda()) stream_ = current_stream(device);
}

std::vector<std::string> cpu_kernel_isas() {
  std::vector<std::string> names;
  for (const KernelSet* set : runnable_cpu_kernels()) names.emplace_back(set->name);
  return names;
}

std::string cpu_kernel_isa() { return cpu_kernels().load()->name; }

void set_cpu_kernel_isa(const std::string& isa) {
  for (const KernelSet* set : runnable_cpu_kernels()) {
    if (isa == set->name) {
      cpu_kernels() = set;
      return;
    }
  }
  TORCH_CHECK(false, "no CPU kernels for \"", isa, "\"; this processor runs ",
              c10::Join(", ", cpu_kernel_isas()));
}

}  // namespace detail
}  // namespace hearth
