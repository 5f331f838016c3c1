// Owners for hwloc's handles.
#pragma once

#include <c10/util/Exception.h>
#include <hwloc.h>

#include <memory>
#include <vector>

namespace hearth::detail {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

inline Bitmap new_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

inline std::vector<hwloc_obj_t> objects(const Topology& topology, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> all;
  hwloc_obj_t object = nullptr;
  while ((object = hwloc_get_next_obj_by_type(topology.get(), type, object)) != nullptr) {
    all.push_back(object);
  }
  return all;
}

/// `with_devices` also finds those on the PCI bus, which takes longer.
Topology this_machine(bool with_devices = false);

/// The processors of this machine that the process may run on.
Bitmap allowed_cpus(const Topology& topology);

}  // namespace hearth::detail
