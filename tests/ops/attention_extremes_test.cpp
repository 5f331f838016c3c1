// Attention on keys that no query sees, and on biases and scores at the ends of their range.
#include <ATen/autocast_mode.h>
#include <c10/core/Allocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <hearth/ops/attention.hpp>
#include <torch/csrc/autograd/autograd.h>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

/// The size of the largest tensor that this thread allocates in a scope.
class LargestAllocation {
 public:
  [[nodiscard]] int64_t bytes() const { return reporter_->largest; }

 private:
  struct Reporter : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void* /*pointer*/, int64_t size, size_t /*allocated*/,
                           size_t /*reserved*/, c10::Device /*device*/) override {
      largest = std::max(largest, size);
    }
    [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }
    int64_t largest = 0;
  };

  std::shared_ptr<Reporter> reporter_ = std::make_shared<Reporter>();
  c10::DebugInfoGuard guard_{c10::DebugInfoKind::PROFILER_STATE, reporter_};
};

class AttentionExtremes : public OnEveryPath {
 protected:
  /// The output and the gradients of q, k, v and the bias, which may be undefined.
  static std::vector<Tensor> results(const std::vector<Tensor>& tensors,
                                     const AttentionMask& mask) {
    const auto in = leaves(tensors, device());
    const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.bias = in[3]});
    expect_route("sparse_attention");
    return with_gradients({out}, in);
  }

  static std::vector<Tensor> in_float64(const std::vector<Tensor>& tensors,
                                        const AttentionMask& mask) {
    const PathGuard reference(Path::Composite);
    const auto in = leaves(tensors, at::kCPU, at::kDouble);
    return with_gradients({sparse_attention(in[0], in[1], in[2], mask, {.bias = in[3]})}, in);
  }

  /// Two heads that share their keys, and no bias.
  static std::vector<Tensor> random(int64_t queries, int64_t keys, int64_t width,
                                    at::ScalarType dtype) {
    return {at::randn({1, 2, queries, width}).to(dtype), at::randn({1, 1, keys, width}).to(dtype),
            at::randn({1, 1, keys, width}).to(dtype), Tensor()};
  }

  /// Spoils all that `mask` hides, and expects the same bits as before.
  static void expect_no_effect(std::vector<Tensor> in, const AttentionMask& mask) {
    const Tensor keep = mask.to_dense(in[0].size(2), in[1].size(2));
    const Tensor unseen = keep.any(2).any(1, /*keepdim=*/true).logical_not().unsqueeze(3);
    ASSERT_TRUE(unseen.any().item<bool>());
    const auto clean = results(in, mask);
    expect_all_close(clean, in_float64(in, mask), tolerance_for(in[0].scalar_type()));
    const Tensor kinds = at::tensor({NAN, INFINITY, -INFINITY, 3e38F});
    for (const int i : {1, 2}) {
      const Tensor junk = kinds.index({at::randint(4, {in[i].size(2), 1}, at::kLong)});
      in[i] = at::where(unseen, junk.to(in[i].scalar_type()), in[i]);
    }
    if (in[3].defined()) in[3] = in[3].masked_fill(keep.logical_not(), NAN);
    const auto spoiled = results(in, mask);
    for (size_t i = 0; i < clean.size(); ++i) EXPECT_TRUE(spoiled[i].equal(clean[i])) << i;
    for (const int i : {2, 3})
      EXPECT_FALSE(spoiled[i].cpu().masked_select(unseen).any().item<bool>()) << i;
    if (!in[3].defined()) return;
    EXPECT_FALSE(spoiled[4].cpu().masked_select(keep.logical_not()).any().item<bool>());
  }
};
RUN_ON_EVERY_PATH(AttentionExtremes);

TEST_P(AttentionExtremes, KeysThatNoQuerySeesHaveNoEffect) {
  constexpr int64_t kKeys = 150;
  for (const int64_t queries : {1, 70}) {
    const Tensor holes = at::rand({1, 1, 1, kKeys}).lt(0.6);
    for (const AttentionMask& mask :
         {AttentionMask::key_padding(at::tensor({101})), AttentionMask::window(40, 0),
          AttentionMask(holes), AttentionMask(at::rand({1, 2, queries, kKeys}).lt(0.5) & holes)}) {
      SCOPED_TRACE(mask.picture(queries, kKeys));
      for (const auto dtype : {at::kFloat, at::kBFloat16})
        expect_no_effect(random(queries, kKeys, 16, dtype), mask);
    }
  }
}

