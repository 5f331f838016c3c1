// The builds of the CPU kernels, for reports and tests.
#pragma once

#include <hearth/detail/export.hpp>

#include <string>
#include <vector>

namespace hearth::detail {

/// The builds that this processor can run, the widest last.
HEARTH_API std::vector<std::string> cpu_kernel_isas();

/// The build in use: at first the one that matches LibTorch's own, which ATEN_CPU_CAPABILITY sets.
HEARTH_API std::string cpu_kernel_isa();

/// Selects a build for the whole process. Throws if this processor cannot run it.
HEARTH_API void set_cpu_kernel_isa(const std::string& isa);

}  // namespace hearth::detail
