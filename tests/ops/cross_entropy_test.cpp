#include <hearth/ops/cross_entropy.hpp>

#include "support/paths.hpp"
#include "support/waits.hpp"

namespace hearth::testing {
namespace {

constexpr int64_t kIgnored = -100;

struct Head {
  Head(int64_t tokens, int64_t channels, int64_t classes, at::ScalarType dtype = at::kFloat)
      : tensors{at::randn({channels, tokens}).to(dtype).t(),
                (at::randn({classes, channels}) / std::sqrt(channels)).to(dtype),
                at::randn({classes}).to(dtype)},
        target(at::randint(classes, {tokens}, at::kLong)) {
    target.slice(0, 1, tokens, 3).fill_(kIgnored);
  }

  /// The loss, and then the gradients.
  [[nodiscard]] std::vector<Tensor> fused(c10::Device device,
                                          LinearCrossEntropyOptions options = {}) const {
    const auto in = leaves(tensors, device);
    options.bias = in[2];
    return with_gradients({linear_cross_entropy(in[0], in[1], target.to(device), options)}, in);
  }

  [[nodiscard]] std::vector<Tensor> expected(const LinearCrossEntropyOptions& options = {}) const {
    const auto in = leaves(tensors, at::kCPU, at::kDouble);
    const Tensor loss = at::cross_entropy_loss(at::linear(in[0], in[1], in[2]), target, {},
                                               static_cast<int64_t>(options.reduction),
                                               options.ignore_index, options.label_smoothing);
    return with_gradients({loss}, in);
  }

  std::vector<Tensor> tensors;
  Tensor target;
};

class CrossEntropy : public OnEveryPath {};
RUN_ON_EVERY_PATH(CrossEntropy);

TEST_P(CrossEntropy, MatchesTheUnfusedLossInFloat64) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    for (const auto reduction : {LossReduction::None, LossReduction::Mean, LossReduction::Sum}) {
      for (const auto& [classes, smoothing] : {std::pair{1, 0.0}, {37, 0.1}, {4500, 0.0}}) {
        if (!takes(dtype)) continue;
        SCOPED_TRACE(c10::str(dtype, " reduction ", static_cast<int>(reduction), ' ', classes));
        const Head head(5, 12, classes, dtype);
        const LinearCrossEntropyOptions options{.label_smoothing = smoothing,
                                                .reduction = reduction};
        const auto actual = head.fused(device(), options);
        expect_route("linear_cross_entropy");
        EXPECT_EQ(actual[0].scalar_type(), dtype == at::kDouble ? dtype : at::kFloat);
        expect_all_close(actual, head.expected(options), tolerance_for(dtype));
      }
    }
  }
}

TEST_P(CrossEntropy, SumsOverChunksAndRepeats) {
  if (is_emulated()) GTEST_SKIP() << "is too large for the emulator";
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const Head head(800, 2, 8200, dtype);  // Two chunks of the tokens that are not ignored.
    const LinearCrossEntropyOptions options{.reduction = LossReduction::Sum};
    const auto actual = head.fused(device(), options);
    expect_route("linear_cross_entropy");
    expect_all_close(actual, head.expected(options), tolerance_for(dtype));
    if (dtype == at::kFloat) expect_all_close(head.fused(device(), options), actual, 0);
  }
}

TEST_P(CrossEntropy, TakesHugeLogitsAndClassesThatAreRuledOut) {
  Head head(6, 4, 20);
  head.tensors[2] = head.tensors[2].round() + 4096;
  head.tensors[2].slice(0, 10).fill_(-INFINITY);
  head.target.clamp_max_(9);
  expect_all_close(head.fused(device()), head.expected(), 1e-3);
  expect_route("linear_cross_entropy");
}

