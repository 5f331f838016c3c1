// Attention where the values, the strides or the precision are unusual.
#include <c10/util/ScopeExit.h>
#include <hearth/ops/attention.hpp>
#include <sys/mman.h>

#include "support/paths.hpp"
#include "support/tf32.hpp"

namespace hearth::testing {
namespace {

class AttentionRange : public OnEveryPath {
 protected:
  /// The output and the gradients of q, k and v, with the output's gradient times `loss_scale`.
  static std::vector<Tensor> results(const std::vector<Tensor>& in, const AttentionMask& mask,
                                     std::optional<double> scale, double loss_scale = 1) {
    const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.scale = scale});
    auto all = with_gradients({out * loss_scale}, in);
    for (Tensor& gradient : all) gradient = gradient.to(at::kDouble) / loss_scale;
    all[0] = out;
    return all;
  }

  static void expect_exact_enough(const std::vector<Tensor>& tensors, double tolerance,
                                  const AttentionMask& mask = {}, std::optional<double> scale = {},
                                  double loss_scale = 1) {
    const auto actual = results(leaves(tensors, device()), mask, scale, loss_scale);
    expect_route("sparse_attention");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, results(leaves(tensors, at::kCPU, at::kDouble), mask, scale),
                     tolerance);
  }

  static std::vector<Tensor> random(int64_t queries, int64_t keys, at::ScalarType dtype) {
    return {at::randn({1, 1, queries, 16}).to(dtype), at::randn({1, 1, keys, 16}).to(dtype),
            at::randn({1, 1, keys, 16}).to(dtype)};
  }
};
RUN_ON_EVERY_PATH(AttentionRange);

TEST_P(AttentionRange, TakesAnyScale) {
  for (const double scale : {-0.3, 0.0, 1e-42})
    expect_exact_enough(random(20, 70, at::kFloat), 2e-5, AttentionMask::causal(), scale);
}

TEST_P(AttentionRange, FollowsScoresThatRiseOrFallAlongTheKeys) {
  for (const double slope : {0.02, 0.5, -0.5}) {
    for (const auto dtype : {at::kFloat, at::kHalf}) {
      auto in = random(20, 270, dtype);
      in[0].select(3, 0).fill_(4);
      in[1].select(3, 0).copy_(at::arange(-135, 135) * slope);
      expect_exact_enough(in, dtype == at::kHalf ? 3e-2 : 3e-4);
    }
  }
}

TEST_P(AttentionRange, SmallHalfPrecisionGradientsSurvive) {
  // Most of ds is then subnormal in half precision, though the gradients are not.
  auto in = random(20, 200, at::kHalf);
  in[0] /= 16;
  in[1] *= 16;
  expect_exact_enough(in, 1e-2, {}, {}, 1.0 / 256);
}

TEST_P(AttentionRange, ManySmallHalfPrecisionWeightsCount) {
  // Beside the first key, each weight is subnormal in half precision. Together they hold 1.4%.
  const Tensor k = at::zeros({1, 1, 300, 8}, at::kHalf);
  k.select(2, 0).select(2, 0).fill_(10);
  const Tensor v = at::full_like(k, 100);
  v.select(2, 0).zero_();
  const auto in = leaves({at::ones({1, 1, 1, 8}, at::kHalf), k, v}, device());
  const double share = 299 / (299 + std::exp(10.0));
  EXPECT_TRUE(close(sparse_attention(in[0], in[1], in[2], {}, {.scale = 1}),
                    at::full({1, 1, 1, 8}, 100 * share), 4e-3));
  expect_route("sparse_attention");
}

TEST_P(AttentionRange, TakesRowsThatStartAnywhere) {
  auto in = random(20, 70, at::kHalf);
  for (Tensor& t : in) t = at::constant_pad_nd(t, {1, 2}).to(device()).narrow(3, 1, 16);
  expect_exact_enough(in, tolerance_for(at::kHalf));
}

TEST_P(AttentionRange, ReachesOffsetsPast32Bits) {
  if (!device().is_cpu() || GetParam().path == Path::Composite)
    GTEST_SKIP() << "is for kernels on memory that is reserved and not used";
  constexpr int64_t kFar = int64_t{1} << 32;
  constexpr int64_t kLength = 272;
  constexpr int64_t kRowStride = (1 << 23) - 64;  // The last rows lie past 2^31.
  constexpr size_t kBytes = 4 * kFar * sizeof(float);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const auto unmap = c10::make_scope_exit([&] { munmap(memory, kBytes); });
#ifdef MADV_NOHUGEPAGE
  madvise(memory, kBytes, MADV_NOHUGEPAGE);
#endif
  const Tensor all = at::from_blob(memory, {4 * kFar}, at::kFloat);
  // q, k, v and a bias for each key lie side by side.
  std::vector<Tensor> far;
  std::vector<Tensor> near;
  for (int64_t i = 0; i < 4; ++i) {
    const Tensor spread =
        all.as_strided({2, 1, kLength, i < 3 ? 8 : 1}, {kFar, 0, kRowStride, 1}, 8 * i);
    far.push_back(i < 3 ? spread : spread.mT());
    near.push_back(at::randn(far.back().sizes()));
    far.back().copy_(near.back());
  }
  const auto run = [](const std::vector<Tensor>& tensors) {
    const auto in = leaves(tensors, at::kCPU);
    return with_gradients(
        {sparse_attention(in[0], in[1], in[2], AttentionMask::window(3, 0), {.bias = in[3]})}, in);
  };
  const auto actual = run(far);
  expect_route("sparse_attention");
  expect_all_close(actual, run(near), 0);
}

TEST_P(AttentionRange, RoundsToTf32OnlyWhereThatIsAllowed) {
  if (!has_tf32(GetParam())) GTEST_SKIP() << "is for a card with TF32";
  for (const auto& [queries, width] : {std::pair{70, 24}, {3, 64}, {20, 72}, {3, 72}, {20, 136}}) {
    const std::vector in{at::randn({1, 2, queries, width}), at::randn({1, 1, 70, width}),
                         at::randn({1, 1, 70, width})};
    const auto exact = results(leaves(in, device()), AttentionMask::causal(), {});
    const AllowTf32 tf32;
    const auto rounded = results(leaves(in, device()), AttentionMask::causal(), {});
    expect_route("sparse_attention");
    expect_all_close(rounded, exact, 2e-3);
    for (size_t i = 0; i < exact.size(); ++i) EXPECT_FALSE(close(rounded[i], exact[i], 2e-5)) << i;
  }
}

}  // namespace
}  // namespace hearth::testing
