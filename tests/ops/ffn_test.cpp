#include <hearth/ops/ffn.hpp>
#include <hearth/ops/norm.hpp>
#include <hearth/runtime/hardware_manager.hpp>

#include "support/paths.hpp"
#include "support/tf32.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

struct Case {
  Case(const CaseLine& c, at::ScalarType dtype) : line(c) {
    const int64_t width = c.count("width");
    const int64_t hidden = c.count("hidden");
    const auto values = [&](bool present, at::IntArrayRef shape, int64_t fan_in = 1) {
      const Tensor t = (at::randn(shape) / std::sqrt(fan_in)).to(dtype);
      if (!present) return Tensor();
      return c.flag("strided") ? at::stack({t, t}, -1).select(-1, 0) : t;
    };
    tensors = {
        values(true, {1, c.count("tokens"), width}), values(true, {2 * hidden, width}, width),
        values(true, {width, hidden}, hidden),       values(c.flag("norm"), {width}),
        values(c.flag("bias"), {2 * hidden}),        values(c.flag("bias"), {width})};
  }

  /// `frozen` is an input that needs no gradient.
  [[nodiscard]] std::vector<Tensor> run(c10::Device device, at::ScalarType dtype, bool gpu,
                                        int frozen = -1) const {
    const std::map<std::string, Activation> activations{{"silu", Activation::SiLU},
                                                        {"gelu", Activation::GELU},
                                                        {"gelu_tanh", Activation::GELUTanh},
                                                        {"relu", Activation::ReLU}};
    const auto in = leaves(tensors, device, dtype);
    auto trained = in;
    if (frozen >= 0) std::exchange(trained[frozen], Tensor()).requires_grad_(false);
    return with_gradients(
        {gated_ffn(in[0], in[1], in[2],
                   {in[3], line.flag("residual"), activations.at(line.word("activation")), 1e-3,
                    line.flag("recompute"), in[4], in[5],
                    gpu && line.flag("dual") ? FFNGemm::Dual : FFNGemm::Auto})},
        trained);
  }

  CaseLine line;
  std::vector<Tensor> tensors;
};

class Ffn : public OnEveryPath {
 protected:
  static bool on_gpu() { return GetParam().path == Path::GpuKernel; }
};
RUN_ON_EVERY_PATH(Ffn);

TEST_P(Ffn, MatchesFloat64OnEveryCase) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    for (const CaseLine& line : CaseLine::read("ffn")) {
      if (!takes(dtype)) continue;
      SCOPED_TRACE(c10::str(dtype, ' ', line.text()));
      const Case c(line, dtype);
      const auto actual = c.run(device(), dtype, on_gpu());
      expect_route("gated_ffn");
      const PathGuard reference(Path::Composite);
      expect_all_close(actual, c.run(device(), at::kDouble, false), tolerance_for(dtype));
    }
  }
}

TEST_P(Ffn, TheDualGemmRoundsToTf32OnlyWhereThatIsAllowed) {
  if (!has_tf32(GetParam())) GTEST_SKIP() << "is for a card with TF32";
  for (const CaseLine& line : CaseLine::read("ffn")) {
    if (!line.flag("dual")) continue;
    const Case c(line, at::kFloat);
    const Tensor exact = c.run(device(), at::kFloat, true)[0];
    const AllowTf32 tf32;
    const Tensor rounded = c.run(device(), at::kFloat, true)[0];
    expect_route("gated_ffn");
    EXPECT_TRUE(close(rounded, exact, 2e-3)) << line.text();
    EXPECT_FALSE(close(rounded, exact, 2e-6)) << line.text();
  }
}

TEST_P(Ffn, AFrozenInputLeavesTheOtherGradients) {
  const Case c(CaseLine::read("ffn").at(1), at::kFloat);
  const auto all = c.run(device(), at::kFloat, false);
  for (int frozen = 0; frozen < 6; ++frozen) {
    auto expected = all;
    expected.erase(expected.begin() + 1 + frozen);
    expect_all_close(c.run(device(), at::kFloat, false, frozen), expected, 1e-6);
  }
}

TEST_P(Ffn, ActivationsHoldFarFromZero) {
  // With these weights the output is activation(x[0]) * x[1].
  const Tensor gate =
      at::cat({at::linspace(-12, 12, 193), torch::tensor({-1e4, -100.0, 100.0, 1e4})});
  const Tensor x = at::stack({gate, at::ones_like(gate)}, 1);
  for (const Activation activation :
       {Activation::SiLU, Activation::GELU, Activation::GELUTanh, Activation::ReLU}) {
    const auto run = [&](at::ScalarType dtype) {
      const auto in = leaves({x, at::eye(2), at::ones({2, 1})}, device(), dtype);
      const Tensor out = gated_ffn(in[0], in[1], in[2], {.activation = activation});
      return with_gradients({out / in[0].detach().abs().amax(1, true)}, {in[0]});
    };
    const auto actual = run(at::kFloat);
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, run(at::kDouble), 2e-6);
  }
}

