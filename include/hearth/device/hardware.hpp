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

/// The kind of a device. ROCm devices have LibTorch's device type "cuda" too, and this tells them
/// apart.
enum class Backend : std::uint8_t {
  Cpu,   ///< The host's own processors compute.
  Cuda,  ///< An NVIDIA GPU computes.
  Rocm,  ///< An AMD GPU computes, through HIP.
  Mps    ///< An Apple GPU computes, through Metal.
};

/// Returns "cpu", "cuda", "rocm" or "mps".
HEARTH_API std::string_view to_string(Backend backend);

/// Returns "NVIDIA", "AMD" or "Apple", and an empty string for the CPU.
HEARTH_API std::string_view vendor_of(Backend backend);

/// The cores of one design or top clock, in a processor that has several.
struct CoreKind {
  /// Whether they have a slow, low-power design, and not just a lower clock.
  bool efficiency = false;
  int cores = 0;          ///< The machine has this many physical cores of the kind.
  int allowed_cores = 0;  ///< This process may run on this many of them.
};

/// The data or unified caches of one level and one size.
struct CacheLevel {
  int level = 0;       ///< It is 1 for the caches nearest to the cores.
  uint64_t bytes = 0;  ///< Each of the caches holds this much.
  int count = 0;       ///< The whole machine has this many of them.
};

/// The host's processors and main memory, and the limits that this process has on them.
struct CpuInfo {
  std::string model = {};         ///< The name that the processor gives itself. It may be empty.
  std::string architecture = {};  ///< The system's name for it, such as "x86_64" or "aarch64".
  int packages = 1;               ///< The number of sockets that hold a processor.
  /// The number of regions of memory, each of which is near some of the cores.
  int numa_nodes = 1;
  /// The cores of all packages. One with several hardware threads counts once.
  int physical_cores = 1;
  int logical_cpus = 1;   ///< The hardware threads of all cores.
  int allowed_cores = 1;  ///< Physical cores that the affinity mask and the cpuset leave.
  int allowed_cpus = 1;   ///< Hardware threads that the affinity mask and the cpuset leave.
  /// The slowest kind comes first. It is empty where all cores are alike.
  std::vector<CoreKind> core_kinds = {};
  std::vector<CacheLevel> caches = {};  ///< The lowest level comes first.
  /// Those that matter to training, by their Linux names, such as "avx512_bf16".
  std::vector<std::string> instruction_sets = {};
  uint64_t memory_bytes = 0;  ///< The size of main memory, or 0 where it is unknown.
  /// The cgroup's quota of processor time, in CPUs, if it has one.
  std::optional<double> cgroup_cpu_limit = {};
  /// The cgroup's limit in bytes, if it has one.
  std::optional<uint64_t> cgroup_memory_limit = {};
};

/// The formats that a processor computes in, and does not merely convert or emulate.
struct NativePrecisions {
  bool fp16 = false;  ///< Whether it has fast arithmetic in IEEE half precision.
  bool bf16 = false;  ///< Whether it has instructions that multiply in bfloat16.
  bool tf32 = false;  ///< Whether its matrix units take float32 rounded to a 10-bit mantissa.
};

/// Returns the formats that follow from the processor's `instruction_sets`.
HEARTH_API NativePrecisions native_precisions(const CpuInfo& cpu);

/// A GPU that LibTorch can use.
struct AcceleratorInfo {
  Backend backend = Backend::Cuda;  ///< It tells whose GPU this is, and is never `Backend::Cpu`.
  int index = 0;          ///< LibTorch's number for it among the visible devices, as in "cuda:1".
  std::string name = {};  ///< The product's name, as the driver gives it.
  /// The generation of the chip, such as "sm_90", "gfx942" or "m2".
  std::string architecture = {};
  uint64_t memory_bytes = 0;  ///< All of its memory. On MPS, the most that Metal recommends using.
  int wave_width = 32;        ///< The threads of a warp, which AMD calls a wave: 32 or 64.
  bool integrated = false;    ///< Whether it shares main memory with the CPU.
  /// Its place on the bus, such as "0000:c1:00.0". It is empty where there is none.
  std::string pci_address = {};

  /// Returns the device to put tensors on. An AMD GPU has the type "cuda" too.
  [[nodiscard]] c10::Device device() const {
    return {backend == Backend::Mps ? c10::kMPS : c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
  }
};

/// Returns the formats that follow from the back end and the architecture. It does not ask the
/// driver, since drivers also claim what they emulate.
HEARTH_API NativePrecisions native_precisions(const AcceleratorInfo& accelerator);

/// An NVIDIA or AMD card on the PCI bus, whether or not LibTorch can use it.
struct InstalledGpu {
  Backend backend = Backend::Cuda;  ///< LibTorch must be built for this to use the card.
  std::string pci_address = {};     ///< Its place on the bus, such as "0000:c1:00.0".
  /// The kernel's driver for it, such as "nvidia" or "amdgpu". It is empty without one.
  std::string driver = {};
};

/// The LibTorch in use, and its switches as they stand.
struct LibTorchInfo {
  std::string version = {};  ///< The version that Hearth was compiled against, such as "2.10.0".
  Backend backend = Backend::Cpu;  ///< What it was built for, whether or not a device is present.
  bool has_onednn = true;          ///< Whether it was built with oneDNN.
  bool onednn = true;              ///< Whether its switch for oneDNN is on.
  bool flash_attention = true;     ///< Whether its switch for its own FlashAttention kernels is on.
  /// Whether cuDNN or MIOpen times its algorithms for each new shape.
  bool cudnn_benchmark = false;
  bool deterministic = false;  ///< Whether it must use deterministic algorithms.
  int interop_threads = 1;     ///< The size of its pool of threads that run ops side by side.
};

/// This process among the ranks of its job on this host.
struct LocalRanks {
  int index = 0;          ///< This process's local rank, from 0.
  int count = 1;          ///< The ranks on this host, this one included.
  int on_same_cores = 1;  ///< The ranks that may run on this one's processors, itself included.
};

/// All that `decide_settings` knows of a machine. You may fill one in to describe another machine.
struct HardwareInfo {
  CpuInfo cpu = {};                                ///< It describes main memory too.
  std::vector<AcceleratorInfo> accelerators = {};  ///< The GPUs that LibTorch can use.
  /// The models of the GPUs in a file that `load_topology` read. They are never chosen.
  std::vector<std::string> topology_gpus = {};
  LibTorchInfo libtorch = {};  ///< Its build decides which GPUs can be used.
  /// The variables that bear on the settings: `HEARTH_*`, `OMP_NUM_THREADS`, `*_VISIBLE_DEVICES`,
  /// `GPU_DEVICE_ORDINAL` and `PYTORCH_ENABLE_MPS_FALLBACK`.
  std::map<std::string, std::string> environment = {};
  LocalRanks ranks = {};  ///< It comes from the living `ProcessGroup`, if there is one.
  /// The cards on the PCI bus, usable or not. They are found on Linux alone.
  std::vector<InstalledGpu> installed_gpus = {};
};

/// Describes this machine, with this process's limits.
HEARTH_API HardwareInfo probe_hardware();

/// Describes the machine in an hwloc XML file (`lstopo machine.xml`), without this host's limits or
/// devices. Such a file holds no instruction sets. Throws if it cannot be read.
HEARTH_API HardwareInfo load_topology(const std::filesystem::path& xml);

}  // namespace hearth
