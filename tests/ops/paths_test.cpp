// Forcing and recording paths, and back ends that lack some kernels.
#include "support/paths.hpp"

#include <hearth/nn/gat_conv.hpp>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/cross_entropy.hpp>
#include <hearth/ops/detail/cpu_kernels.hpp>
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/linear.hpp>
#include <hearth/ops/norm.hpp>
#include <hearth/runtime/autocast.hpp>

#include <thread>

#include "emulator/device.hpp"
#include "support/threads.hpp"
#include "support/waits.hpp"

namespace hearth::testing {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;

/// Such as "gated_ffn cpu", for each report.
std::vector<std::string> paths_in(const PathRecorder& recorder) {
  std::vector<std::string> lines;
  for (const PathReport& report : recorder.reports())
    lines.push_back(c10::str(report.op, ' ', to_string(report.path)));
  return lines;
}

Tensor norm_then_ffn(const Tensor& x) {
  return gated_ffn(fused_rms_norm(x, at::ones({8})), at::ones({4, 8}), at::ones({8, 2}));
}

std::vector<std::string> paths_of_norm_then_ffn() {
  const PathRecorder recorder;
  norm_then_ffn(at::ones({3, 8}));
  std::vector<std::string> lines = paths_in(recorder);
  std::erase(lines, "ffn_product libtorch");
  return lines;
}

TEST(Paths, OneOpIsForcedAloneAndOnlyInTheScope) {
  {
    const PathGuard guard(Path::Composite, "gated_ffn");
    EXPECT_THAT(paths_of_norm_then_ffn(), ElementsAre("fused_rms_norm cpu", "gated_ffn composite"));
    {
      const PathGuard inner(Path::CpuKernel, "gated_ffn");
      EXPECT_THAT(paths_of_norm_then_ffn(), Each(EndsWith("cpu")));
    }
    EXPECT_THAT(paths_of_norm_then_ffn(), Contains("gated_ffn composite"));
    std::thread([] { EXPECT_THAT(paths_of_norm_then_ffn(), Each(EndsWith("cpu"))); }).join();
  }
  EXPECT_THAT(paths_of_norm_then_ffn(), ElementsAre("fused_rms_norm cpu", "gated_ffn cpu"));
}

TEST(Paths, AnOpsOwnGuardComesBeforeTheOneForAll) {
  const PathGuard exempt(Path::Auto, "gated_ffn");
  const PathGuard all(Path::Composite);
  EXPECT_THAT(paths_of_norm_then_ffn(), ElementsAre("fused_rms_norm composite", "gated_ffn cpu"));
}

TEST(Paths, AWrongNameOrPathIsRefused) {
  EXPECT_ERROR(PathGuard(Path::Composite, "ffn"), "gated_ffn");
  EXPECT_ERROR(PathGuard(Path::Composite, ""), "the ops that have paths are");
  const PathGuard guard(Path::GpuKernel, "gated_ffn");
  EXPECT_ERROR(norm_then_ffn(at::ones({3, 8})), "gated_ffn: the gpu path was forced, but");
}

TEST(Paths, ACheckpointReplaysUnderTheGuardsOfItsForward) {
  const Tensor x = at::randn({3, 8}).requires_grad_();
  const Tensor out = [&] {
    const PathGuard guard(Path::Composite, "fused_rms_norm");
    return checkpoint(norm_then_ffn, x);
  }();
  const PathRecorder recorder;
  out.sum().backward();
  EXPECT_THAT(paths_in(recorder),
              ElementsAre("fused_rms_norm composite", "gated_ffn cpu", "ffn_product libtorch"));
  EXPECT_THAT(paths_of_norm_then_ffn(), Each(EndsWith("cpu")));
}

TEST(Paths, RecordersOverlapAndSeeCallsThatGoToLibTorch) {
  const Tensor q = at::randn({1, 1, 4, 8});
  auto first = std::make_unique<PathRecorder>();
  sparse_attention(q, q, q, {});
  const PathRecorder second;
  const PathGuard guard(Path::LibTorch, "sparse_attention");
  sparse_attention(q, q, q, {});
  EXPECT_THAT(paths_in(*first), ElementsAre("sparse_attention cpu", "sparse_attention libtorch"));
  first.reset();
  fused_rms_norm(q, at::ones({8}));
  EXPECT_THAT(paths_in(second), ElementsAre("sparse_attention libtorch", "fused_rms_norm cpu"));
}

class Products : public ::testing::Test {
 protected:
  Products() { at::manual_seed(0); }

  struct Run {
    std::vector<Tensor> results;
    std::string path;
    int64_t libtorch_products;
  };

