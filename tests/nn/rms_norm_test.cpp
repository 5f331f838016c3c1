#include <hearth/nn/rms_norm.hpp>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/container/sequential.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using nn::RMSNorm;
using nn::RMSNormOptions;

TEST(RMSNorm, EqualsLibTorchsInOutputAndGradients) {
  for (const RMSNormOptions& options :
       {RMSNormOptions(8), RMSNormOptions({3, 8}), RMSNormOptions(8).eps(0.5),
        RMSNormOptions({3, 8}).elementwise_affine(false)}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
      RMSNorm norm(options);
      norm->to(dtype);
      // Small enough for the default eps to matter.
      const Tensor x = (at::randn({2, 3, 8}, dtype) * 1e-3).requires_grad_();
      std::vector<Tensor> inputs = norm->parameters();
      ASSERT_EQ(inputs.size(), options.elementwise_affine() ? 1 : 0);
      for (const Tensor& weight : inputs) weight.data().normal_();
      inputs.push_back(x);
      const Tensor out = norm(x);
      const Tensor expected = at::rms_norm(
          x, options.normalized_shape(),
          norm->weight.defined() ? std::optional(norm->weight) : std::nullopt, options.eps());
      EXPECT_TRUE(close(out, expected, tolerance_for(dtype)));
      const Tensor seed = at::randn_like(x);
      const auto grads = torch::autograd::grad({out}, inputs, {seed});
      const auto expected_grads = torch::autograd::grad({expected}, inputs, {seed});
      for (size_t i = 0; i < inputs.size(); ++i)
        EXPECT_TRUE(close(grads[i], expected_grads[i], tolerance_for(dtype)));

      const auto [normed, sum] = norm->add_and_norm(0.25 * x, 0.75 * x);
      EXPECT_TRUE(close(normed, expected, tolerance_for(dtype)));
      EXPECT_TRUE(close(1e3 * sum, 1e3 * x, tolerance_for(dtype)));
    }
  }
}

TEST(RMSNorm, IsClonedWithinASequential) {
  RMSNorm norm(4);
  norm->weight.data().fill_(2);
  const torch::nn::Sequential original(norm);
  const auto copy = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(original->clone());
  norm->reset_parameters();
  EXPECT_THAT(copy->named_parameters().keys(), ::testing::ElementsAre("0.weight"));
  EXPECT_TRUE(close(copy->forward(at::ones({1, 4})), at::full({1, 4}, 2.0)));
  EXPECT_TRUE(close(norm(at::ones({1, 4})), at::ones({1, 4})));
}

TEST(RMSNorm, NamesWhatIsWrong) {
  EXPECT_ERROR(RMSNorm(0), "normalized_shape is [0]");
  EXPECT_ERROR(RMSNorm(RMSNormOptions(4).eps(-1)), "eps is -1");
  RMSNorm norm(RMSNormOptions({2, 3}));
  EXPECT_ERROR(norm(at::ones({3, 2})), "x has shape [3, 2]; expected it to end in [2, 3]");
  EXPECT_ERROR(norm(at::ones({3})), "x has shape [3]");
  EXPECT_ERROR(norm(Tensor()), "x is undefined");
  EXPECT_ERROR(norm->add_and_norm(at::ones({2, 3}), at::ones({6})), "residual has shape [6]");
}

}  // namespace
}  // namespace hearth::testing
