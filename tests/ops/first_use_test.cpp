// What protects a user whose card we never saw.
#include <ATen/CPUGeneratorImpl.h>
#include <hearth/ops/gat.hpp>

#include <thread>

#include "emulator/device.hpp"
#include "support/paths.hpp"

namespace hearth::testing {
namespace {

const kernels::KernelSet& good_card() { return *emulator::cards().front(); }

/// A card whose forward kernel, or else whose backward kernel, ignores the negative slope.
template <bool InForward>
const kernels::KernelSet& broken_card() {
  static const kernels::gat::Kernels gat{
      [](const kernels::gat::Problem& given, const kernels::gat::Forward& f, void* stream) {
        auto p = given;
        if (InForward) p.negative_slope = 0;
        good_card().gat->forward(p, f, stream);
      },
      [](const kernels::gat::Problem& given, const kernels::gat::Backward& b, void* stream) {
        auto p = given;
        if (!InForward) p.negative_slope = 0;
        good_card().gat->backward(p, b, stream);
      }};
  static kernels::KernelSet card = good_card();
  card.gat = &gat;
  return card;
}

class FirstUse : public ::testing::Test, c10::WarningHandler {
 protected:
  std::vector<Tensor> run(at::ScalarType dtype = at::kFloat) {
    const auto in = leaves({x_.to(dtype), scores_, scores_}, at::kCPU);
    return with_gradients({gat_aggregate(in[0], in[1], in[2], graph_)}, in);
  }

  void expect_one_warning_and_the_composite_path(const char* cause) {
    for (int call = 0; call < 2; ++call) {
      expect_all_close(run(), expected, 1e-5);
      EXPECT_EQ(last_path().path, Path::Composite);
      EXPECT_THAT(last_path().detail, HasSubstr(cause));
    }
    EXPECT_THAT(warnings, ::testing::ElementsAre(HasSubstr(cause)));
    const PathGuard forced(Path::GpuKernel);
    EXPECT_ERROR(run(), cause);
  }

 private:
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  c10::WarningUtils::WarningHandlerGuard handler_{this};
  Graph graph_{at::randint(9, {2, 40}, at::kLong), 9};
  Tensor x_ = at::randn({9, 2, 8});
  Tensor scores_ = at::randn({9, 2});

 protected:
  std::vector<std::string> warnings;
  std::vector<Tensor> expected = run();
};

TEST_F(FirstUse, ChecksEachVariantOnceAndLeavesTheRandomStateAlone) {
  const emulator::ScopedCard card(good_card());
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const auto launches_of = [&](at::ScalarType dtype) {
    const int64_t before = emulator::launch_count();
    run(dtype);
    EXPECT_EQ(last_path().path, Path::GpuKernel);
    return emulator::launch_count() - before;
  };
  const int64_t first = launches_of(at::kFloat);
  const int64_t usual = launches_of(at::kFloat);
  EXPECT_GT(usual, 0);
  EXPECT_GT(first, usual);
  EXPECT_GT(launches_of(at::kBFloat16), usual);
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(state));
  EXPECT_TRUE(warnings.empty());
}

TEST_F(FirstUse, RaisesNoFalseAlarmForAnyVariant) {
  const emulator::ScopedCard card(good_card());
  const Graph graph(at::zeros({2, 1}, at::kLong), 1);
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const int64_t channels :
         {1, 2, 3, 7, 15, 31, 63, 127, 4, 8, 16, 32, 64, 128, 256, 512, 1024}) {
      gat_aggregate(at::ones({1, 1, channels}, dtype), at::ones({1, 1}), at::ones({1, 1}), graph);
    }
  }
  EXPECT_THAT(warnings, ::testing::IsEmpty());
}

TEST_F(FirstUse, AWrongForwardFallsBack) {
  const emulator::ScopedCard card(broken_card<true>());
  expect_one_warning_and_the_composite_path("differs from the composite path");
}

TEST_F(FirstUse, AWrongBackwardFallsBack) {
  const emulator::ScopedCard card(broken_card<false>());
  expect_one_warning_and_the_composite_path("differs from the composite path");
}

TEST_F(FirstUse, AFailedLaunchFallsBack) {
  const emulator::ScopedCard card(good_card(), {.fail_launches = true});
  expect_one_warning_and_the_composite_path("no kernel image");
}

TEST_F(FirstUse, AFullCardIsNoVerdict) {
  static kernels::gat::Kernels gat = *good_card().gat;
  static kernels::KernelSet full = good_card();
  full.gat = &gat;
  gat.forward = [](const auto&, const auto&, void*) { throw std::runtime_error("out of memory"); };
  const emulator::ScopedCard card(full);
  EXPECT_THROW(run(), std::runtime_error);
  gat.forward = good_card().gat->forward;
  run();
  EXPECT_EQ(last_path().path, Path::GpuKernel);
}

TEST_F(FirstUse, WaitsUntilAGraphCaptureIsOver) {
  const emulator::ScopedCard card(good_card());
  const int64_t before = emulator::launch_count();
  for (const auto& [capturing, path] :
       {std::pair{true, Path::Composite}, {false, Path::GpuKernel}, {true, Path::GpuKernel}}) {
    emulator::options().capturing = capturing;
    expect_all_close(run(), expected, 1e-5);
    EXPECT_EQ(last_path().path, path);
    EXPECT_EQ(emulator::launch_count() == before, path == Path::Composite);
  }
}

TEST_F(FirstUse, WorksUnderInferenceMode) {
  const emulator::ScopedCard card(good_card());
  const c10::InferenceMode inference;
  gat_aggregate(at::ones({1, 1, 4}), at::ones({1, 1}), at::ones({1, 1}),
                Graph(at::zeros({2, 1}, at::kLong), 1));
  EXPECT_EQ(last_path().path, Path::GpuKernel);
}

TEST_F(FirstUse, TwoThreadsMayStartAtOnce) {
  const emulator::ScopedCard card(good_card());
  const auto work = [&] {
    const PathGuard forced(Path::GpuKernel);
    for (int i = 0; i < 5; ++i) expect_all_close(run(), expected, 1e-5);
  };
  const std::jthread other(work);
  work();
}

}  // namespace
}  // namespace hearth::testing
