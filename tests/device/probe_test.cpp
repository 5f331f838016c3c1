#include "device/probe.hpp"

#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <hearth/device/detail/cgroup.hpp>
#include <hearth/device/detail/utilization.hpp>
#include <hearth/device/report.hpp>

#include "device/installed_gpus.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

#ifdef __linux__
constexpr bool kOnLinux = true;
#else
constexpr bool kOnLinux = false;
#endif

TEST(Topology, EfficiencyCoresAreThoseThatLinuxLists) {
  const ScopedVariable machine("HWLOC_SYNTHETIC", "package:1 core:6 pu:1");
  const TempFolder root;
  EXPECT_THAT(detail::probe_cpu(root.path()).core_kinds, ::testing::IsEmpty());
  for (const auto& [unit, cpus] : {std::pair{"cpu_core", "0-1\n"}, {"cpu_atom", "2-3,4,5\n"}}) {
    std::filesystem::create_directories(root.path() / "sys/devices" / unit);
    std::ofstream(root.path() / "sys/devices" / unit / "cpus") << cpus;
  }
  std::vector<std::pair<bool, int>> kinds;
  for (const CoreKind& kind : detail::probe_cpu(root.path()).core_kinds)
    kinds.emplace_back(kind.efficiency, kind.cores);
  EXPECT_THAT(kinds, ::testing::UnorderedElementsAre(std::pair{true, 4}, std::pair{false, 2}));
}

TEST(Topology, RealMachinesGetTheirPhysicalCores) {
  SKIP_WITHOUT(public_data("hwloc"));
  const ScopedVariable host_limit("OMP_NUM_THREADS", "1");
  const std::vector<std::tuple<const char*, int, int, int, int, size_t>> table{
      // file, packages, cores, hardware threads, chosen threads, GPUs
      {"32em64t-2n8c2t-pci-normalio.xml", 2, 16, 32, 16, 2},
      {"AMD-19h-Zen3-2xEpyc-7763.xml", 2, 128, 128, 128, 0},
      {"Intel-RaptorLake-Corei7-1370P.xml", 1, 14, 20, 6, 0},
      {"apple-m1pro.xml", 1, 10, 10, 8, 1},
      {"nvidiaDGX2.xml", 2, 4, 4, 4, 16}};
  for (const auto& [file, packages, cores, cpus, threads, gpus] : table) {
    SCOPED_TRACE(file);
    const HardwareInfo info = load_topology(public_data("hwloc") / file);
    EXPECT_EQ(info.cpu.packages, packages);
    EXPECT_EQ(info.cpu.physical_cores, cores);
    EXPECT_EQ(info.cpu.logical_cpus, cpus);
    EXPECT_EQ(info.topology_gpus.size(), gpus);
    EXPECT_EQ(decide_settings(info).threads.value, threads);
  }
}

TEST(Topology, ASyntheticMachineIsCountedRightly) {
  const ScopedVariable shape("HWLOC_SYNTHETIC", "pack:2 numa:1 l3:1(size=8388608) core:3 pu:2");
  const CpuInfo cpu = probe_hardware().cpu;
  EXPECT_EQ(std::tuple(cpu.packages, cpu.numa_nodes, cpu.physical_cores, cpu.logical_cpus),
            std::tuple(2, 2, 6, 12));
  ASSERT_EQ(cpu.caches.size(), 1U);
  EXPECT_EQ(std::tuple(cpu.caches[0].level, cpu.caches[0].bytes, cpu.caches[0].count),
            std::tuple(3, 8U << 20, 2));
}

TEST(Topology, BadFilesAreNamed) {
  TempFolder folder;
  EXPECT_ERROR(load_topology(folder.path() / "none.xml"), "none.xml: cannot open");
  EXPECT_ERROR(load_topology(folder.write("cut.xml", "<?xml version=\"1.0\"?><topology")),
               "cut.xml: not a complete hwloc XML topology");
}

