// The cards that the machine holds, and why LibTorch leaves some of them alone.
#pragma once

#include <hearth/device/hardware.hpp>

namespace hearth::detail {

/// In the order of their addresses. `root` is the folder that holds sys/.
HEARTH_API std::vector<InstalledGpu> read_installed_gpus(const std::filesystem::path& root = "/");

/// Names the variables that limit which GPUs this LibTorch sees. Empty if none is set.
std::string visibility_filters(const HardwareInfo& hardware);

/// Empty for a card that is among `hardware.accelerators`.
std::string why_unused(const HardwareInfo& hardware, const InstalledGpu& card);

}  // namespace hearth::detail
