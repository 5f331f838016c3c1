// The processor, through hwloc.
#include <c10/util/Exception.h>
#include <hearth/device/detail/cgroup.hpp>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <memory>
#include <set>

#include "device/hwloc.hpp"
#include "device/probe.hpp"
#include "device/text.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace hearth::detail {
namespace {

Topology new_topology() {
  hwloc_topology_t topology = nullptr;
  TORCH_CHECK(hwloc_topology_init(&topology) == 0, "hwloc could not start");
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  return {topology, hwloc_topology_destroy};
}

std::string info_of(hwloc_obj_t object, const char* name) {
  const char* value = hwloc_obj_get_info_by_name(object, name);
  std::string text = value != nullptr ? value : "";
  return text.erase(text.find_last_not_of(' ') + 1);
}

int count_within(const std::vector<hwloc_obj_t>& cores, hwloc_const_cpuset_t set) {
  return static_cast<int>(std::ranges::count_if(
      cores, [&](hwloc_obj_t core) { return hwloc_bitmap_intersects(core->cpuset, set) != 0; }));
}

/// Linux lists the cores of Intel's hybrid processors by their type. hwloc reads those lists by
/// itself only from 2.10 on, and telling it again changes nothing.
void add_intel_core_types(const Topology& topology, const std::filesystem::path& root) {
  for (const auto& [unit, type] : {std::pair{"cpu_atom", "IntelAtom"}, {"cpu_core", "IntelCore"}}) {
    std::string list;
    const Bitmap cpus = new_bitmap();
    std::ifstream(root / "sys/devices" / unit / "cpus") >> list;
    if (list.empty() || hwloc_bitmap_list_sscanf(cpus.get(), list.c_str()) != 0) continue;
    std::string name = "CoreType";
    std::string value = type;
    hwloc_info_s info{name.data(), value.data()};
    hwloc_cpukinds_register(topology.get(), cpus.get(), /*forced_efficiency=*/-1, 1, &info, 0);
  }
}

/// hwloc also makes kinds of cores that differ only in their top clock. Those are not slow.
std::vector<CoreKind> core_kinds(const Topology& topology, const std::vector<hwloc_obj_t>& cores,
                                 hwloc_const_cpuset_t allowed, bool arm) {
  std::vector<CoreKind> kinds;
  const int count = hwloc_cpukinds_get_nr(topology.get(), 0);
  for (int k = 0; count > 1 && k < count; ++k) {
    const Bitmap set = new_bitmap();
    int rank = -1;
    unsigned info_count = 0;
    hwloc_info_s* infos = nullptr;
    hwloc_cpukinds_get_info(topology.get(), k, set.get(), &rank, &info_count, &infos, 0);
    CoreKind kind{.efficiency = arm && rank == 0, .cores = count_within(cores, set.get())};
    for (unsigned i = 0; i < info_count; ++i) {
      kind.efficiency |= std::string_view(infos[i].value) == "IntelAtom";
    }
    hwloc_bitmap_and(set.get(), set.get(), allowed);
    kind.allowed_cores = count_within(cores, set.get());
    kinds.push_back(kind);
  }
  return kinds;
}

std::vector<CacheLevel> caches(const Topology& topology) {
  std::vector<CacheLevel> levels;
  for (const auto type :
       {HWLOC_OBJ_L1CACHE, HWLOC_OBJ_L2CACHE, HWLOC_OBJ_L3CACHE, HWLOC_OBJ_L4CACHE}) {
    for (hwloc_obj_t cache : objects(topology, type)) {
      const CacheLevel level{static_cast<int>(cache->attr->cache.depth), cache->attr->cache.size};
      auto known = std::ranges::find_if(levels, [&](const CacheLevel& other) {
        return other.level == level.level && other.bytes == level.bytes;
      });
      if (known == levels.end()) known = levels.insert(known, level);
      ++known->count;
    }
  }
  return levels;
}

CpuInfo describe(const Topology& topology, hwloc_const_cpuset_t allowed) {
  hwloc_obj_t machine = hwloc_get_root_obj(topology.get());
  const auto packages = objects(topology, HWLOC_OBJ_PACKAGE);
  const auto cpus = objects(topology, HWLOC_OBJ_PU);
  auto cores = objects(topology, HWLOC_OBJ_CORE);
  if (cores.empty()) cores = cpus;
  const std::string architecture = info_of(machine, "Architecture");
  const bool arm = architecture.starts_with("arm") || architecture == "aarch64";
  return {.model = info_of(packages.empty() ? machine : packages.front(), "CPUModel"),
          .architecture = architecture,
          .packages = std::max(static_cast<int>(packages.size()), 1),
          .numa_nodes = static_cast<int>(objects(topology, HWLOC_OBJ_NUMANODE).size()),
          .physical_cores = static_cast<int>(cores.size()),
          .logical_cpus = static_cast<int>(cpus.size()),
          .allowed_cores = count_within(cores, allowed),
          .allowed_cpus = count_within(cpus, allowed),
          .core_kinds = core_kinds(topology, cores, allowed, arm),
          .caches = caches(topology),
          .memory_bytes = machine->total_memory};
}

/// Under OMP_PROC_BIND the main thread is pinned to one place, while the others stand ready.
void add_openmp_places([[maybe_unused]] hwloc_cpuset_t set) {
#ifdef _OPENMP
  if (std::getenv("OMP_PROC_BIND") == nullptr && std::getenv("OMP_PLACES") == nullptr) return;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) hwloc_bitmap_set(set, id);
  }
