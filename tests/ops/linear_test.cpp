// mixed_linear, and gated_activation, which stands between two of them in an adapted FFN.
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/linear.hpp>
#include <torch/autograd.h>

#include "support/paths.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

class GatedActivation : public OnEveryPath {};
RUN_ON_EVERY_PATH(GatedActivation);

class CpuProduct : public OnEveryPath {};
INSTANTIATE_TEST_SUITE_P(, CpuProduct, ::testing::ValuesIn(cpu_routes()),
                         ::testing::PrintToStringParamName());

struct ProductSize {
  int64_t rows;
  int64_t outputs;
  int64_t depth;
};

/// Few rows, with one task and several for their gradient; every edge of a tile; and several blocks
/// of rows, of columns and of the depth. The last two have so many rows that the weight's gradient
/// is cut into parts.
constexpr std::array<ProductSize, 15> kProductSizes{{{1, 301, 128},
                                                     {6, 70, 67},
                                                     {3, 9, 2131},
                                                     {7, 6, 131},
                                                     {2, 1, 1},
                                                     {0, 4, 16},
                                                     {3, 0, 5},
                                                     {3, 5, 0},
                                                     {17, 83, 37},
                                                     {64, 48, 32},
                                                     {1031, 9, 20},
                                                     {20, 1100, 33},
                                                     {21, 210, 801},
                                                     {2100, 19, 37},
                                                     {4300, 7, 16}}};

TEST_P(CpuProduct, TheProductAndItsGradientsMatchFloat64) {
  for (const auto stored : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const auto& [rows, outputs, depth] : kProductSizes) {
      SCOPED_TRACE(c10::str(stored, ' ', rows, ' ', outputs, ' ', depth));
      const Tensor weight = at::randn({outputs, depth}).to(stored);
      const std::vector<std::vector<Tensor>> layouts{
          {at::randn({1, rows, depth}), weight, at::randn({outputs})},
          {at::randn({depth, rows}).t(), weight.t().contiguous().t(), at::randn({rows, outputs})},
          {at::randn({rows, depth, 2}).select(2, 0), weight, at::randn({outputs})}};
      for (const std::vector<Tensor>& tensors : layouts) {
        std::vector<Tensor> in;
        for (const Tensor& tensor : tensors) in.push_back(tensor.detach().requires_grad_());
        const PathRecorder recorder;
        const auto actual = with_gradients({mixed_linear(in[0], in[1], in[2])}, in);
        EXPECT_EQ(recorder.reports().at(0).detail, GetParam().detail);
        const auto wide = leaves(tensors, at::kCPU, at::kDouble);
        const auto expected = with_gradients({at::linear(wide[0], wide[1]) + wide[2]}, wide);
        for (const size_t i : {0, 1, 3}) EXPECT_TRUE(close(actual[i], expected[i])) << i;
        EXPECT_TRUE(close(actual[2], expected[2], tolerance_for(stored)));
      }
    }
  }
}

TEST_P(CpuProduct, TheProductHasTheSameBitsOnAnyNumberOfThreads) {
  // The last three end in a tile of one row and one vector, for some thread counts and not others.
  for (const auto& [rows, outputs, depth] : {ProductSize{100, 150, 900},
                                             {7000, 20, 33},
                                             {2, 75, 1100},
                                             {517, 270, 100},
                                             {7, 33, 129},
                                             {1024, 7, 129}}) {
    const auto in = leaves({at::randn({rows, depth}), at::randn({outputs, depth})}, at::kCPU);
    std::vector<Tensor> first;
    for (const int threads : {1, 2, 7}) {
      const ThreadCount count(threads);
      const auto results = with_gradients({mixed_linear(in[0], in[1])}, in);
      if (first.empty()) first = results;
      for (size_t i = 0; i < first.size(); ++i)
        EXPECT_TRUE(results[i].equal(first[i])) << rows << " rows, " << threads << " threads";
    }
  }
}

TEST_P(CpuProduct, TheFfnHasTheSameBitsOnAnyNumberOfThreads) {
  const PathGuard guard(Path::CpuKernel, "ffn_product");
  // Widths for the packed product, and for the tiled one.
  for (const auto& [width, hidden] : {std::pair{23, 40}, {100, 270}, {16, 144}}) {
    for (const int64_t tokens : {7, 517}) {
      const auto in = leaves({at::randn({tokens, width}), at::randn({int64_t{2} * hidden, width}),
                              at::randn({width, hidden})},
                             at::kCPU);
      const auto run = [&](int threads) {
        const ThreadCount count(threads);
        return with_gradients({gated_ffn(in[0], in[1], in[2])}, in);
      };
      const std::vector<Tensor> alone = run(1);
      for (const int threads : {2, 7}) expect_all_close(run(threads), alone, 0);
    }
  }
}