  /// The layer's output and gradients, and how its projection ran.
  static Run run(nn::GATConv& conv, const Tensor& x) {
    const Graph graph(at::arange(x.size(0)).expand({2, -1}).roll(1, 1), x.size(0));
    std::vector<Tensor> inputs = conv->parameters();
    if (x.requires_grad()) inputs.push_back(x);
    const PathRecorder recorder;
    const HostWaits seen;
    std::vector<Tensor> results = with_gradients({conv(x, graph)}, inputs);
    EXPECT_EQ(last_path().op, "gat_aggregate");
    return {std::move(results), paths_in(recorder).front(), seen.calls("aten::mm")};
  }
};

TEST_F(Products, TheProjectionTakesTheForcedPath) {
  nn::GATConv conv(nn::GATConvOptions(32, 8).heads(2));
  for (const auto& [nodes, usual] : {std::pair{1, "libtorch"}, {97, "libtorch"}, {1600, "cpu"}}) {
    const Tensor x = at::randn({nodes, 32}).requires_grad_();
    EXPECT_EQ(run(conv, x).path, c10::str("gat_projection ", usual));
    const Run plain = [&] {
      const PathGuard guard(Path::Composite);
      return run(conv, x);
    }();
    EXPECT_EQ(plain.path, "gat_projection composite");
    EXPECT_GT(plain.libtorch_products, 0);
    for (const std::string& isa : detail::cpu_kernel_isas()) {
      detail::set_cpu_kernel_isa(isa);
      const PathGuard guard(Path::CpuKernel, "gat_projection");
      const Run tiled = run(conv, x);
      EXPECT_EQ(tiled.path, "gat_projection cpu");
      EXPECT_EQ(tiled.libtorch_products, 0);
      expect_all_close(tiled.results, plain.results, 2e-5);
    }
  }
}

TEST_F(Products, ScoresComeFromTheInputOnceTheFeaturesOutgrowTheCache) {
  nn::GATConv conv(nn::GATConvOptions(8, 64).heads(4));
  for (const auto& [nodes, from_features] : {std::pair{4000, true}, {4200, false}}) {
    const Graph graph(at::randint(nodes, {2, int64_t{3} * nodes}, at::kLong), nodes);
    std::vector<Tensor> inputs = conv->parameters();
    inputs.push_back(at::randn({nodes, 8}).requires_grad_());
    const PathRecorder recorder;
    const auto actual = with_gradients({conv(inputs.back(), graph)}, inputs);
    EXPECT_EQ(std::ranges::count(paths_in(recorder), "gat_scores cpu"), from_features ? 1 : 0);

    const Tensor features = inputs.back().mm(conv->lin->weight.t()).view({nodes, 4, 64});
    const PathGuard reference(Path::Composite);
    const Tensor out = gat_aggregate(features, (features * conv->att_src).sum(2),
                                     (features * conv->att_dst).sum(2), graph.with_self_loops());
    expect_all_close(actual, with_gradients({out.flatten(1) + conv->bias}, inputs), 1e-4);
  }
}

TEST_F(Products, AProjectionThatCannotBeTiledThrowsOnlyIfForcedByName) {
  nn::GATConv conv(nn::GATConvOptions(700, 100));
  const PathGuard all(Path::CpuKernel);
  const PathRecorder recorder;
  EXPECT_EQ(run(conv, at::randn({5, 700})).path, "gat_projection libtorch");
  EXPECT_THAT(recorder.reports().front().detail, HasSubstr("too large to stay in cache"));
  const PathGuard own(Path::CpuKernel, "gat_projection");
  EXPECT_ERROR(run(conv, at::randn({5, 700})), "too large to stay in cache");
}

TEST_F(Products, TheFfnsProductTakesTheForcedPath) {
  // Any thread may take the FFN's tiles, and only this one's products are counted.
  const ThreadCount one(1);
  for (const auto& [tokens, usual] : {std::pair{1, "libtorch"}, {97, "libtorch"}, {600, "cpu"}}) {
    const auto in =
        leaves({at::randn({tokens, 16}), at::randn({64, 16}), at::randn({16, 32})}, at::kCPU);
    const auto run_ffn = [&](Path path) -> Run {
      const PathGuard guard(path, "ffn_product");
      const PathRecorder recorder;
      const HostWaits seen;
      std::vector<Tensor> results = with_gradients({gated_ffn(in[0], in[1], in[2])}, in);
      EXPECT_EQ(last_path().op, "gated_ffn");
      return {std::move(results), paths_in(recorder).back(), seen.calls("aten::mm")};
    };
    EXPECT_EQ(run_ffn(Path::Auto).path, c10::str("ffn_product ", usual));
    const Run plain = run_ffn(Path::LibTorch);
    const Run tiled = run_ffn(Path::CpuKernel);
    EXPECT_EQ(tiled.path, "ffn_product cpu");
    EXPECT_GT(plain.libtorch_products, 0);
    EXPECT_EQ(tiled.libtorch_products, 0);
    expect_all_close(tiled.results, plain.results, 2e-5);
  }
  const PathGuard guard(Path::CpuKernel, "ffn_product");
  const Tensor x = at::ones({4, 2}, at::kDouble);
  EXPECT_ERROR(gated_ffn(x, x, x.slice(0, 0, 2)), "its kernel is for float32");
}

TEST_F(Products, ThoseOfALinearLayerAndOfTheLossTakeTheForcedPath) {
  const auto in = leaves({at::randn({50, 24}), at::randn({70, 24})}, at::kCPU);
  const Tensor target = at::randint(70, {50}, at::kLong);
  for (const std::string name : {"mixed_linear", "loss_product"}) {
    const auto run_on = [&](Path path) -> Run {
      const PathGuard guard(path, name);
      const PathRecorder recorder;
      const HostWaits seen;
      std::vector<Tensor> results =
          with_gradients({name == "mixed_linear" ? mixed_linear(in[0], in[1])
                                                 : linear_cross_entropy(in[0], in[1], target)},
                         in);
      return {std::move(results), paths_in(recorder).back(), seen.calls("aten::mm")};
    };
    const Run plain = run_on(Path::LibTorch);
    const Run own = run_on(Path::CpuKernel);
    EXPECT_EQ(own.path, name + " cpu");
    EXPECT_EQ(plain.libtorch_products, 3);
    EXPECT_EQ(own.libtorch_products, 0);
    expect_all_close(own.results, plain.results, 2e-5);
  }
}

TEST_F(Products, ALinearLayerUnderAutocastIsRecordedAndCannotBeForced) {
  const Tensor x = at::randn({3, 200});
  const AutocastGuard autocast(at::kCPU, Precision::BF16);
  const PathRecorder recorder;
  const PathGuard all(Path::CpuKernel);
  EXPECT_EQ(mixed_linear(x, x).scalar_type(), at::kBFloat16);
  EXPECT_THAT(paths_in(recorder), ElementsAre("mixed_linear libtorch"));
  const PathGuard own(Path::CpuKernel, "mixed_linear");
  EXPECT_ERROR(mixed_linear(x, x), "autocast is on");
}

TEST_F(Products, ATallInputAvoidsMklOnAmdUnlessItHasOneOutput) {
  const auto path_of = [](int64_t rows, int64_t channels, int64_t outputs) {
    const PathRecorder recorder;
    mixed_linear(at::randn({rows, channels}), at::randn({outputs, channels}));
    return recorder.reports().front().path;
  };
#ifdef __x86_64__
  const bool mkl_is_slow =
      at::hasMKL() && __builtin_cpu_is("amd") && detail::cpu_kernel_isa() != "baseline";
#else
  const bool mkl_is_slow = false;
#endif
  EXPECT_EQ(path_of(600, 5, 7), mkl_is_slow ? Path::CpuKernel : Path::LibTorch);
  EXPECT_EQ(path_of(600, 5, 1), Path::LibTorch);
  EXPECT_EQ(path_of(400, 5, 7), Path::LibTorch);
}

TEST_F(Products, TheSparseProductTakesTheForcedPath) {
  for (const int64_t channels : {1, 7, 16, 75}) {
    const int64_t inputs = channels == 75 ? 603 : 20;  // Several threads transpose that weight.
    nn::GATConv conv(nn::GATConvOptions(inputs, channels).residual(true));
    const Tensor values = at::threshold(at::randn({30, inputs}), 1, 0);
    const std::vector<Tensor> expected = run(conv, values).results;
    for (const Tensor& x : {values.to_sparse(), values.to_sparse_csr()}) {
      for (const std::string& isa : detail::cpu_kernel_isas()) {
        detail::set_cpu_kernel_isa(isa);
        const Run tiled = run(conv, x);
        EXPECT_EQ(tiled.path, "sparse_product cpu");
        expect_all_close(tiled.results, expected, 2e-5);
      }
      const int64_t usual_products = run(conv, x).libtorch_products;
      const PathGuard guard(Path::Composite);
      const Run plain = run(conv, x);
      EXPECT_EQ(plain.path, "sparse_product composite");
      EXPECT_GT(plain.libtorch_products, usual_products);
      expect_all_close(plain.results, expected, 2e-5);
    }
  }
}

/// One call of each op, with its gradients. The last FFN has a norm, and the one before is dual.
std::vector<Tensor> call_every_op() {
  at::manual_seed(0);
  nn::GATConv conv(nn::GATConvOptions(8, 4).heads(2));
  const Tensor x = at::randn({20, 8}).requires_grad_();
  const Tensor q = x.view({1, 1, 20, 8});
  const Tensor gate_up = at::randn({8, 8}) / 3;
  const Tensor down = at::randn({8, 4});
  const FFNGemm gemm = detail::is_gpu(at::kCPU) ? FFNGemm::Dual : FFNGemm::Auto;
  return with_gradients(
      {conv(x, Graph(at::randint(20, {2, 60}, at::kLong), 20)),
       sparse_attention(q, q, q, AttentionMask::window(3, 0)), fused_rms_norm(x, at::ones({8})),
       gated_ffn(x, gate_up, down), gated_ffn(x, gate_up, down, {.gemm = gemm}),
       gated_ffn(x, gate_up, down, {.norm_weight = at::ones({8})})},
      {x});
}

struct Gap {
  const char* family;
  void (*remove)(kernels::KernelSet&);
  std::vector<std::string> fallbacks;
};

TEST(PartialBackEnd, FallsBackForTheMissingFamilyAlone) {
  const std::vector<Tensor> expected = call_every_op();
  const std::vector<Gap> gaps{
      {"attention", [](auto& set) { set.attention = nullptr; }, {"sparse_attention"}},
      {"dual_gemm", [](auto& set) { set.dual_gemm = nullptr; }, {"gated_ffn"}},
      {"ffn", [](auto& set) { set.ffn = nullptr; }, {"gated_ffn", "gated_ffn", "gated_ffn"}},
      {"gat", [](auto& set) { set.gat = nullptr; }, {"gat_aggregate"}},
      {"gat_scores", [](auto& set) { set.gat_scores = nullptr; }, {"gat_scores"}},
      {"norm", [](auto& set) { set.norm = nullptr; }, {"fused_rms_norm", "gated_ffn"}},
      {"planning", [](auto& set) { set.planning = nullptr; }, {}}};  // The host plans the mask.
  for (const Gap& gap : gaps) {
    SCOPED_TRACE(gap.family);
    kernels::KernelSet partial = *emulator::cards().front();
    gap.remove(partial);
    const emulator::ScopedCard card(partial);
    const std::string reason =
        c10::str("the ", partial.name, " back end has no ", gap.family, " kernels");
    const PathRecorder recorder;
    expect_all_close(call_every_op(), expected, 2e-3);
    std::vector<std::string> fallbacks;
    for (const PathReport& report : recorder.reports()) {
      if (report.path == Path::LibTorch || report.path == Path::GpuKernel) continue;
      EXPECT_EQ(report.detail, reason);
      fallbacks.push_back(report.op);
    }
    EXPECT_EQ(fallbacks, gap.fallbacks);
    if (gap.fallbacks.empty()) continue;
    const PathGuard guard(Path::GpuKernel);
    EXPECT_ERROR(call_every_op(), "the gpu path was forced, but " + reason);
  }
}

TEST(PartialBackEnd, ADeviceWithoutKernelsSaysSo) {
  struct NoKernels final : detail::DeviceBackend {
    NoKernels() { detail::install_backend(this); }
    ~NoKernels() override { detail::install_backend(nullptr); }
    [[nodiscard]] bool accepts(c10::Device device) const override { return device.is_cpu(); }
    void synchronize(c10::Device /*device*/) const override {}
  };
  const std::vector<Tensor> expected = call_every_op();
  const NoKernels backend;
  const PathRecorder recorder;
  expect_all_close(call_every_op(), expected, 2e-5);
  EXPECT_THAT(paths_in(recorder), Contains(EndsWith("composite")).Times(7));
  EXPECT_EQ(last_path().detail, "Hearth has no kernels for cpu devices");
}

TEST(Backends, DescribeDevicesThatAreNotHere) {
  const detail::DeviceBackend& gpu = detail::backend_of({c10::kCUDA, 0});
  EXPECT_TRUE(gpu.has_streams() && gpu.has_float64());
  EXPECT_EQ(gpu.kernel_path(), Path::GpuKernel);
  const detail::DeviceBackend& mps = detail::backend_of({c10::kMPS, 0});
  EXPECT_FALSE(mps.has_streams() || mps.has_float64());
  EXPECT_EQ(mps.kernel_path(), Path::Composite);
  EXPECT_EQ(detail::backend_of({c10::kXPU, 0}).kernels(), nullptr);
}

}  // namespace
}  // namespace hearth::testing
