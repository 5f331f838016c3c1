#include "distributed/launch.hpp"

#include <hearth/device/settings.hpp>

#include <set>

#include "device/affinity.hpp"
#include "distributed/backends.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

using Variables = std::map<std::string, std::string>;

std::string launch(const Variables& variables, const ProcessGroupOptions& options = {}) {
  const detail::Launch found = detail::find_launch(options, variables);
  return c10::str(found.rank, '/', found.world_size, " local ", found.local_rank.value_or(-1),
                  " at ", found.address, ':', found.port, found.hosts_store ? " hosting" : "");
}

TEST(Nccl, AHeaderOlderThanLibTorchsIsRefused) {
  EXPECT_NO_THROW(detail::check_nccl_header({2, 28}, {2, 28}));
  EXPECT_NO_THROW(detail::check_nccl_header({3, 0}, {2, 28}));
  EXPECT_THAT(
      [] { detail::check_nccl_header({2, 9}, {2, 28}); },
      ::testing::ThrowsMessage<c10::Error>(HasSubstr("2.9, but LibTorch with that of 2.28")));
}

TEST(Launch, ComesFromTheOptionsThenTorchrunThenSlurm) {
  EXPECT_EQ(launch({}), "0/1 local -1 at :0");
  Variables all{{"SLURM_PROCID", "0"},
                {"SLURM_NTASKS", "8"},
                {"SLURM_LOCALID", "0"},
                {"SLURM_JOB_ID", "4120042"},
                {"SLURM_JOB_NODELIST", "rack[1-2]-gpu[03-05,9],login"}};
  EXPECT_EQ(launch(all), "0/1 local -1 at :0");  // a batch script without srun
  all["SLURM_STEP_NUM_TASKS"] = "4";
  EXPECT_EQ(launch(all), "0/4 local 0 at rack1-gpu03:20042 hosting");
  all.insert({{"RANK", "5"},
              {"WORLD_SIZE", "8"},
              {"LOCAL_RANK", "1"},
              {"MASTER_ADDR", "a"},
              {"MASTER_PORT", "7"},
              {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  EXPECT_EQ(launch(all), "5/8 local 1 at a:7");
  EXPECT_EQ(launch(all, {.rank = 0}), "0/8 local 1 at a:7");
  EXPECT_EQ(launch(all, {.rank = 0, .world_size = 2, .port = 9}), "0/2 local 1 at a:9 hosting");
  EXPECT_EQ(launch(all, {.world_size = 1}), "0/1 local -1 at :0");
}

TEST(Launch, EachStepOfASlurmJobHasItsOwnPort) {
  std::set<int> ports;
  for (int job = 0; job < 20; ++job) {
    for (int step = 0; step < 100; ++step) {
      const Variables variables{{"SLURM_PROCID", "0"},
                                {"SLURM_STEP_NUM_TASKS", "2"},
                                {"SLURM_STEP_NODELIST", "a"},
                                {"SLURM_JOB_ID", std::to_string(4120042 + job)},
                                {"SLURM_STEP_ID", std::to_string(step)}};
      ports.insert(detail::find_launch({}, variables).port);
    }
  }
  EXPECT_EQ(ports.size(), 2000);
}

TEST(Launch, ComesFromOpenMpiBeforeTheSlurmStepOfItsDaemons) {
  Variables all{{"OMPI_COMM_WORLD_RANK", "1"},
                {"OMPI_COMM_WORLD_SIZE", "2"},
                {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                {"SLURM_PROCID", "0"},
                {"SLURM_STEP_NUM_TASKS", "1"}};
  EXPECT_EQ(launch(all), "1/2 local 1 at 127.0.0.1:29500");
  const auto port_of = [&](const char* job) {
    all["PMIX_NAMESPACE"] = job;
    return detail::find_launch({}, all).port;
  };
  EXPECT_NE(port_of("prterun-a-71@1"), port_of("prterun-a-72@1"));
  all["OMPI_COMM_WORLD_SIZE"] = "4";  // on two hosts
  EXPECT_ERROR(launch(all), "set MASTER_ADDR");
  all.insert({{"MASTER_ADDR", "a"}, {"MASTER_PORT", "7"}});
  EXPECT_EQ(launch(all), "1/4 local 1 at a:7");
  all.insert({{"RANK", "5"}, {"WORLD_SIZE", "8"}});  // mpirun has started torchrun
  EXPECT_EQ(launch(all), "5/8 local -1 at a:7");
}

TEST(Launch, TellsMpichFromSrunWhichAlsoSetsItsRank) {
  Variables all{{"PMI_RANK", "1"},      {"PMI_SIZE", "2"},
                {"SLURM_PROCID", "1"},  {"SLURM_STEP_NUM_TASKS", "2"},
                {"SLURM_LOCALID", "0"}, {"SLURM_STEP_NODELIST", "a,b"}};
  EXPECT_EQ(launch(all), "1/2 local 0 at a:29500");
  all.insert({{"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}});
  EXPECT_EQ(launch(all), "1/2 local 1 at 127.0.0.1:29500");
}

TEST(Launch, NamesWhatIsWrong) {
  EXPECT_ERROR(launch({{"RANK", "one"}}), "RANK=one: expected a whole number");
  EXPECT_ERROR(launch({{"RANK", "1"}}), "WORLD_SIZE is missing");
  EXPECT_ERROR(launch({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), "the rank is 2");
  EXPECT_ERROR(launch({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), "set MASTER_ADDR");
  EXPECT_ERROR(launch({}, {.rank = 0, .world_size = 2, .address = "a", .port = 70000}),
               "port is 70000");
}

TEST(Launch, TheLocalRankPicksTheDeviceAndTheShareOfTheHost) {
  HardwareInfo host{.cpu = {.physical_cores = 32, .allowed_cores = 32, .memory_bytes = 4000},
                    .ranks = {.index = 1, .count = 4, .on_same_cores = 4}};
  EXPECT_EQ(decide_settings(host).threads.value, 8);
  EXPECT_EQ(decide_settings(host).memory_budget.value, 1000);
  host.cpu.allowed_cores = 8;  // as Slurm binds them
  host.ranks.on_same_cores = 1;
  EXPECT_EQ(decide_settings(host).threads.value, 8);

  host.accelerators.push_back({.index = 0, .architecture = "sm_90", .memory_bytes = 1 << 30});
  EXPECT_EQ(decide_settings(host).device.value.str(), "cuda:0");
  for (int i = 1; i < 5; ++i) host.accelerators.push_back({.index = i, .architecture = "sm_90"});
  EXPECT_EQ(decide_settings(host, {.device = "cuda"}).device.value.str(), "cuda:1");
  host.accelerators[0].integrated = true;
  EXPECT_EQ(decide_settings(host).device.value.str(), "cuda:2");
}

TEST(Launch, SpreadsRanksOverNumaNodes) {
  const ScopedVariable machine("HWLOC_SYNTHETIC", "package:2 numa:2 core:4 pu:1");
  const auto cpus = [](int index, int count) { return detail::numa_cpu_list({index, count}, ""); };
  EXPECT_EQ(cpus(1, 4), "4-7");
  EXPECT_EQ(cpus(1, 2), "8-15");
  EXPECT_EQ(cpus(5, 8), "8-11");
}

}  // namespace
}  // namespace hearth::testing
