// The parts of `probe_hardware`.
#pragma once

#include <hearth/device/hardware.hpp>

namespace hearth::detail {

/// `root` is the folder that holds sys/.
HEARTH_API CpuInfo probe_cpu(const std::filesystem::path& root = "/");

/// Every variable of the process.
std::map<std::string, std::string> environment();

/// What later probes report, for as long as a `ProcessGroup` lives.
void set_local_ranks(const LocalRanks& ranks);

/// Fills the CPU and `topology_gpus`.
HardwareInfo read_topology_file(const std::filesystem::path& xml);

/// Asks the vendor's runtime, which creates no context. Empty in a build without a GPU back end.
std::optional<AcceleratorInfo> describe_gpu(int index);

}  // namespace hearth::detail
