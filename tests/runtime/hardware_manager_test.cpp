#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <hearth/ops/graph.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <torch/data/example.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

constexpr int64_t kMiB = 1 << 20;

HardwareConfig budget_of(int64_t bytes) {
  const auto total = HardwareManager({.device = test_device()}).memory_stats().limit;
  return {.device = test_device(),
          .memory_fraction = static_cast<double>(bytes) / static_cast<double>(total)};
}

Tensor block_of(int64_t bytes) {
  return at::empty({bytes}, at::device(test_device()).dtype(at::kByte));
}

TEST(HardwareManager, AppliesItsSwitches) {
  const at::Context& context = at::globalContext();
  for (const bool on : {true, false}) {
    const HardwareManager hw({.device = "cpu",
                              .threads = on ? 3 : 1,
                              .onednn = !on,
                              .flash_attention = !on,
                              .deterministic = on});
    EXPECT_EQ(at::get_num_threads(), on ? 3 : 1);
    if (hw.settings().onednn.applicable) {
      EXPECT_EQ(context.userEnabledMkldnn(), !on);
    }
    EXPECT_EQ(context.userEnabledFlashSDP(), !on);
    EXPECT_EQ(context.deterministicAlgorithms(), on);
  }
}

TEST(HardwareManager, ASecondOneIsHarmless) {
  const HardwareManager first({.threads = 5, .interop_threads = 3});
  const HardwareManager same({.interop_threads = 3});
  const HardwareManager plain;
  EXPECT_EQ(at::get_num_threads(), 5);
  EXPECT_EQ(plain.settings().interop_threads.value, 3);
  EXPECT_ERROR(HardwareManager({.threads = 1, .interop_threads = 4}), "LibTorch fixed it at 3");
  EXPECT_EQ(at::get_num_threads(), 5);
}

TEST(HardwareManager, ASecondOneLeavesTf32OffForAnFp32One) {
  const HardwareManager exact({.device = test_device(), .precision = Precision::FP32});
  if (!exact.settings().tf32.applicable) GTEST_SKIP() << exact.settings().tf32.reason;
  const HardwareManager plain({.device = test_device()});
  EXPECT_FALSE(plain.settings().tf32.value);
  EXPECT_FALSE(at::globalContext().allowTF32CuBLAS());
}

TEST(HardwareManager, ReadsTheEnvironmentAndCanBeSilenced) {
  const ScopedVariable precision("HEARTH_PRECISION", "fp16");
  int messages = 0;
  set_log_sink([&](LogLevel, std::string_view) { ++messages; });
  EXPECT_EQ(HardwareManager({.log_level = LogLevel::Off}).precision(), Precision::FP16);
  EXPECT_EQ(messages, 0);
  EXPECT_TRUE(HardwareManager({.log_level = LogLevel::Info}).scaler().is_enabled());
  EXPECT_GT(messages, 0);
  set_log_sink({});
}

TEST(HardwareManager, TheBudgetThrowsOutOfMemoryAndEndsWithTheManager) {
  Tensor survivor;
  {
    const HardwareManager hw(budget_of(256 * kMiB));
    const HardwareManager later({.device = test_device()});
    survivor = block_of(160 * kMiB);
    EXPECT_THROW(block_of(160 * kMiB), c10::OutOfMemoryError);
    EXPECT_NO_THROW(block_of(32 * kMiB));
    EXPECT_NEAR(static_cast<double>(later.memory_stats().limit), 256.0 * kMiB, 1024);
  }
  EXPECT_NO_THROW(block_of(160 * kMiB));
}

TEST(HardwareManager, OutOfMemoryKeepsItsTypeThroughBackward) {
  HardwareManager hw(budget_of(256 * kMiB));
  const Tensor weights = block_of(160 * kMiB).zero_().view(at::kFloat).requires_grad_();
  torch::optim::SGD optimizer({weights}, 0.1);
  EXPECT_THROW(hw.backward_and_step(weights.sum(), optimizer), c10::OutOfMemoryError);
}

TEST(HardwareManager, CountsMemory) {
  const HardwareManager hw({.device = test_device()});
  hw.reset_peak_memory();
  const uint64_t before = hw.memory_stats().allocated;
  {
    const Tensor block = block_of(64 * kMiB);
    EXPECT_EQ(hw.memory_stats().allocated, before + 64 * kMiB);
  }
  hw.synchronize();
  hw.clear_cache();
  EXPECT_EQ(hw.memory_stats().allocated, before);
  EXPECT_EQ(hw.memory_stats().peak, before + 64 * kMiB);
  EXPECT_LT(hw.memory_stats().reserved, before + 64 * kMiB);
  hw.reset_peak_memory();
  EXPECT_EQ(hw.memory_stats().peak, before);
}

