// Decisions about machines that are only described.
#include <hearth/device/report.hpp>

#include "device/request.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

HardwareInfo machine(std::vector<AcceleratorInfo> cards = {}) {
  HardwareInfo info{.cpu = {.physical_cores = 12,
                            .logical_cpus = 24,
                            .allowed_cores = 12,
                            .allowed_cpus = 24,
                            .memory_bytes = 64 * kGiB}};
  for (size_t i = 0; i < cards.size(); ++i) cards[i].index = static_cast<int>(i);
  info.libtorch.backend = cards.empty() ? Backend::Cpu : cards[0].backend;
  info.accelerators = std::move(cards);
  return info;
}

AcceleratorInfo h100() { return {Backend::Cuda, 0, "NVIDIA H100", "sm_90", 80 * kGiB}; }
AcceleratorInfo mi300x() { return {Backend::Rocm, 0, "Instinct MI300X", "gfx942", 192 * kGiB, 64}; }
AcceleratorInfo amd(const char* target) { return {Backend::Rocm, 0, "Radeon", target, 16 * kGiB}; }
AcceleratorInfo apple(const char* chip) {
  return {Backend::Mps, 0, "Apple", chip, 21 * kGiB, 32, true};
}

TEST(Decide, PrecisionFollowsWhatIsNative) {
  const std::vector<std::tuple<AcceleratorInfo, Precision, bool>> table{
      {h100(), Precision::BF16, true},
      {{Backend::Cuda, 0, "T4", "sm_75", 16 * kGiB}, Precision::FP16, false},
      {{Backend::Cuda, 0, "GTX 1080", "sm_61", 8 * kGiB}, Precision::FP32, false},
      {{Backend::Cuda, 0, "RTX 5090", "sm_120", 32 * kGiB}, Precision::BF16, true},
      {mi300x(), Precision::BF16, true},
      {amd("gfx90a"), Precision::BF16, false},
      {amd("gfx906"), Precision::FP16, false},
      {amd("gfx1030"), Precision::FP16, false},
      {amd("gfx1036"), Precision::FP16, false},
      {amd("gfx1100"), Precision::BF16, false},
      {apple("m1"), Precision::FP16, false},
      {apple("m3"), Precision::BF16, false}};
  for (const auto& [card, precision, tf32] : table) {
    SCOPED_TRACE(card.architecture);
    const Settings s = decide_settings(machine({card}));
    EXPECT_EQ(s.device.value, card.device());
    EXPECT_EQ(s.precision.value, precision);
    EXPECT_EQ(s.loss_scaling.value, precision == Precision::FP16);
    EXPECT_EQ(s.tf32.value, tf32);
  }
}

TEST(Decide, TheCpuTakesBf16OnlyWithMatrixUnits) {
  HardwareInfo info = machine();
  info.cpu.instruction_sets = {"avx2"};
  EXPECT_EQ(decide_settings(info).precision.value, Precision::FP32);
  EXPECT_THAT(decide_settings(info, {.precision = Precision::BF16}).warnings.at(0),
              HasSubstr("emulated"));
  info.cpu.instruction_sets = {"avx512_bf16", "amx_bf16"};
  EXPECT_EQ(decide_settings(info).precision.value, Precision::BF16);
}

TEST(Decide, Fp32MeansNoScalingAndNoTf32) {
  const Settings s = decide_settings(machine({h100()}), {.precision = Precision::FP32});
  EXPECT_FALSE(s.loss_scaling.value);
  EXPECT_FALSE(s.tf32.value);
}

TEST(Decide, ALaterManagerLeavesTf32OffUnlessItAsks) {
  const HardwareInfo info = machine({h100()});
  const auto tf32_after = [&](const HardwareConfig& first, HardwareConfig second) {
    detail::keep_requests(second, first, decide_settings(info, first));
    return decide_settings(info, second).tf32.value;
  };
  EXPECT_FALSE(tf32_after({.precision = Precision::FP32}, {}));
  EXPECT_FALSE(tf32_after({.tf32 = false}, {}));
  EXPECT_FALSE(tf32_after({}, {.precision = Precision::FP32}));
  EXPECT_TRUE(tf32_after({.precision = Precision::FP32}, {.tf32 = true}));
  EXPECT_TRUE(tf32_after({.precision = Precision::FP32, .tf32 = true}, {}));
  EXPECT_TRUE(tf32_after({.device = "cpu", .precision = Precision::FP32}, {}));
}

