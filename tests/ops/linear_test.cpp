// mixed_linear, and gated_activation, which stands between two of them in an adapted FFN.
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/linear.hpp>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

class LinearParts : public OnEveryPath {};
RUN_ON_EVERY_PATH(LinearParts);

TEST_P(LinearParts, TheProductOfFewRowsMatchesFloat64) {
  if (GetParam().path != Path::CpuKernel) GTEST_SKIP() << "is for the CPU kernels";
  for (const auto stored : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const auto& [rows, outputs, depth] :
         {std::array<int64_t, 3>{1, 301, 128}, {7, 6, 37}, {2, 1, 1}, {0, 4, 16}}) {
      const Tensor x = at::randn({depth, rows, 1}).permute({2, 1, 0});
      const Tensor weight = at::randn({outputs, depth}).to(stored);
      const Tensor bias = at::randn({outputs}).to(stored);
      const PathRecorder recorder;
      EXPECT_TRUE(
          close(mixed_linear(x, weight, bias),
                at::linear(x.to(at::kDouble), weight.to(at::kDouble), bias.to(at::kDouble))));
      EXPECT_EQ(recorder.reports().at(0).detail, GetParam().detail);
    }
  }
}

TEST_P(LinearParts, TheFfnOfOneTokenEqualsThatOfMany) {
  if (GetParam().path != Path::CpuKernel) GTEST_SKIP() << "is for the CPU kernels";
  const Tensor x = at::randn({40, 130});
  const Tensor gate_up = at::randn({2 * 70, 130}) / 10;
  const Tensor down = at::randn({130, 70}) / 10;
  const GatedFFNOptions options{
      .residual = true, .b_gate_up = at::randn({2 * 70}), .b_down = at::randn({130})};
  const PathRecorder recorder;
  EXPECT_TRUE(close(gated_ffn(x.slice(0, 0, 3), gate_up, down, options),
                    gated_ffn(x, gate_up, down, options).slice(0, 0, 3)));
  EXPECT_EQ(std::ranges::count(recorder.reports(), Path::LibTorch, &PathReport::path), 1);
}

TEST_P(LinearParts, TheGateMatchesFloat64) {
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
  EXPECT_ERROR(gated_activation(x.t()), "gate_up has shape [4, 3]");
}

}  // namespace
}  // namespace hearth::testing
