// hwloc honours cpusets, but knows nothing of CPU quotas or memory limits.
#include <hearth/device/detail/cgroup.hpp>

#include <fstream>
#include <iterator>
#include <vector>

#include "device/text.hpp"

namespace hearth::detail {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> words_of(std::istream&& stream) {
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

bool lists(const std::string& comma_separated, const std::string& item) {
  return ("," + comma_separated + ",").find("," + item + ",") != std::string::npos;
}

/// Word `index` of a file, if it is a limit. "max", -1 and v1's huge default all mean none.
std::optional<double> limit_in(const fs::path& file, size_t index = 0) {
  const auto words = words_of(std::ifstream(file));
  const auto value = index < words.size() ? to_number<double>(words[index]) : std::nullopt;
  return value && *value > 0 && *value < 0x1p60 ? value : std::nullopt;
}

/// The process's group in the hierarchy of `controller`, which is empty for v2.
std::optional<fs::path> own_group(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    if (lists(controllers, controller)) return group;
  }
  return std::nullopt;
}

/// The folders of that group and of its ancestors, as far as they are mounted.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  const auto group = own_group(root, controller);
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    // id parent device root mount-point options... - type source super-options
    const auto words = words_of(std::istringstream(line));
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (controller.empty() ? type != "cgroup2"
                           : type != "cgroup" || !lists(words.back(), controller)) {
      continue;
    }
    folders.push_back(root / fs::path(words[4]).relative_path());
    for (const fs::path& part : group->lexically_relative(words[3])) {
      if (part == "." || part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  const auto cpus = [&](std::optional<double> quota, std::optional<double> period) {
    if (!quota || !period) return;
    limits.cpus = std::min(*quota / *period, limits.cpus.value_or(*quota / *period));
  };
  const auto memory = [&](std::optional<double> limit) {
    if (!limit) return;
    const auto bytes = static_cast<uint64_t>(*limit);
    limits.memory_bytes = std::min(bytes, limits.memory_bytes.value_or(bytes));
  };
  for (const fs::path& folder : group_folders(root, "")) {
    cpus(limit_in(folder / "cpu.max", 0), limit_in(folder / "cpu.max", 1));
    memory(limit_in(folder / "memory.max"));
  }
  for (const fs::path& folder : group_folders(root, "cpu")) {
    cpus(limit_in(folder / "cpu.cfs_quota_us"), limit_in(folder / "cpu.cfs_period_us"));
  }
  for (const fs::path& folder : group_folders(root, "memory")) {
    memory(limit_in(folder / "memory.limit_in_bytes"));
  }
  return limits;
}

}  // namespace hearth::detail