#endif
}

/// The instruction sets that matter to training. hwloc does not report them.
std::vector<std::string> instruction_sets() {
  std::set<std::string> flags;
#ifdef __APPLE__
  for (const auto& [key, flag] : {std::pair{"hw.optional.neon", "asimd"},
                                  {"hw.optional.arm.FEAT_FP16", "asimdhp"},
                                  {"hw.optional.arm.FEAT_BF16", "bf16"},
                                  {"hw.optional.avx2_0", "avx2"}}) {
    int present = 0;
    size_t size = sizeof(present);
    if (sysctlbyname(key, &present, &size, nullptr, 0) == 0 && present != 0) flags.insert(flag);
  }
#else
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; flags.empty() && std::getline(cpuinfo, line);) {
    if (!line.starts_with("flags") && !line.starts_with("Features")) continue;
    std::istringstream words(line);
    flags.insert(std::istream_iterator<std::string>(words), {});
  }
#endif
  std::vector<std::string> found;
  for (const char* name :
       {"sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16",
        "amx_fp16", "asimd", "asimdhp", "bf16", "sve", "sve2"}) {
    if (flags.contains(name)) found.emplace_back(name);
  }
  return found;
}

}  // namespace

Topology this_machine(bool with_devices) {
  Topology topology = new_topology();
  if (with_devices)
    hwloc_topology_set_io_types_filter(topology.get(), HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
#ifdef __linux__
  // That component moves this thread from core to core, to find what Linux tells anyway.
  hwloc_topology_set_components(topology.get(), HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
#endif
  TORCH_CHECK(hwloc_topology_load(topology.get()) == 0, "hwloc could not read this machine");
  return topology;
}

Bitmap allowed_cpus(const Topology& topology) {
  Bitmap allowed = new_bitmap();
  if (hwloc_get_cpubind(topology.get(), allowed.get(), HWLOC_CPUBIND_PROCESS) != 0) {
    hwloc_bitmap_fill(allowed.get());
  }
  add_openmp_places(allowed.get());
  hwloc_bitmap_and(allowed.get(), allowed.get(), hwloc_topology_get_allowed_cpuset(topology.get()));
  return allowed;
}

CpuInfo probe_cpu(const std::filesystem::path& root) {
  const Topology topology = this_machine();
  add_intel_core_types(topology, root);
  CpuInfo cpu = describe(topology, allowed_cpus(topology).get());
  cpu.instruction_sets = instruction_sets();
  const CgroupLimits limits = read_cgroup_limits();
  cpu.cgroup_cpu_limit = limits.cpus;
  cpu.cgroup_memory_limit = limits.memory_bytes;
  return cpu;
}

HardwareInfo read_topology_file(const std::filesystem::path& xml) {
  TORCH_CHECK(std::ifstream(xml) && !std::filesystem::is_directory(xml), xml.string(),
              ": cannot open this file");
  const Topology topology = new_topology();
  hwloc_topology_set_io_types_filter(topology.get(), HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  TORCH_CHECK(hwloc_topology_set_xml(topology.get(), xml.c_str()) == 0 &&
                  hwloc_topology_load(topology.get()) == 0,
              xml.string(),
              ": not a complete hwloc XML topology; write one with `lstopo FILE.xml`");
  HardwareInfo info{.cpu = describe(topology, hwloc_topology_get_allowed_cpuset(topology.get()))};
  // A card appears once for each interface to it, under one PCI device.
  std::set<hwloc_obj_t> cards;
  for (hwloc_obj_t device : objects(topology, HWLOC_OBJ_OS_DEVICE)) {
    const std::string model = info_of(device, "GPUModel");
    if (!model.empty() && cards.insert(device->parent).second) info.topology_gpus.push_back(model);
  }
  return info;
}

}  // namespace hearth::detail
