// What the machine has, as plain data. Probing changes nothing in the process.
#pragma once

#include <c10/core/Device.h>
#include <hearth/detail/export.hpp>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hearth {

/// ROCm devices have LibTorch's device type "cuda" too; this tells them apart.
enum class Backend : std::uint8_t { Cpu, Cuda, Rocm, Mps };

/// "cpu", "cuda", "rocm" or "mps".
HEARTH_API std::string_view to_string(Backend backend);

/// "NVIDIA", "AMD" or "Apple", and empty for the CPU.
HEARTH_API std::string_view vendor_of(Backend backend);

struct CoreKind {
  bool efficiency = false;  ///< A slow, low-power design, as opposed to a lower clock.
  int cores = 0;
  int allowed_cores = 0;
};

/// A level of data or unified cache.
struct CacheLevel {
  int level = 0;
  uint64_t bytes = 0;  ///< Of each.
  int count = 0;
};

struct CpuInfo {
  std::string model = {};
  std::string architecture = {};
  int packages = 1;
  int numa_nodes = 1;
  int physical_cores = 1;
  int logical_cpus = 1;
  int allowed_cores = 1;  ///< Physical cores that the affinity mask and the cpuset leave.
  int allowed_cpus = 1;
  std::vector<CoreKind> core_kinds = {};  ///< Slowest first. Empty where all cores are alike.
  std::vector<CacheLevel> caches = {};
  std::vector<std::string> instruction_sets = {};  ///< By their Linux names, such as "avx512_bf16".
  uint64_t memory_bytes = 0;                       ///< 0 where unknown.
  std::optional<double> cgroup_cpu_limit = {};     ///< In CPUs.
  std::optional<uint64_t> cgroup_memory_limit = {};
};

/// The formats that a processor computes in, and does not merely convert or emulate.
struct NativePrecisions {
  bool fp16 = false;
  bool bf16 = false;
  bool tf32 = false;
};

HEARTH_API NativePrecisions native_precisions(const CpuInfo& cpu);

struct AcceleratorInfo {
  Backend backend = Backend::Cuda;
  int index = 0;
  std::string name = {};
  std::string architecture = {};  ///< Such as "sm_90", "gfx942" or "m2".
  uint64_t memory_bytes = 0;
  int wave_width = 32;
  bool integrated = false;
  std::string pci_address = {};  ///< Such as "0000:c1:00.0"; empty where there is none.

  [[nodiscard]] c10::Device device() const {
    return {backend == Backend::Mps ? c10::kMPS : c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
  }
};

/// Follows from the back end and the architecture, since drivers also claim what they emulate.
HEARTH_API NativePrecisions native_precisions(const AcceleratorInfo& accelerator);

/// An NVIDIA or AMD card on the PCI bus, whether or not LibTorch can use it.
struct InstalledGpu {
  Backend backend = Backend::Cuda;  ///< The one that it needs.
  std::string pci_address = {};
  std::string driver = {};  ///< The kernel's, such as "nvidia" or "amdgpu"; empty without one.
};

/// The LibTorch in use, and its switches as they stand.
struct LibTorchInfo {
  std::string version = {};
  Backend backend = Backend::Cpu;  ///< What it was built for, whether or not a device is present.
  bool has_onednn = true;
  bool onednn = true;
  bool flash_attention = true;
  bool cudnn_benchmark = false;
  bool deterministic = false;
  int interop_threads = 1;
};

/// This process among the ranks of its job on this host.
struct LocalRanks {
  int index = 0;
  int count = 1;
  int on_same_cores = 1;  ///< Those that may run on this one's processors, itself included.
};

struct HardwareInfo {
  CpuInfo cpu = {};
  std::vector<AcceleratorInfo> accelerators = {};  ///< Those that LibTorch can use.
  std::vector<std::string> topology_gpus = {};     ///< Those that a topology file names.
  LibTorchInfo libtorch = {};
  /// The variables that bear on the settings: HEARTH_*, OMP_NUM_THREADS, *_VISIBLE_DEVICES and
  /// PYTORCH_ENABLE_MPS_FALLBACK.
  std::map<std::string, std::string> environment = {};
  LocalRanks ranks = {};  ///< From the living `ProcessGroup`, if there is one.
  std::vector<InstalledGpu> installed_gpus = {};  ///< On Linux.
};

/// This machine, with this process's limits.
HEARTH_API HardwareInfo probe_hardware();

/// The machine in an hwloc XML file (`lstopo machine.xml`), without this host's limits or devices.
/// Such a file holds no instruction sets. Throws if it cannot be read.
HEARTH_API HardwareInfo load_topology(const std::filesystem::path& xml);

}  // namespace hearth
