#pragma once

#include <hearth/device/hardware.hpp>

namespace hearth::detail {

/// From NVML, ROCm SMI or AMD SMI, loaded on first use. Empty where the library or the figure is
/// missing.
HEARTH_API std::optional<double> gpu_utilization(const AcceleratorInfo& card);

}  // namespace hearth::detail
