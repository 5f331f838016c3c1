#include <hearth/ops/attention.hpp>

#include <random>

#include "support/paths.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

/// The definition, with the whole array of scores. It shares nothing with Hearth's paths.
Tensor dense_attention(const std::vector<Tensor>& in, const Tensor& keep) {
  const int64_t group = in[0].size(1) / in[1].size(1);
  Tensor scores = in[0].matmul(in[1].repeat_interleave(group, 1).mT()) / std::sqrt(in[0].size(3));
  if (in[3].defined()) scores = scores + in[3];
  const Tensor weights =
      scores.masked_fill(~keep.to(scores.device()), -1e300).softmax(3) * keep.to(scores.device());
  return weights.matmul(in[2].repeat_interleave(group, 1));
}

struct Case {
  std::vector<Tensor> tensors;  ///< q, k, v and the bias
  Tensor keep;
  double dropout = 0;

  /// Through mask_plan, which unlike AttentionMask keeps a mask's broadcast queries as they are.
  [[nodiscard]] std::vector<Tensor> run(c10::Device device, at::ScalarType dtype) const {
    auto& dispatcher = c10::Dispatcher::singleton();
    const auto plan = dispatcher.findSchemaOrThrow("hearth::mask_plan", "")
                          .typed<std::vector<Tensor>(const Tensor&)>()
                          .call(keep.to(device));
    const auto op =
        dispatcher.findSchemaOrThrow("hearth::sparse_attention", "")
            .typed<Tensor(const Tensor&, const Tensor&, const Tensor&, at::TensorList,
                          const std::optional<Tensor>&, std::optional<double>, double)>();
    const auto in = leaves(tensors, device, dtype);
    at::manual_seed(11);
    return with_gradients(
        {op.call(in[0], in[1], in[2], plan, in[3].defined() ? std::optional(in[3]) : std::nullopt,
                 {}, dropout)},
        in);
  }

  [[nodiscard]] std::vector<Tensor> expected(c10::Device device) const {
    const PathGuard reference(Path::Composite);
    if (dropout > 0) return run(device, at::kDouble);
    const auto in = leaves(tensors, device, at::kDouble);
    return with_gradients({dense_attention(in, keep)}, in);
  }
};

Case case_from(const CaseLine& c, at::ScalarType dtype) {
  const std::map<char, int64_t> sizes{{'b', c.count("batch")},
                                      {'h', c.count("heads")},
                                      {'g', c.count("key_heads")},
                                      {'q', c.count("queries")},
                                      {'k', c.count("keys")},
                                      {'d', c.count("width")},
                                      {'1', 1}};
  const auto values = [&](const std::string& letters) {
    if (letters == "none") return Tensor();
    std::vector<int64_t> shape;
    for (const char letter : letters) shape.push_back(sizes.at(letter));
    const Tensor t = at::randn(shape).to(dtype);
    return c.flag("strided") ? at::stack({t, t}, -1).select(-1, 0) : t;
  };
  const auto bound = [&](const char* name) {
    return c.count(name) < 0 ? std::nullopt : std::optional(c.count(name));
  };
  return {{values("bhqd"), values("bgkd"), values("bgkd"), values(c.word("bias"))},
          c.word("mask") == "window" ? AttentionMask::window(bound("left"), bound("right"))
                                           .to_dense(sizes.at('q'), sizes.at('k'))
                                     : values(c.word("mask")).gt(0.5),
          c.number("dropout")};
}

class Attention : public OnEveryPath {
 protected:
  static Tensor on_device(const Tensor& tensor) { return tensor.to(device()); }
};
RUN_ON_EVERY_PATH(Attention);

TEST_P(Attention, MatchesFloat64OnEveryCase) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    for (const CaseLine& line : CaseLine::read("attention")) {
      if (!takes(dtype) || (GetParam().path == Path::GpuKernel && line.count("width") > 256))
        continue;
      SCOPED_TRACE(c10::str(dtype, ' ', line.text()));
      const Case c = case_from(line, dtype);
      const auto actual = c.run(device(), dtype);
      expect_route("sparse_attention");
      expect_all_close(actual, c.expected(device()), tolerance_for(dtype));
    }
  }
}

TEST_P(Attention, MatchesFloat64OnRandomShapesAndMasks) {
  std::mt19937 random(3);
  const auto up_to = [&](int64_t n) { return static_cast<int64_t>(random() % n) + 1; };
  for (int round = 0; round < (is_emulated() ? 4 : 40); ++round) {
    const int64_t batch = up_to(2);
    const int64_t key_heads = up_to(2);
    const int64_t keys = up_to(220);
    const int64_t queries = up_to(keys);
    const int64_t width = up_to(40);
    const std::array masks{AttentionMask::causal(),
                           AttentionMask::window(up_to(90), up_to(30)),
                           AttentionMask::dilated(up_to(80)),
                           AttentionMask::strided(up_to(90) + 3, 3),
                           AttentionMask::global_tokens({0, up_to(keys) - 1}),
                           AttentionMask::documents(at::rand({batch, keys}).lt(0.02).cumsum(1)),
                           AttentionMask::key_padding(at::randint(keys + 1, {batch}, at::kLong))};
    const auto any = [&] { return masks.at(up_to(std::ssize(masks)) - 1); };
    const AttentionMask mask = (any() | any()) & any();
    SCOPED_TRACE(mask.picture(queries, keys));
    const Case c{{at::randn({batch, key_heads * up_to(2), queries, width}),
                  at::randn({batch, key_heads, keys, width}),
                  at::randn({batch, key_heads, keys, width}), Tensor()},
                 mask.to_dense(queries, keys)};
    const auto in = leaves(c.tensors, device());
    const auto actual = with_gradients({sparse_attention(in[0], in[1], in[2], mask)}, in);
    expect_route("sparse_attention");
    expect_all_close(actual, c.expected(device()), 2e-5);
  }
}

