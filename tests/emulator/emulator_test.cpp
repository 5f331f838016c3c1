#include <ATen/core/dispatch/Dispatcher.h>

#include "emulator/device.hpp"
#include "emulator/faults.hpp"
#include "emulator/instructions.hpp"
#include "support/paths.hpp"
#include "support/tf32.hpp"

namespace hearth::testing {
namespace {

using emulator::Fault;

/// Whether the sample kernel gives the right sums on a card with this wave width.
bool sample_is_right(Fault fault, int wave, bool reverse = false) {
  const emulator::ScopedCard card(*emulator::cards().front(), {.reverse = reverse});
  const Tensor in = at::arange(emulator::kSampleThreads, at::kFloat);
  const Tensor out = at::empty_like(in);
  const auto run = wave == 32 ? kernels::gpu::emulated_sm80::run_sample
                              : kernels::gpu::emulated_cdna::run_sample;
  run(fault, in.const_data_ptr<float>(), out.mutable_data_ptr<float>());
  return out.equal(in.view({-1, wave}).sum(1).flip(0).repeat_interleave(wave));
}

TEST(Emulator, PassesACorrectKernelAndCatchesAMissingBarrier) {
  for (const int wave : {32, 64}) {
    for (const bool reverse : {false, true}) {
      EXPECT_TRUE(sample_is_right(Fault::None, wave, reverse));
      EXPECT_FALSE(sample_is_right(Fault::NoBarrier, wave, reverse));
    }
  }
}

TEST(Emulator, CatchesACopyThatIsNotCommittedOrNotWaitedFor) {
  for (const int wave : {32, 64}) EXPECT_FALSE(sample_is_right(Fault::LateWait, wave)) << wave;
  EXPECT_FALSE(sample_is_right(Fault::LateCommit, 32));
}

TEST(Emulator, CatchesAHardCodedWaveWidth) {
  EXPECT_TRUE(sample_is_right(Fault::Wave32, 32));
  EXPECT_FALSE(sample_is_right(Fault::Wave32, 64));
}

TEST(Emulator, TheSanitizerCatchesAnOverrun) {
  if (!emulator::is_sanitized()) GTEST_SKIP() << "runs in hearth_sanitized_tests";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(sample_is_right(Fault::OutputOverrun, 32), "heap-buffer-overflow");
}

TEST(Emulator, CatchesOverrunsAndABarrierInABranch) {
  if (emulator::is_sanitized()) GTEST_SKIP() << "the sanitizer would stop these first";
  const auto throws = [](const char* text) {
    return ::testing::ThrowsMessage<std::runtime_error>(HasSubstr(text));
  };
  EXPECT_THAT([] { sample_is_right(Fault::BarrierInBranch, 32); }, throws("deadlock"));
  EXPECT_THAT([] { sample_is_right(Fault::SharedOverrun, 32); }, throws("overran shared memory"));
  EXPECT_THAT([] { sample_is_right(Fault::NoWait, 32); }, throws("never waited for"));
  int overruns = 0;
  const auto usual = std::exchange(emulator::on_overrun, [&] { ++overruns; });
  EXPECT_FALSE(sample_is_right(Fault::OutputOverrun, 32));
  emulator::on_overrun = usual;
  EXPECT_EQ(overruns, 1);
}

TEST(Emulator, MatrixInstructionsFollowTheVendorsTables) {
  using emulator::MatrixUnit;
  SKIP_WITHOUT(public_data("matrix-lane-layouts.csv"));
  const std::map<std::string, MatrixUnit> units{{"sm80_mma_m16n8k16", MatrixUnit::MmaSync},
                                                {"cdna_mfma_16x16x16", MatrixUnit::Mfma},
                                                {"rdna3_wmma_16x16x16", MatrixUnit::WmmaRdna3},
                                                {"rdna4_wmma_16x16x16", MatrixUnit::WmmaRdna4}};
  std::ifstream table(public_data("matrix-lane-layouts.csv"));
  std::string line;
  std::getline(table, line);
  int checked = 0;
  for (; std::getline(table, line); ++checked) {
    std::ranges::replace(line, ',', ' ');
    std::string instruction;
    char matrix = 0;
    std::array<int, 4> n{};  // lane, element, row, column
    std::istringstream(line) >> instruction >> matrix >> n[0] >> n[1] >> n[2] >> n[3];
    const auto [row, column] = emulator::entry_of(units.at(instruction), matrix, n[0], n[1]);
    ASSERT_EQ(std::pair(row, column), std::pair(n[2], n[3])) << line;
  }
  EXPECT_EQ(checked, 512 + 768 + 1280 + 768);
}

class TileProduct : public OnEveryPath {};
INSTANTIATE_TEST_SUITE_P(, TileProduct, ::testing::ValuesIn(gpu_routes()),
                         ::testing::PrintToStringParamName());

TEST_P(TileProduct, IsExactOnSmallIntegers) {
  const auto probe = c10::Dispatcher::singleton()
                         .findSchemaOrThrow("hearth::_probe_tile", "")
                         .typed<Tensor(const Tensor&)>();
  const Tensor m = at::randint(-3, 4, {3, 16, 16});
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    EXPECT_TRUE(close(probe.call(m.to(device(), dtype)), m[0].mm(m[1].t()).mm(m[2]), 0)) << dtype;
  }
  const AllowTf32 tf32;
  EXPECT_TRUE(close(probe.call(m.to(device(), at::kFloat)), m[0].mm(m[1].t()).mm(m[2]), 0));
}

}  // namespace
}  // namespace hearth::testing