TEST(Decide, ADiscreteCardBeatsALargerIntegratedOne) {
  AcceleratorInfo integrated = amd("gfx1036");
  integrated.integrated = true;
  integrated.memory_bytes = 32 * kGiB;
  const Settings s = decide_settings(machine({integrated, amd("gfx1100")}));
  EXPECT_EQ(s.device.value, c10::Device("cuda:1"));
  EXPECT_EQ(s.precision.value, Precision::BF16);
  EXPECT_EQ(decide_settings(machine({h100(), h100()})).device.value, c10::Device("cuda:0"));
}

TEST(Decide, EachCardHasItsOwnBudgetAndWaveWidth) {
  const HardwareInfo info = machine({mi300x(), amd("gfx1100")});
  const Settings s = decide_settings(info, {.device = "cuda:1", .memory_fraction = 0.5});
  EXPECT_EQ(s.memory_budget.value, 8 * kGiB);
  EXPECT_THAT(hardware_report(info, s), HasSubstr("(AMD gfx942), 192 GiB, wave width 64"));
  EXPECT_THAT(hardware_report(info, s), HasSubstr("(AMD gfx1100), 16 GiB, wave width 32"));
}

TEST(Decide, TheVendorComesFromTheBuildAndNotTheName) {
  AcceleratorInfo card = amd("gfx1030");
  card.name = "NVIDIA GeForce";
  const HardwareInfo info = machine({card});
  EXPECT_THAT(hardware_report_json(info, decide_settings(info, {.device = "rocm"})),
              HasSubstr(R"("device":"cuda:0","backend":"rocm","vendor":"AMD")"));
  EXPECT_ERROR(decide_settings(machine({h100()}), {.device = "rocm"}), "is not available");
}

TEST(Decide, HiddenGpusAreExplained) {
  HardwareInfo info = machine();
  info.libtorch.backend = Backend::Rocm;
  info.environment = {{"ROCR_VISIBLE_DEVICES", "1"}, {"HIP_VISIBLE_DEVICES", "1"}};
  EXPECT_THAT(
      hardware_report(info, decide_settings(info)),
      HasSubstr(R"(hidden by HIP_VISIBLE_DEVICES="1" and ROCR_VISIBLE_DEVICES="1"; these stack)"));
  EXPECT_ERROR(decide_settings(info, {.device = c10::kCUDA}), "hidden by");
}

TEST(Decide, TheReportSaysWhyACardGoesUnused) {
  HardwareInfo info = machine();
  const auto report = [&] { return hardware_report(info, decide_settings(info)); };
  info.installed_gpus = {{Backend::Cuda, "0000:c1:00.0", "nouveau"}};
  EXPECT_THAT(report(), HasSubstr("NVIDIA at 0000:c1:00.0: it needs the nvidia driver, and has "
                                  "nouveau; it needs Hearth built with a LibTorch for cuda"));
  info.installed_gpus[0].driver = "nvidia";
  info.libtorch.backend = Backend::Cuda;
  EXPECT_THAT(report(), HasSubstr("the driver may be too old"));
  info.environment["CUDA_VISIBLE_DEVICES"] = "";
  EXPECT_THAT(report(), HasSubstr(R"(it may be hidden by CUDA_VISIBLE_DEVICES="")"));

  info.accelerators = {h100()};
  info.accelerators[0].pci_address = "0000:c1:00.0";
  EXPECT_THAT(report(), ::testing::Not(HasSubstr("unused GPU")));
  info.installed_gpus.push_back({Backend::Rocm, "0000:e1:00.0", "amdgpu"});
  EXPECT_THAT(
      hardware_report_json(info, decide_settings(info)),
      HasSubstr(R"("unused_gpus":[{"vendor":"AMD","pci_address":"0000:e1:00.0","reason":)"
                R"("it needs Hearth built with a LibTorch for rocm, and this one is for cuda"}])"));
}