TEST_P(Attention, RepeatsBitForBitOnAnyNumberOfThreads) {
  if (GetParam().path == Path::Composite) GTEST_SKIP() << "keeps only LibTorch's guarantees";
  for (const CaseLine& line : CaseLine::read("attention")) {
    if (line.word("bias") == "none") continue;
    const Case c = case_from(line, at::kFloat);
    const ThreadCount one(1);
    const auto alone = c.run(device(), at::kFloat);
    const ThreadCount seven(7);  // More than there are key heads, so the threads share them.
    emulator::options().reverse ^= true;
    expect_all_close(c.run(device(), at::kFloat), alone, 0);
  }
}

TEST_P(Attention, ASampleThatIsAllPaddingGivesZerosAndFiniteGradients) {
  const auto in =
      leaves({at::randn({2, 2, 9, 8}), at::randn({2, 2, 9, 8}), at::randn({2, 2, 9, 8})}, device());
  const Tensor infinite = on_device(torch::tensor({0.0F, -INFINITY}).view({2, 1, 1, 1}));
  for (const Tensor& out :
       {sparse_attention(in[0], in[1], in[2], AttentionMask::key_padding(torch::tensor({5, 0}))),
        sparse_attention(in[0], in[1], in[2], {}, {.bias = infinite})}) {
    EXPECT_TRUE(close(out[1], at::zeros({2, 9, 8}), 0));
    for (const Tensor& result : with_gradients({out[0]}, in))
      EXPECT_TRUE(result.isfinite().all().item<bool>());
  }
}

TEST_P(Attention, OneCausalQuerySeesAllKeysUnlessAlignedTopLeft) {
  const Tensor v = on_device(at::arange(1.0, 5.0).view({1, 1, 4, 1}));
  const auto attend = [&](Alignment alignment) {
    return sparse_attention(v.narrow(2, 0, 1) * 0, v, v, AttentionMask::causal(alignment))
        .item<float>();
  };
  EXPECT_EQ(attend(Alignment::BottomRight), 2.5);
  EXPECT_EQ(attend(Alignment::TopLeft), 1);
}

TEST_P(Attention, LargeHalfPrecisionValuesDoNotOverflow) {
  const Tensor x = at::full({1, 1, 20, 64}, 40, at::kHalf);
  const auto in = leaves({x, x, x}, device());
  const auto results = with_gradients(
      {sparse_attention(in[0], in[1], in[2], AttentionMask::window(5, 0), {.scale = 1})}, in);
  EXPECT_TRUE(close(results[0], x, 0));
  for (const Tensor& result : results) EXPECT_TRUE(result.isfinite().all().item<bool>());
}

TEST_P(Attention, DropoutIsUnbiasedAndUncorrelated) {
  // With equal scores and one-hot values, the output is the dropout mask itself.
  const Tensor v = on_device(at::eye(32).expand({1, 2, 32, 32}));
  const Tensor mask =
      sparse_attention(v.new_zeros({1, 2, 1500, 32}), v, v, {}, {.dropout_p = 0.3})[0].cpu() * 32;
  EXPECT_NEAR(mask.eq(0).to(at::kFloat).mean().item<double>(), 0.3, 0.01);
  EXPECT_NEAR(mask.mean().item<double>(), 1, 0.01);
  EXPECT_TRUE(
      close(at::cat({mask[0], mask[1], mask[0].roll(1, 0)}, 1).t().corrcoef(), at::eye(96), 0.12));
}

TEST(AttentionArguments, BadTensorsAreNamed) {
  const Tensor x = at::ones({2, 4, 5, 8});
  EXPECT_ERROR(sparse_attention(x[0], x, x), "q has shape [4, 5, 8]");
  EXPECT_ERROR(sparse_attention(x, x.narrow(3, 0, 4), x), "k has shape [2, 4, 5, 4]");
  EXPECT_ERROR(sparse_attention(x, x, x.narrow(2, 0, 4)), "v has shape [2, 4, 4, 8]");
  EXPECT_ERROR(sparse_attention(x, x.narrow(1, 0, 3), x.narrow(1, 0, 3)), "k has 3 heads");
  EXPECT_ERROR(sparse_attention(x, x.to(at::kHalf), x), "k has type Half");
  EXPECT_ERROR(sparse_attention(x, x, x, {}, {.bias = at::ones({5, 4})}), "bias has shape [5, 4]");
  EXPECT_ERROR(sparse_attention(x, x, x, at::ones({5, 4}, at::kBool)),
               "ends in [5, 4]; expected [5, 5]");
  EXPECT_ERROR(sparse_attention(x, x, x, AttentionMask::key_padding(torch::tensor({1, 2, 3}))),
               "the mask is for [3, 1, 5, 5]");
  EXPECT_ERROR(sparse_attention(x, x, x, at::ones({5, 5})), "pass a bool tensor where true keeps");
  EXPECT_ERROR(sparse_attention(x, x, x, at::ones({2, 5, 5}, at::kBool)), "mask.unsqueeze(1)");
}

}  // namespace
}  // namespace hearth::testing
