// What protects a user whose card we never saw.
#include <ATen/CPUGeneratorImpl.h>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/detail/gat_projection.hpp>
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/gat.hpp>
#include <hearth/ops/norm.hpp>

#include <future>

#include "attention/params.hpp"
#include "emulator/device.hpp"
#include "ffn/params.hpp"
#include "gat/params.hpp"
#include "norm/params.hpp"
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
  std::future<void> other = std::async(std::launch::async, work);
  work();
  other.get();
}

/// A copy of the good card's tables, in which a kernel can be replaced.
struct EditableCard {
  EditableCard() {
    set.gat = &gat;
    set.attention = &attention;
    set.ffn = &ffn;
    set.gat_scores = &gat_scores;
    set.norm = &norm;
    set.dual_gemm = &dual_gemm;
  }
  EditableCard(const EditableCard&) = delete;
  EditableCard& operator=(const EditableCard&) = delete;

  kernels::KernelSet set = good_card();
  kernels::gat::Kernels gat = *set.gat;
  kernels::attention::Kernels attention = *set.attention;
  kernels::ffn::Kernels ffn = *set.ffn;
  kernels::gat_scores::Kernels gat_scores = *set.gat_scores;
  kernels::norm::Kernels norm = *set.norm;
  kernels::dual_gemm::Kernels dual_gemm = *set.dual_gemm;
};

/// Makes `kernel` run on a first argument that `Spoil`, a lambda without captures, has changed.
/// One kernel may be broken at a time.
template <class Spoil, class First, class... Rest>
void break_kernel(void (*&kernel)(const First&, Rest...), Spoil /*spoil*/) {
  static void (*good)(const First&, Rest...);
  good = kernel;
  kernel = [](const First& given, Rest... rest) {
    First spoiled = given;
    Spoil{}(spoiled);
    good(spoiled, rest...);
  };
}

std::vector<Tensor> random_leaves(std::initializer_list<std::vector<int64_t>> shapes) {
  at::manual_seed(0);
  std::vector<Tensor> all;
  for (const auto& shape : shapes) all.push_back(at::randn(shape).requires_grad_());
  return all;
}

std::vector<Tensor> run_scores() {
  const auto in = random_leaves({{5, 3}, {8, 3}, {1, 2, 4}, {1, 2, 4}});
  const auto projected = detail::gat_project(in[0], in[1], in[2], in[3]);
  return with_gradients({projected.score_src, projected.score_dst}, in);
}

std::vector<Tensor> run_attention() {
  const auto in = random_leaves({{1, 1, 20, 16}, {1, 1, 20, 16}, {1, 1, 20, 16}, {20, 20}});
  return with_gradients({sparse_attention(in[0], in[1], in[2], {}, {.bias = in[3]})}, in);
}

std::vector<Tensor> run_norm() {
  const auto in = random_leaves({{5, 8}, {8}});
  return with_gradients({fused_rms_norm(in[0], in[1], 0.5)}, in);
}

template <FFNGemm Gemm>
std::vector<Tensor> run_ffn() {
  const auto in = random_leaves({{5, 8}, {16, 8}, {8, 8}, {8}, {16}});
  return with_gradients(
      {gated_ffn(in[0], in[1], in[2],
                 {.norm_weight = in[3], .eps = 0.5, .b_gate_up = in[4], .gemm = Gemm})},
      in);
}

/// A kernel that gives finite but wrong results, and a call that uses it.
struct Fault {
  const char* name;
  std::vector<Tensor> (*run)();
  void (*apply)(EditableCard&);
};

std::ostream& operator<<(std::ostream& out, const Fault& fault) { return out << fault.name; }

constexpr auto kSwapVectors = [](auto& p) { std::swap(p.side[0].vector, p.side[1].vector); };
constexpr auto kHalveScale = [](auto& p) { p.scale /= 2; };
constexpr auto kDropEps = [](auto& p) { p.eps = 0; };
constexpr auto kDropBias = [](auto& p) { p.bias = nullptr; };
template <bool InBackward>
constexpr auto kUseRelu = [](auto& p) {
  if ((p.grad_pre != nullptr) == InBackward) p.activation = kernels::ffn::Activation::Relu;
};

