#include "device/affinity.hpp"

#include <hearth/device/settings.hpp>

#include <algorithm>
#include <cstring>

#include "device/hwloc.hpp"

namespace hearth::detail {
namespace {

std::string to_list(const Bitmap& set) {
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, set.get()), ' ');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, set.get());
  return list;
}

Bitmap from_list(const std::string& list) {
  Bitmap set = new_bitmap();
  hwloc_bitmap_list_sscanf(set.get(), list.c_str());
  return set;
}

}  // namespace

std::string allowed_cpu_list() { return to_list(allowed_cpus(this_machine())); }

bool cpu_lists_overlap(const std::string& a, const std::string& b) {
  return hwloc_bitmap_intersects(from_list(a).get(), from_list(b).get()) != 0;
}

std::string numa_cpu_list(const LocalRanks& ranks, const std::string& pci_address) {
  const Topology topology = this_machine(/*with_devices=*/!pci_address.empty());
  const Bitmap allowed = allowed_cpus(topology);
  const auto usable = [&](hwloc_obj_t o) {
    return hwloc_bitmap_intersects(o->cpuset, allowed.get()) != 0;
  };
  std::vector<hwloc_obj_t> nodes = objects(topology, HWLOC_OBJ_NUMANODE);
  std::erase_if(nodes, [&](hwloc_obj_t node) { return !usable(node); });
  if (nodes.empty()) return to_list(allowed);

  const Bitmap chosen = new_bitmap();
  hwloc_obj_t card = hwloc_get_pcidev_by_busidstring(topology.get(), pci_address.c_str());
  hwloc_obj_t near =
      card != nullptr ? hwloc_get_non_io_ancestor_obj(topology.get(), card) : nullptr;
  if (near != nullptr && usable(near)) {
    hwloc_bitmap_copy(chosen.get(), near->cpuset);
  } else {
    const size_t first = ranks.index * nodes.size() / ranks.count;
    const size_t end = std::max(first + 1, (ranks.index + 1) * nodes.size() / ranks.count);
    for (size_t i = first; i < end; ++i)
      hwloc_bitmap_or(chosen.get(), chosen.get(), nodes[i]->cpuset);
  }
  hwloc_bitmap_and(chosen.get(), chosen.get(), allowed.get());
  return to_list(chosen);
}

void bind_to_numa_node(const LocalRanks& ranks) {
  HardwareInfo hardware = probe_hardware();
  hardware.ranks = ranks;
  const c10::Device device = decide_settings(hardware).device.value;
  const auto card = std::ranges::find(hardware.accelerators, device, &AcceleratorInfo::device);
  const std::string cpus =
      numa_cpu_list(ranks, card != hardware.accelerators.end() ? card->pci_address : "");
  const Topology topology = this_machine();
  TORCH_CHECK(hwloc_set_cpubind(topology.get(), from_list(cpus).get(), HWLOC_CPUBIND_PROCESS) == 0,
              "bind_to_numa: cannot bind this process to the processors ", cpus, ": ",
              std::strerror(errno));
}

}  // namespace hearth::detail