TEST_P(CrossEntropy, AnIgnoredTokenReachesNothing) {
  Head head(6, 4, 20);
  head.target.masked_fill_(head.target == kIgnored, 7);
  const auto expected = head.expected({.ignore_index = 7});
  head.tensors[0][1].fill_(NAN);
  expect_all_close(head.fused(device(), {.ignore_index = 7}), expected, 2e-5);
  expect_route("linear_cross_entropy");

  head.target.fill_(kIgnored);
  for (const Head& nothing : {head, Head(0, 4, 20)}) {
    const auto results = nothing.fused(device());
    EXPECT_TRUE(results[0].isnan().item<bool>());
    for (size_t i = 1; i < results.size(); ++i) EXPECT_TRUE(results[i].eq(0).all().item<bool>());
    EXPECT_EQ(nothing.fused(device(), {.reduction = LossReduction::Sum})[0].item<float>(), 0);
  }
}

TEST_P(CrossEntropy, AHalfPrecisionHeadComputesInFloat32) {
  Head head(5, 12, 37, at::kBFloat16);
  head.tensors[0] = at::randn({5, 12});
  const auto actual = head.fused(device());
  expect_route("linear_cross_entropy");
  const auto expected = head.expected();
  EXPECT_TRUE(close(actual[0], expected[0]));
  EXPECT_TRUE(close(actual[1], expected[1]));
  EXPECT_EQ(actual[2].scalar_type(), at::kBFloat16);
  EXPECT_TRUE(close(actual[2], expected[2], 1e-2));
}

TEST_P(CrossEntropy, Float16KeepsSmallProbabilitiesUnderALossScale) {
  // The second class has a probability of 2e-9, which float16 holds only once it is scaled.
  const auto in = leaves({at::ones({1, 1}), torch::tensor({{0.0}, {-20.0}})}, device(), at::kHalf);
  constexpr double kLossScale = 65536;
  (linear_cross_entropy(in[0], in[1], at::zeros({1}, at::kLong).to(device())) * kLossScale)
      .backward();
  EXPECT_NEAR(in[1].grad()[1].item<double>() / (kLossScale * std::exp(-20.0)), 1, 1e-2);
}

TEST(CrossEntropyOp, AFrozenHeadCostsNoProductAndBackwardNone) {
  const Head head(6, 4, 20);
  for (const bool frozen : {false, true}) {
    const auto in = leaves(head.tensors, at::kCPU);
    in[1].requires_grad_(!frozen);
    const HostWaits watch;
    const Tensor loss = linear_cross_entropy(in[0], in[1], head.target);
    loss.backward({}, /*retain_graph=*/true);
    const Tensor once = in[0].grad().clone();
    loss.backward();
    EXPECT_EQ(watch.calls("aten::mm"), frozen ? 2 : 3);
    EXPECT_TRUE(close(in[0].grad(), 2 * once));
  }
}

TEST(CrossEntropyOp, NamesWhatIsWrong) {
  const Tensor x = at::randn({2, 3, 4});
  const Tensor weight = at::randn({9, 4});
  const Tensor target = at::zeros({2, 3}, at::kLong);
  for (const Path path : {Path::CpuKernel, Path::Composite}) {
    const PathGuard guard(path);
    EXPECT_ERROR(linear_cross_entropy(x, weight, target + 9), "token 0 is 9; expected 0 to 8");
    EXPECT_ERROR(linear_cross_entropy(x, weight, target - 1), "token 0 is -1");
  }
  EXPECT_ERROR(linear_cross_entropy(x, weight, target.t()), "target has shape [3, 2]");
  EXPECT_ERROR(linear_cross_entropy(x, weight, target.to(at::kFloat)), "target has type Float");
  EXPECT_ERROR(linear_cross_entropy(x, weight.t(), target), "weight has shape [4, 9]");
  EXPECT_ERROR(linear_cross_entropy(x, weight.to(at::kDouble), target), "weight has type Double");
  EXPECT_ERROR(linear_cross_entropy(x, weight, target, {.bias = weight[0]}), "bias has shape [4]");
  EXPECT_ERROR(linear_cross_entropy(x, weight, target, {.label_smoothing = 2}),
               "label_smoothing is 2");
}

}  // namespace
}  // namespace hearth::testing