TEST_P(CpuProduct, ADeepSumOfFewRowsKeepsItsPrecision) {
  constexpr int64_t kOutputs = 100'000;
  const auto in = leaves({at::zeros({2, 64})}, at::kCPU);
  const Tensor weight = at::rand({kOutputs, 64});
  const Tensor grad = at::rand({2, kOutputs});
  const Tensor actual = torch::autograd::grad({mixed_linear(in[0], weight)}, in, {grad})[0];
  const Tensor expected = grad.to(at::kDouble).mm(weight.to(at::kDouble));
  // One float32 sum over the whole depth is off by 1e-5.
  EXPECT_LT((actual / expected - 1).abs().max().item<double>(), 2e-6);
}

TEST_P(CpuProduct, TheProductCanBeChangedInPlaceAndDifferentiatedTwice) {
  const auto second_derivatives = [](const auto& linear, const std::vector<Tensor>& in) {
    const Tensor loss = linear(in[0], in[1], Tensor()).tanh_().sum();
    const auto first = torch::autograd::grad({loss}, in, {}, true, /*create_graph=*/true);
    return torch::autograd::grad({first[0].square().sum() + first[1].square().sum()}, in);
  };
  const auto in = leaves({at::randn({2, 9, 5}), at::randn({7, 5})}, at::kCPU);
  expect_all_close(second_derivatives(mixed_linear, in), second_derivatives(at::linear, in), 1e-4);
}

TEST_P(CpuProduct, TheFfnGivesLibTorchsResultOnEachOfItsProducts) {
  for (const int64_t tokens : {1, 3, 40}) {
    const auto in = leaves({at::randn({tokens, 130}), at::randn({2 * 70, 130}) / 10,
                            at::randn({130, 70}) / 10, at::randn({2 * 70}), at::randn({130})},
                           at::kCPU);
    const auto run = [&](Path path) {
      const PathGuard guard(path, "ffn_product");
      const GatedFFNOptions options{.residual = true, .b_gate_up = in[3], .b_down = in[4]};
      return with_gradients({gated_ffn(in[0], in[1], in[2], options)}, in);
    };
    expect_all_close(run(Path::CpuKernel), run(Path::LibTorch), 2e-5);
  }
}

TEST_P(GatedActivation, TheGateMatchesFloat64) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    for (const int64_t hidden : {24, 19, 0}) {
      if (!takes(dtype)) continue;
      const Tensor gate_up = at::randn({2 * hidden, 3, 2}).to(dtype).permute({2, 1, 0});
      const auto in = leaves({gate_up}, device());
      const auto actual = with_gradients({gated_activation(in[0])}, in);
      expect_route("gated_activation");
      const auto wide = leaves({gate_up}, at::kCPU, at::kDouble);
      const Tensor expected = at::silu(wide[0].slice(2, 0, hidden)) * wide[0].slice(2, hidden);
      expect_all_close(actual, with_gradients({expected}, wide), tolerance_for(dtype));
    }
  }
}

TEST(MixedLinear, AHalfPrecisionWeightTrainsWhatIsAroundItInFloat32) {
  const std::vector tensors{at::randn({2, 30, 20}), at::randn({12, 20}).to(at::kBFloat16),
                            at::randn({12})};
  const auto in = leaves(tensors, at::kCPU);
  const auto wide = leaves(tensors, at::kCPU, at::kDouble);
  const auto actual = with_gradients({mixed_linear(in[0], in[1], in[2])}, in);
  const auto expected = with_gradients({at::linear(wide[0], wide[1], wide[2])}, wide);
  for (const size_t i : {0, 1, 3}) EXPECT_TRUE(close(actual[i], expected[i])) << i;
  EXPECT_TRUE(close(actual[2], expected[2], 1e-2));
}

TEST(MixedLinear, NamesWhatIsWrong) {
  const Tensor x = at::randn({3, 4});
  EXPECT_ERROR(mixed_linear(x, at::randn({4, 3})), "weight has shape [4, 3]");
  EXPECT_ERROR(mixed_linear(x.to(at::kHalf), at::randn({2, 4})), "weight has type Float");
  EXPECT_ERROR(mixed_linear(x, at::randn({2, 4}), x[0]), "bias has shape [4]");
  EXPECT_ERROR(mixed_linear(x, at::randn({2, 4}), x), "bias has shape [3, 4]; expected [3, 2]");
  EXPECT_ERROR(gated_activation(x.t()), "gate_up has shape [4, 3]");
}

}  // namespace
}  // namespace hearth::testing