TEST(Cgroup, V2TakesTheTightestOfAllAncestors) {
  TempFolder root;
  root.write("proc/self/cgroup", "0::/jobs/mine\n");
  root.write("proc/self/mountinfo",
             "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  root.write("sys/fs/cgroup/jobs/cpu.max", "400000 100000\n");
  root.write("sys/fs/cgroup/jobs/memory.max", "max\n");
  root.write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/jobs/mine/memory.max", "1073741824\n");
  root.write("sys/fs/cgroup/jobs/other/cpu.max", "100000 100000\n");
  const auto limits = detail::read_cgroup_limits(root.path());
  EXPECT_EQ(limits.cpus, 4);
  EXPECT_EQ(limits.memory_bytes, 1U << 30);
}

TEST(Cgroup, V1InsideAContainer) {
  TempFolder root;
  root.write("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  root.write("proc/self/mountinfo",
             "1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
             "2 0 0:2 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "250000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(detail::read_cgroup_limits(root.path()).cpus, 2.5);
  EXPECT_EQ(detail::read_cgroup_limits(root.path()).memory_bytes, std::nullopt);
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(detail::read_cgroup_limits(root.path()).cpus, std::nullopt);
  EXPECT_EQ(detail::read_cgroup_limits(root.path()).memory_bytes, 4096U);
}

TEST(InstalledGpus, AreTheCardsOfBothVendorsWithTheirDrivers) {
  TempFolder root;
  EXPECT_TRUE(detail::read_installed_gpus(root.path()).empty());
  const auto add = [&](const std::string& address, const char* vendor, const char* kind) {
    root.write("sys/bus/pci/devices/" + address + "/vendor", vendor);
    return root.write("sys/bus/pci/devices/" + address + "/class", kind).parent_path();
  };
  add("0000:e1:00.0", "0x1002\n", "0x120000\n");
  const auto card = add("0000:c1:00.0", "0x10de\n", "0x030200\n");
  std::filesystem::create_symlink("../../drivers/nvidia", card / "driver");
  add("0000:c1:00.1", "0x10de\n", "0x040300\n");  // its sound
  add("0000:02:00.0", "0x1a03\n", "0x030000\n");  // a server's console

  std::vector<std::string> found;
  for (const InstalledGpu& gpu : detail::read_installed_gpus(root.path())) {
    found.push_back(c10::str(vendor_of(gpu.backend), ' ', gpu.pci_address, ' ', gpu.driver));
  }
  EXPECT_THAT(found, ::testing::ElementsAre("NVIDIA 0000:c1:00.0 nvidia", "AMD 0000:e1:00.0 "));
}

TEST(Utilization, IsUnknownWithoutTheVendorsLibrary) {
  for (const Backend backend : {Backend::Cuda, Backend::Rocm, Backend::Mps}) {
    EXPECT_EQ(detail::gpu_utilization({.backend = backend, .pci_address = "ffff:ff:1f.0"}),
              std::nullopt);
  }
}

TEST(Utilization, ComesFromAmdSmiWithoutRocmSmi) {
  if (!kOnLinux) GTEST_SKIP() << "AMD's libraries are for Linux";
  ASSERT_NE(dlopen("libhearth_fake_amd_smi.so", RTLD_NOW), nullptr) << dlerror();
  const auto of = [](const char* address) {
    return detail::gpu_utilization({.backend = Backend::Rocm, .pci_address = address});
  };
  EXPECT_EQ(of("0001:c1:02.0"), 0.37);
  EXPECT_EQ(of("0000:c1:02.0"), std::nullopt);
  EXPECT_EQ(of("0000:03:00.0"), std::nullopt);
}

TEST(Utilization, FindsTheCardByItsPciAddress) {
  if (!kOnLinux) GTEST_SKIP() << "the vendors' libraries are for Linux";
  for (const auto& [backend, library] : {std::pair{Backend::Cuda, "libhearth_fake_nvidia-ml.so.1"},
                                         {Backend::Rocm, "libhearth_fake_rocm_smi64.so"}}) {
    ASSERT_NE(dlopen(library, RTLD_NOW), nullptr) << dlerror();
    EXPECT_EQ(detail::gpu_utilization({.backend = backend, .pci_address = "0001:c1:02.0"}), 0.37);
    EXPECT_EQ(detail::gpu_utilization({.backend = backend, .pci_address = "0000:c1:02.0"}),
              std::nullopt);
  }
}

TEST(Probe, QueriesChangeNothingAndLogToTheSink) {
  const int threads = at::get_num_threads();
  at::set_num_threads(threads + 5);
  const c10::Allocator* allocator = at::getCPUAllocator();
  std::string logged;
  set_log_sink([&](LogLevel, std::string_view message) { logged += message; });
  EXPECT_EQ(auto_device(), decide_settings(probe_hardware()).device.value);
  set_log_level(LogLevel::Off);
  log_hardware_info();
  EXPECT_EQ(logged, "");
  set_log_level(LogLevel::Info);
  log_hardware_info();
  EXPECT_THAT(logged, HasSubstr("Settings"));
  set_log_sink({});
  EXPECT_EQ(at::get_num_threads(), threads + 5);
  EXPECT_EQ(at::getCPUAllocator(), allocator);
  at::set_num_threads(threads);
}

}  // namespace
}  // namespace hearth::testing