TEST(HardwareManager, FreesBlocksFromBeforeItsAllocator) {
  void* earlier = c10::GetDefaultCPUAllocator()->raw_allocate(4096);
  const HardwareManager hw({.device = "cpu"});
  const uint64_t before = hw.memory_stats().allocated;
  at::getCPUAllocator()->raw_deallocate(earlier);
  EXPECT_EQ(hw.memory_stats().allocated, before);
  EXPECT_EQ(hw.utilization(), std::nullopt);
}

TEST(HardwareManager, PreparesModelsAndNestedData) {
  const HardwareManager hw({.device = test_device(), .channels_last = true});
  const auto placed = [&](const Tensor& t) {
    return t.device() == hw.device() && t.is_contiguous(at::MemoryFormat::ChannelsLast);
  };
  torch::nn::Conv2d conv(3, 4, 3);
  const Tensor held_by_an_optimizer = conv->weight;
  hw.prepare_model(*conv);
  EXPECT_TRUE(placed(held_by_an_optimizer));

  const Tensor image = at::randn({2, 3, 4, 5});
  using Sample =
      std::tuple<torch::data::Example<>, std::optional<Tensor>, std::string, std::vector<bool>>;
  const std::map<int, std::vector<Sample>> data{{7, {{{image, image}, image, "name", {true}}}}};
  const auto [example, optional, name, flags] = hw.prepare_data(data).at(7).at(0);
  EXPECT_TRUE(placed(example.data) && placed(example.target) && placed(optional.value_or(image)));
  EXPECT_TRUE(close(example.data, image, 0));
  EXPECT_EQ(name, "name");
  EXPECT_TRUE(std::get<0>(data.at(7)[0]).data.is_same(image));
  EXPECT_TRUE(placed(hw.prepare_data(torch::data::TensorExample(image)).data));
}

TEST(HardwareManager, PlacesGraphsAndFloat64ByDevice) {
  std::pair data{Graph(at::zeros({2, 3}, at::kLong), 1), at::zeros({1}, at::kDouble)};
  detail::Placement{at::kMeta}.place(data);
  EXPECT_TRUE(data.first.device().is_meta() && data.second.is_meta());
  torch::nn::Linear linear(2, 2);
  EXPECT_EQ(prepare_for_hardware(*linear), auto_device());
  EXPECT_EQ(linear->weight.device(), auto_device());
}

TEST(Autocast, Fp32HasNoAutocastAndNoScaler) {
  HardwareManager hw({.device = test_device(), .precision = Precision::FP32});
  const Tensor x = hw.prepare_data(at::ones({2, 2}));
  const AutocastGuard outer(hw.device().type(), Precision::FP16);
  {
    const auto scope = hw.autocast();
    EXPECT_EQ(x.mm(x).scalar_type(), at::kFloat);
  }
  EXPECT_EQ(x.mm(x).scalar_type(), at::kHalf);
  EXPECT_FALSE(hw.scaler().is_enabled());
}

TEST(Autocast, EachScopeSeesTheCurrentWeights) {
  HardwareManager hw({.device = test_device(), .precision = Precision::BF16});
  const Tensor x = hw.prepare_data(at::ones({1, 1}));
  const Tensor weight = x.clone().requires_grad_();
  const auto product = [&] {
    const auto scope = hw.autocast();
    return x.mm(weight);
  };
  EXPECT_EQ(product().scalar_type(), at::kBFloat16);
  weight.data().fill_(2);
  EXPECT_EQ(product().item<float>(), 2);

  // Even inside one long scope, and across a change of type.
  const auto scope = hw.autocast();
  torch::optim::SGD optimizer({weight}, 1.0);
  EXPECT_TRUE(hw.backward_and_step(product(), optimizer));
  EXPECT_EQ(product().item<float>(), 1);
  const AutocastGuard inner(hw.device().type(), Precision::FP16);
  EXPECT_EQ(x.mm(weight).scalar_type(), at::kHalf);
}

TEST(Autocast, AScopeWithinAnotherSeesWeightsThatChangedInIt) {
  const Tensor x = at::ones({1, 1}, test_device());
  const Tensor weight = x.clone().requires_grad_();
  const AutocastGuard outer(x.device().type(), Precision::FP16);
  EXPECT_EQ(x.mm(weight).item<float>(), 1);
  weight.data().fill_(2);
  {
    const AutocastGuard inner(x.device().type(), Precision::FP16);
    EXPECT_EQ(x.mm(weight).item<float>(), 2);
    weight.data().fill_(3);
  }
  EXPECT_EQ(x.mm(weight).item<float>(), 3);
}

}  // namespace
}  // namespace hearth::testing