TEST_P(AttentionExtremes, KeysThatOnlyTheNextBlockOfQueriesSeesStay) {
  // Two blocks of queries meet each block of keys in another pair of empty, partial and full.
  const Tensor keep = at::zeros({128, 7 * 64}, at::kBool);
  int64_t block = 0;
  for (const auto& [upper, lower] : {std::pair{0.3, 0.0},
                                     {0.0, 0.3},
                                     {0.5, 0.5},
                                     {1.0, 0.3},
                                     {0.3, 1.0},
                                     {0.0, 1.0},
                                     {0.0, 0.5}}) {
    const Tensor columns = keep.narrow(1, 64 * block++, 64);
    columns.narrow(0, 0, 64).copy_(at::rand({64}).lt(upper));
    columns.narrow(0, 64, 64).copy_(at::rand({64}).lt(lower));
  }
  auto in = random(128, keep.size(1), 8, at::kHalf);
  in[0] = in[0].narrow(1, 0, 1);
  expect_no_effect(in, keep);
}

TEST_P(AttentionExtremes, HiddenKeysAndBiasesHaveNoEffectAtAnyHeadSize) {
  for (const auto& [queries, width] : {std::pair{20, 5}, {20, 72}, {2, 136}, {20, 256}}) {
    for (const auto dtype : {at::kFloat, at::kHalf}) {
      SCOPED_TRACE(c10::str(dtype, ", ", queries, " queries of ", width));
      auto in = random(queries, 40, width, dtype);
      in[3] = at::randn({1, 1, queries, 40}).to(dtype);
      expect_no_effect(in, AttentionMask::causal() & AttentionMask::strided(5, 3));
    }
  }
}

TEST_P(AttentionExtremes, ABiasRowOfTheLowestNumberKeepsItsKeys) {
  for (const auto& [dtype, lowest] :
       {std::pair<at::ScalarType, double>{at::kFloat, std::numeric_limits<float>::lowest()},
        {at::kBFloat16, std::numeric_limits<at::BFloat16>::lowest()},
        {at::kHalf, std::numeric_limits<at::Half>::lowest()},
        {at::kDouble, std::numeric_limits<double>::lowest()}}) {
    if (!takes(dtype)) continue;
    // A GPU splits the longer list of keys.
    for (const auto& [queries, keys] : {std::pair{3, 520}, {20, 70}}) {
      SCOPED_TRACE(c10::str(dtype, ", ", queries, " queries"));
      auto in = random(queries, keys, 16, dtype);
      // Half precision's lowest number is too small to swallow the scores.
      if (dtype == at::kHalf) in[0].select(2, 0).zero_();
      in[3] = at::zeros({queries, keys}, dtype);
      in[3][0].fill_(lowest);
      in[3][1].fill_(-INFINITY);
      in[3][2].narrow(0, 0, 66).fill_(lowest);
      const auto actual = results(in, {});
      const Tensor mean = in[2].to(at::kDouble).mean(2).expand({1, 2, 16});
      EXPECT_TRUE(close(actual[0].select(2, 0), mean, tolerance_for(dtype)));
      EXPECT_FALSE(actual[0].select(2, 1).any().item<bool>());
      expect_all_close(actual, in_float64(in, {}), tolerance_for(dtype));
    }
  }
}

TEST_P(AttentionExtremes, BackwardRoundsHugeScoresAsForwardDid) {
  for (const int64_t queries : {1, 4, 8, 16, 65}) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      SCOPED_TRACE(c10::str(dtype, ", ", queries, " queries"));
      auto in = random(queries, 70, 64, dtype);
      in[0] *= 1000;
      in[1] *= 1000;
      const auto actual = results(in, {});
      const auto exact = in_float64(in, {});
      for (const int i : {0, 3}) EXPECT_TRUE(close(actual[i], exact[i], tolerance_for(dtype))) << i;
      for (const int i : {1, 2}) EXPECT_LT(actual[i].abs().max().item<double>(), 0.1) << i;
    }
  }
}

TEST_P(AttentionExtremes, AnExpandedBiasAndItsGradientStaySmall) {
  if (!device().is_cpu()) GTEST_SKIP() << "watches the host's allocator";
  constexpr int64_t kLength = 640;
  auto tensors = random(kLength, kLength, 8, at::kBFloat16);
  tensors[0] = tensors[0].narrow(1, 0, 1);
  tensors[3] = at::randn({kLength}).to(at::kBFloat16);
  const AttentionMask mask = AttentionMask::window(3, 0);
  const auto expected = results(tensors, mask);
  for (const bool autocast : {false, true}) {
    const auto in = leaves(tensors, device());
    at::autocast::set_autocast_enabled(at::kCPU, autocast);
    const auto undo =
        c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
    const LargestAllocation largest;
    const Tensor bias = in[3].expand({1, 1, kLength, kLength});
    const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.bias = bias});
    expect_route("sparse_attention");
    expect_all_close(with_gradients({out}, in), expected, 0);
    EXPECT_GE(largest.bytes(), out.nbytes());
    EXPECT_LT(largest.bytes(), bias.numel() * bias.element_size() / 2);
  }
}

