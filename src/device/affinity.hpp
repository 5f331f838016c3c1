// Which processors a rank runs on. A list reads like "0-3,8".
#pragma once

#include <hearth/device/hardware.hpp>

namespace hearth::detail {

std::string allowed_cpu_list();
bool cpu_lists_overlap(const std::string& a, const std::string& b);

/// The allowed processors of the NUMA node nearest to this PCI address. Without one, neighbouring
/// ranks fill the nodes evenly, and fewer ranks than nodes get several each.
HEARTH_API std::string numa_cpu_list(const LocalRanks& ranks, const std::string& pci_address);

/// Binds all threads to those. Memory follows, since a page lands where it is first touched.
void bind_to_numa_node(const LocalRanks& ranks);

}  // namespace hearth::detail