const Fault kFaults[] = {
    {"ScoresForward", run_scores,
     [](auto& c) { break_kernel(c.gat_scores.forward, kSwapVectors); }},
    {"ScoresBackward", run_scores,
     [](auto& c) { break_kernel(c.gat_scores.backward, kSwapVectors); }},
    {"AttentionForward", run_attention,
     [](auto& c) { break_kernel(c.attention.forward, kHalveScale); }},
    {"AttentionBackward", run_attention,
     [](auto& c) { break_kernel(c.attention.backward, kHalveScale); }},
    {"NormForward", run_norm, [](auto& c) { break_kernel(c.norm.forward, kDropEps); }},
    {"NormBackward", run_norm, [](auto& c) { break_kernel(c.norm.backward, kDropEps); }},
    {"FfnNorm", run_ffn<FFNGemm::Vendor>, [](auto& c) { break_kernel(c.norm.backward, kDropEps); }},
    {"GateForward", run_ffn<FFNGemm::Vendor>,
     [](auto& c) { break_kernel(c.ffn.gate, kUseRelu<false>); }},
    {"GateBackward", run_ffn<FFNGemm::Vendor>,
     [](auto& c) { break_kernel(c.ffn.gate, kUseRelu<true>); }},
    {"DualGemm", run_ffn<FFNGemm::Dual>,
     [](auto& c) { break_kernel(c.dual_gemm.forward, kDropBias); }},
};

class BrokenKernel : public FirstUse, public ::testing::WithParamInterface<Fault> {};
INSTANTIATE_TEST_SUITE_P(, BrokenKernel, ::testing::ValuesIn(kFaults),
                         ::testing::PrintToStringParamName());

TEST_P(BrokenKernel, IsRejectedWhereTheGoodOnePasses) {
  const auto forced = [] {
    const PathGuard guard(Path::GpuKernel);
    return GetParam().run();
  };
  const std::vector<Tensor> right = [&] {
    const emulator::ScopedCard card(good_card());
    return forced();
  }();
  EXPECT_THAT(warnings, ::testing::IsEmpty());
  EditableCard broken;
  GetParam().apply(broken);
  const emulator::ScopedCard card(broken.set);
  EXPECT_ERROR(forced(), "failed its first-use check: its result");
  expect_all_close(GetParam().run(), right, 1e-4);
  EXPECT_NE(last_path().path, Path::GpuKernel);
  EXPECT_THAT(warnings, ::testing::ElementsAre(HasSubstr("takes the slower composite path")));
}

TEST_F(FirstUse, TheDualGemmIsGivenAlignedRows) {
  EditableCard checking;
  break_kernel(checking.dual_gemm.forward, [](const kernels::ffn::DualGemmProblem& p) {
    for (const void* start : {p.x, p.weight}) EXPECT_EQ(reinterpret_cast<uintptr_t>(start) % 16, 0);
    EXPECT_EQ(p.width * sizeof(float) % 16, 0);
  });
  const auto misaligned = [](int64_t rows, int64_t width) {
    return at::randn({rows * width + 1}).slice(0, 1).view({rows, width});
  };
  for (const int64_t width : {7, 8}) {
    const std::array in{misaligned(5, width), misaligned(6, width), misaligned(width, 3)};
    const Tensor right = gated_ffn(in[0], in[1], in[2]);
    const emulator::ScopedCard card(checking.set);
    EXPECT_TRUE(close(gated_ffn(in[0], in[1], in[2], {.gemm = FFNGemm::Dual}), right, 2e-3));
    EXPECT_EQ(last_path().path, Path::GpuKernel);
  }
}

TEST_F(FirstUse, ItsLaunchesDoNotProveThatAnOpRan) {
  EditableCard idle;
  idle.norm.forward = [](const kernels::norm::Problem& p, void* stream) {
    if (p.rows > 1) good_card().norm->forward(p, stream);
  };
  const emulator::ScopedCard card(idle.set);
  const LaunchWatch watch;
  for (const int64_t rows : {1, 2, 1}) {
    fused_rms_norm(at::ones({rows, 8}), at::ones({8}));
    EXPECT_EQ(last_path().path, Path::GpuKernel);
    EXPECT_EQ(LaunchWatch::take_proof(), rows > 1);
    EXPECT_FALSE(LaunchWatch::take_proof());
  }
}

}  // namespace
}  // namespace hearth::testing