TEST_P(AttentionExtremes, TheGradientOfAnExpandedBiasIsThereForWhoeverAsks) {
  auto tensors = random(5, 9, 8, at::kFloat);
  const Tensor source = at::randn({2, 1, 9}).to(device()).requires_grad_();
  tensors[3] = source.expand({1, 2, 5, 9}).contiguous();
  const auto in = leaves(tensors, device());
  const auto loss = [&](const Tensor& bias) {
    const Tensor out = sparse_attention(in[0], in[1], in[2], {}, {.bias = bias});
    expect_route("sparse_attention");
    return out.square().sum();
  };
  const Tensor expected = torch::autograd::grad({loss(in[3])}, {in[3]})[0];
  const auto expanded = [&] { return source.expand({1, 2, 5, 9}); };
  const Tensor asked = expanded();
  EXPECT_TRUE(close(torch::autograd::grad({loss(asked)}, {asked})[0], expected));
  const Tensor retained = expanded();
  retained.retain_grad();
  loss(retained).backward();
  EXPECT_TRUE(close(retained.grad(), expected));
  const Tensor hooked = expanded();
  hooked.register_hook([](const Tensor& grad) { return grad * 2; });
  loss(hooked).backward();
  loss(expanded()).backward();
  EXPECT_TRUE(close(source.grad(), 4 * expected[0].sum(1, /*keepdim=*/true)));
  const Tensor leaf = expanded().detach().requires_grad_();
  EXPECT_TRUE(close(torch::autograd::grad({loss(leaf)}, {leaf})[0], expected));
}

TEST_P(AttentionExtremes, AHalfPrecisionBiasIsNotWidened) {
  if (!device().is_cpu()) GTEST_SKIP() << "watches the host's allocator";
  constexpr int64_t kLength = 320;
  auto in = random(kLength, kLength, 8, at::kHalf);
  in[0] = in[0].narrow(1, 0, 1);
  in[3] = at::randn({kLength, kLength}).to(at::kHalf);
  const AttentionMask mask = AttentionMask::window(3, 0);
  const auto expected = in_float64(in, mask);
  std::vector<Tensor> actual;
  {
    const LargestAllocation largest;
    actual = results(in, mask);
    EXPECT_GE(largest.bytes(), in[3].nbytes());  // Its gradient.
    EXPECT_LT(largest.bytes(), in[3].numel() * sizeof(float));
  }
  expect_all_close(actual, expected, tolerance_for(at::kHalf));
}

/// At this length a plane has 2^32 blocks, so a planner that looked at each would not end.
class LongMask : public ::testing::Test {
 protected:
  static constexpr int64_t kLength = 1 << 22;
  static constexpr int64_t kBlocks = kLength / 64;

  static int64_t blocks_kept(const AttentionMask& mask) {
    return mask.plan(kLength, kLength, at::kCPU)[1].numel();
  }
};

TEST_F(LongMask, AFewKeysForAllQueriesArePlannedByTheirBlocks) {
  const Tensor keys = at::zeros({2, 1, 1, kLength}, at::kBool);
  keys.select(3, 5).fill_(true);
  EXPECT_EQ(blocks_kept(AttentionMask::window(0, 0) | keys), 2 * (2 * kBlocks - 1));
}

TEST_F(LongMask, AFewQueriesForAllKeysArePlannedByTheirBlocks) {
  const Tensor queries = at::zeros({kLength, 1}, at::kBool);
  queries[70].fill_(true);
  EXPECT_EQ(blocks_kept(queries.expand({kLength, kLength})), kBlocks);
}

TEST_F(LongMask, ALayoutOfOneRowIsPlannedByItsBlocks) {
  const Tensor layout = at::zeros({1, kLength / 8}, at::kBool);
  layout.select(1, -1).fill_(true);
  EXPECT_EQ(blocks_kept(AttentionMask::blocks(layout, 8)), kBlocks);
}

TEST_F(LongMask, DocumentsThatShareAnIdArePlannedByTheirBlocks) {
  const Tensor ids = at::arange(kLength).div(64, "floor");
  EXPECT_EQ(blocks_kept(AttentionMask::documents(ids.remainder(kBlocks / 2))), 2 * kBlocks);
  constexpr int64_t kSeparators = 256;
  ids.view({kSeparators, -1}).select(1, 0).fill_(-1);
  EXPECT_EQ(blocks_kept(AttentionMask::documents(ids)), kBlocks + kSeparators * (kSeparators - 1));
}

TEST(ExpandedMask, KeepsWhatItsCopyKeeps) {
  at::manual_seed(0);
  const Tensor keep = at::rand({2, 1, 150, 1}).lt(0.5).expand({2, 1, 150, 200}).clone();
  keep.narrow(2, 0, 64).fill_(true);
  const Tensor expanded = keep.narrow(3, 0, 1).expand(keep.sizes());
  EXPECT_TRUE(AttentionMask(expanded).to_dense(150, 200).equal(keep));
  EXPECT_ERROR(AttentionMask(expanded).to_dense(150, 199), "ends in [150, 200]");
}

}  // namespace
}  // namespace hearth::testing