TEST_P(Ffn, TheNormsMatchTheirDefinition) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const auto& [rows, width] : {std::pair<int64_t, int64_t>{70, 64},
                                      {3, 1001},
                                      {35, 1032},
                                      {2, 2051},
                                      {3, 8216},
                                      {0, 5}}) {
      const std::vector tensors{at::randn({rows, width}).to(dtype),
                                at::randn({rows, width}).to(dtype), at::randn({width})};
      const auto in = leaves(tensors, device());
      const auto exact = leaves(tensors, device(), at::kDouble);
      const auto norm = [&](const Tensor& x) {
        return x * (x.square().mean(1, true) + 0.1).rsqrt() * exact[2];
      };
      const auto [out, sum] = add_rms_norm(in[0], in[1], in[2], 0.1);
      expect_route("add_rms_norm");
      expect_all_close(with_gradients({out, sum}, in),
                       with_gradients({norm(exact[0] + exact[1]), exact[0] + exact[1]}, exact),
                       tolerance_for(dtype));
      expect_all_close(with_gradients({fused_rms_norm(in[0], in[2], 0.1)}, {in[0], in[2]}),
                       with_gradients({norm(exact[0])}, {exact[0], exact[2]}),
                       tolerance_for(dtype));
      expect_route("fused_rms_norm");
    }
  }
}

TEST(FfnOnTheCpu, RepeatsBitForBitOnAnyNumberOfThreads) {
  // These take Hearth's own product, in four chunks of two tiles, and its panels are copied.
  const std::vector tensors{at::randn({1300, 272}), at::randn({608, 272}) / 16,
                            at::randn({272, 304}) / 16, at::randn({272})};
  const auto run = [&](at::ScalarType dtype) {
    const auto in = leaves(tensors, at::kCPU, dtype);
    return with_gradients({gated_ffn(in[0], in[1], in[2], {in[3], true})}, in);
  };
  const ThreadCount one(1);
  const auto alone = run(at::kFloat);
  for (const int count : {3, 5}) {  // The threads take whole chunks, and then share each tile.
    const ThreadCount threads(count);
    expect_all_close(run(at::kFloat), alone, 0);
  }
  const PathGuard reference(Path::Composite);
  expect_all_close(alone, run(at::kDouble), tolerance_for(at::kFloat));
}

TEST(FfnOnTheCpu, ItsThreadsWorkInInferenceMode) {
  const auto in =
      leaves({at::randn({1000, 10}), at::randn({40, 10}), at::randn({10, 20})}, at::kCPU);
  const Tensor expected = gated_ffn(in[0], in[1], in[2]);
  const ThreadCount two(2);
  const c10::InferenceMode inference;
  expect_all_close({gated_ffn(in[0], in[1], in[2])}, {expected.detach()}, 1e-5);
}

TEST(FfnOnTheCpu, SavesOnlyThePreActivationsOrNothing) {
  const HardwareManager hw({.device = "cpu"});
  const auto in = leaves(
      {at::randn({100, 16}), at::randn({96, 16}), at::randn({16, 48}), at::ones({16})}, at::kCPU);
  for (const bool recompute : {false, true}) {
    const uint64_t before = hw.memory_stats().allocated;
    const Tensor out =
        gated_ffn(in[0], in[1], in[2], {.norm_weight = in[3], .recompute = recompute});
    EXPECT_EQ(hw.memory_stats().allocated - before, out.nbytes() + (recompute ? 0 : 100 * 96 * 4));
  }
}

TEST(FfnArguments, BadTensorsAreNamed) {
  const Tensor x = at::ones({5, 4});
  const Tensor gate_up = at::ones({6, 4});
  const Tensor down = at::ones({4, 3});
  EXPECT_ERROR(gated_ffn(x, gate_up, down.t()), "w_down has shape [3, 4]");
  EXPECT_ERROR(gated_ffn(x, down.t(), down), "w_gate_up has shape [3, 4]; expected [6, 4]");
  EXPECT_ERROR(gated_ffn(x, gate_up.to(at::kHalf), down), "w_gate_up has type Half");
  EXPECT_ERROR(gated_ffn(x, gate_up, down, {.norm_weight = at::ones({3})}),
               "norm_weight has shape [3]");
  EXPECT_ERROR(gated_ffn(x, gate_up, down, {.b_gate_up = at::ones({3})}),
               "b_gate_up has shape [3]");
  EXPECT_ERROR(gated_ffn(x, gate_up, down, {.gemm = FFNGemm::Dual}), "the dual GEMM is for GPUs");
  EXPECT_ERROR(add_rms_norm(x, gate_up, x[0]), "add_rms_norm: residual has shape [6, 4]");
}

}  // namespace
}  // namespace hearth::testing
