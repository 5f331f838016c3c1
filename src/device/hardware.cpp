#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <hearth/device/settings.hpp>
#include <torch/version.h>

#include <algorithm>
#include <mutex>

#include "device/installed_gpus.hpp"
#include "device/probe.hpp"
#include "device/text.hpp"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration): macOS lacks it.

namespace hearth {
namespace {

std::mutex local_ranks_mutex;
LocalRanks local_ranks;

std::map<std::string, std::string> read_environment(bool with_host_limits) {
  std::map<std::string, std::string> variables;
  for (const auto& [name, value] : detail::environment()) {
    const bool limit = name.ends_with("_VISIBLE_DEVICES") || name == "GPU_DEVICE_ORDINAL" ||
                       name == "OMP_NUM_THREADS" || name == "PYTORCH_ENABLE_MPS_FALLBACK";
    if (name.starts_with("HEARTH_") || (limit && with_host_limits)) variables[name] = value;
  }
  return variables;
}

LibTorchInfo probe_libtorch() {
  const at::Context& context = at::globalContext();
  const auto& cuda = at::detail::getCUDAHooks();
  Backend backend = Backend::Cpu;
  if (cuda.hasROCM()) {
    backend = Backend::Rocm;
  } else if (cuda.isBuilt()) {
    backend = Backend::Cuda;
  } else if (at::detail::getMPSHooks().isBuilt()) {
    backend = Backend::Mps;
  }
  return {.version = TORCH_VERSION,
          .backend = backend,
          .has_onednn = at::Context::hasMKLDNN(),
          .onednn = context.userEnabledMkldnn(),
          .flash_attention = context.userEnabledFlashSDP(),
          .cudnn_benchmark = context.benchmarkCuDNN(),
          .deterministic = context.deterministicAlgorithms(),
          .interop_threads = static_cast<int>(at::get_num_interop_threads())};
}

std::vector<AcceleratorInfo> probe_accelerators(const CpuInfo& cpu) {
  std::vector<AcceleratorInfo> found;
  const int gpus = at::Context::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  for (int index = 0; index < gpus; ++index) {
    if (auto gpu = detail::describe_gpu(index)) found.push_back(std::move(*gpu));
  }
  if (at::Context::hasMPS()) {
    // The GPU is part of the chip, whose name is like "Apple M2 Max".
    const std::string chip = cpu.model.starts_with("Apple ") ? cpu.model.substr(6) : "unknown";
    found.push_back({.backend = Backend::Mps,
                     .name = cpu.model,
                     .architecture = detail::lower(chip.substr(0, chip.find(' '))),
                     .memory_bytes = at::detail::getMPSHooks().getRecommendedMaxMemory(),
                     .integrated = true});
  }
  return found;
}

}  // namespace

std::map<std::string, std::string> detail::environment() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string::npos) variables[text.substr(0, equals)] = text.substr(equals + 1);
  }
  return variables;
}

void detail::set_local_ranks(const LocalRanks& ranks) {
  const std::scoped_lock lock(local_ranks_mutex);
  local_ranks = ranks;
}

std::string_view to_string(Backend backend) {
  constexpr std::array kNames{"cpu", "cuda", "rocm", "mps"};
  return kNames.at(static_cast<size_t>(backend));
}

std::string_view vendor_of(Backend backend) {
  constexpr std::array kVendors{"", "NVIDIA", "AMD", "Apple"};
  return kVendors.at(static_cast<size_t>(backend));
}

NativePrecisions native_precisions(const CpuInfo& cpu) {
  const auto has = [&](const char* name) {
    return std::ranges::find(cpu.instruction_sets, name) != cpu.instruction_sets.end();
  };
  return {.fp16 = has("avx512_fp16") || has("amx_fp16") || has("asimdhp"),
          .bf16 = has("avx512_bf16") || has("amx_bf16") || has("bf16")};
}

NativePrecisions native_precisions(const AcceleratorInfo& accelerator) {
  const std::string& name = accelerator.architecture;
  const auto number_after = [&](std::string_view prefix, int base) {
    return name.starts_with(prefix) ? std::strtol(name.c_str() + prefix.size(), nullptr, base) : 0;
  };
  switch (accelerator.backend) {
    case Backend::Cuda: {
      const auto sm = number_after("sm_", 10);
      // Consumer Pascal (sm_61) runs fp16 at 1/64 of its fp32 rate.
      return {.fp16 = sm >= 53 && sm != 61, .bf16 = sm >= 80, .tf32 = sm >= 80};
    }
    case Backend::Rocm: {
      const auto gfx = number_after("gfx", 16);
      const bool cdna = gfx == 0x908 || gfx == 0x90a || (gfx >= 0x940 && gfx < 0x1000);
      return {.fp16 = gfx >= 0x900, .bf16 = cdna || gfx >= 0x1100, .tf32 = gfx >> 4 == 0x94};
    }
    case Backend::Mps: return {.fp16 = true, .bf16 = number_after("m", 10) >= 2};
    default: return {};
  }
}

HardwareInfo probe_hardware() {
  HardwareInfo info{.cpu = detail::probe_cpu(),
                    .libtorch = probe_libtorch(),
                    .environment = read_environment(/*with_host_limits=*/true)};
  info.accelerators = probe_accelerators(info.cpu);
  info.installed_gpus = detail::read_installed_gpus();
  const std::scoped_lock lock(local_ranks_mutex);
  info.ranks = local_ranks;
  return info;
}

HardwareInfo load_topology(const std::filesystem::path& xml) {
  HardwareInfo info = detail::read_topology_file(xml);
  info.libtorch = probe_libtorch();
  info.libtorch.backend = Backend::Cpu;
  info.libtorch.interop_threads = info.cpu.physical_cores;
  info.environment = read_environment(/*with_host_limits=*/false);
  return info;
}

c10::Device auto_device() { return decide_settings(probe_hardware()).device.value; }

}  // namespace hearth