TEST(Decide, TheSmallestThreadLimitWinsAndARequestWinsOverAll) {
  HardwareInfo info = machine();
  const auto threads = [&] { return decide_settings(info).threads.value; };
  EXPECT_EQ(threads(), 12);
  info.environment["OMP_NUM_THREADS"] = "64";
  EXPECT_EQ(threads(), 12);
  info.cpu.cgroup_cpu_limit = 4;
  EXPECT_EQ(threads(), 4);
  info.environment["OMP_NUM_THREADS"] = "3,2";
  EXPECT_EQ(threads(), 3);
  info.cpu.allowed_cores = 1;
  EXPECT_EQ(threads(), 1);
  info.cpu.cgroup_cpu_limit = 0.2;
  EXPECT_EQ(threads(), 1);
  info.environment["HEARTH_THREADS"] = "7";
  EXPECT_EQ(threads(), 7);
  EXPECT_EQ(decide_settings(info, {.threads = 9}).threads.value, 9);
}

TEST(Decide, SlowCoresAreLeftOutUnlessTheyAreMostOfTheMachine) {
  HardwareInfo info = machine();
  info.cpu.core_kinds = {{true, 4, 4}, {false, 8, 8}};
  EXPECT_EQ(decide_settings(info).threads.value, 8);
  info.cpu.core_kinds = {{true, 10, 10}, {false, 2, 2}};
  EXPECT_EQ(decide_settings(info).threads.value, 12);
}

TEST(Decide, TheCpuBudgetFollowsTheCgroup) {
  HardwareInfo info = machine();
  info.cpu.cgroup_memory_limit = 8 * kGiB;
  EXPECT_EQ(decide_settings(info, {.memory_fraction = 0.5}).memory_budget.value, 4 * kGiB);
}

TEST(Decide, VariablesOverrideDefaultsAndBadOnesAreNamed) {
  HardwareInfo info = machine({h100()});
  info.environment = {
      {"HEARTH_PRECISION", "FP16"}, {"HEARTH_TF32", "off"}, {"HEARTH_MEMORY_FRACTION", "0.25"}};
  const Settings s = decide_settings(info);
  EXPECT_EQ(s.precision.value, Precision::FP16);
  EXPECT_THAT(s.precision.reason, HasSubstr("HEARTH_PRECISION=FP16"));
  EXPECT_FALSE(s.tf32.value);
  EXPECT_EQ(s.memory_budget.value, 20 * kGiB);
  EXPECT_EQ(decide_settings(info, {.precision = Precision::BF16}).precision.value, Precision::BF16);
  for (const char* name : {"HEARTH_DEVICE", "HEARTH_PRECISION", "HEARTH_THREADS", "HEARTH_ONEDNN",
                           "HEARTH_MEMORY_FRACTION", "HEARTH_LOG_LEVEL"}) {
    info.environment = {{name, "2x"}};
    EXPECT_ERROR(decide_settings(info), std::string(name) + "=2x");
  }
}

TEST(Decide, WhatCannotBeMetThrows) {
  const HardwareInfo info = machine({h100()});
  EXPECT_ERROR(decide_settings(info, {.device = "cuda:1"}),
               "this machine has cuda:0 (NVIDIA H100)");
  EXPECT_ERROR(decide_settings(info, {.device = "mps"}), "is not available");
  EXPECT_ERROR(decide_settings(info, {.device = "cuda:-1"}), "is unknown");
  EXPECT_ERROR(decide_settings(info, {.memory_fraction = 1.5}), "memory_fraction is 1.5");
  EXPECT_ERROR(decide_settings(info, {.threads = 0}), "threads is 0");
  EXPECT_ERROR(decide_settings(info, {.cudnn_benchmark = true, .deterministic = true}),
               "cannot both");
}

TEST(Decide, WhatDoesNotApplyIsReported) {
  const Settings s =
      decide_settings(machine(), {.tf32 = true, .cudnn_benchmark = true, .mps_fallback = true});
  EXPECT_FALSE(s.tf32.applicable || s.cudnn_benchmark.applicable || s.mps_fallback.applicable);
  EXPECT_EQ(s.warnings.size(), 3U);
}

TEST(Decide, TheMpsFallbackMustMatchHowLibTorchWasLoaded) {
  HardwareInfo info = machine({apple("m1")});
  EXPECT_ERROR(decide_settings(info, {.mps_fallback = true}), "PYTORCH_ENABLE_MPS_FALLBACK=1");
  info.environment["PYTORCH_ENABLE_MPS_FALLBACK"] = "1";
  EXPECT_TRUE(decide_settings(info, {.mps_fallback = true}).mps_fallback.value);
}

}  // namespace
}  // namespace hearth::testing
