#include <hearth/runtime/hardware_manager.hpp>

#include <random>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

constexpr int64_t kMiB = 1 << 20;

Tensor bytes(int64_t count) { return at::empty({count}, at::kByte); }

uint64_t kept(const HardwareManager& hw) {
  const MemoryStats stats = hw.memory_stats();
  return stats.reserved - stats.allocated;
}

TEST(MemoryReuse, KeepsLargeBlocksUntilTheCacheIsCleared) {
  const HardwareManager hw({.device = "cpu"});
  (void)bytes(1000);
  EXPECT_EQ(kept(hw), 0);
  const void* first = bytes(64 * kMiB).data_ptr();
  EXPECT_EQ(kept(hw), 64 * kMiB);
  {
    const Tensor similar = bytes(63 * kMiB);
    EXPECT_EQ(similar.data_ptr(), first);
    EXPECT_EQ(kept(hw), 0);
  }
  hw.clear_cache();
  EXPECT_EQ(kept(hw), 0);
}

TEST(MemoryReuse, CanBeTurnedOffAndEndsWithTheManager) {
  Tensor survivor;
  {
    const HardwareManager hw({.device = "cpu"});
    survivor = at::ones({kMiB});
    (void)bytes(8 * kMiB);
  }
  EXPECT_EQ(survivor.sum().item<int64_t>(), kMiB);
  survivor.reset();
  const HardwareManager hw({.device = "cpu", .memory_efficient = false});
  (void)bytes(8 * kMiB);
  EXPECT_EQ(kept(hw), 0);
}

TEST(MemoryReuse, KeptBlocksGiveWayWithinTheBudget) {
  const auto total =
      static_cast<double>(decide_settings(probe_hardware(), {"cpu"}).memory_budget.value);
  const HardwareManager hw({.device = "cpu", .memory_fraction = 100 * kMiB / total});
  (void)bytes(90 * kMiB);
  const Tensor other = bytes(20 * kMiB);
  EXPECT_LE(hw.memory_stats().reserved, hw.memory_stats().limit);
}

TEST(MemoryReuse, DoesNotGrowOverTenThousandStepsOfChangingShapes) {
  const HardwareManager hw({.device = "cpu"});
  std::mt19937 random(0);
  uint64_t most = 0;
  for (int step = 0; step < 10'000; ++step) {
    const int64_t size = 200'000 + static_cast<int64_t>(random() % (4 * kMiB));
    const std::array live{bytes(size), bytes(3 * size), bytes(size / 2)};
    most = std::max(most, hw.memory_stats().reserved);
  }
  EXPECT_GT(kept(hw), 0);
  EXPECT_LT(most, 2 * hw.memory_stats().peak);
}

}  // namespace
}  // namespace hearth::testing
