#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>

namespace hearth::detail {

struct CgroupLimits {
  std::optional<double> cpus;
  std::optional<uint64_t> memory_bytes;
};

/// The tightest cgroup v1 or v2 limits on this process, its groups' ancestors included. `root` is
/// the folder that holds proc/ and sys/.
HEARTH_API CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace hearth::detail
