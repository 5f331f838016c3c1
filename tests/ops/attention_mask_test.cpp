#include <hearth/ops/attention.hpp>
#include <hearth/runtime/hardware_manager.hpp>

#include "attention/params.hpp"
#include "emulator/device.hpp"
#include "support/paths.hpp"

namespace hearth::testing {
namespace {

TEST(AttentionMask, EachRuleKeepsWhatItsFormulaSays) {
  at::manual_seed(0);
  for (const auto& [queries, keys] :
       {std::pair<int64_t, int64_t>{1, 1}, {64, 64}, {130, 300}, {1, 500}, {413, 413}}) {
    const Tensor i = at::arange(queries).view({1, 1, -1, 1});
    const Tensor p = i + keys - queries;
    const Tensor j = at::arange(keys).view({1, 1, 1, -1});
    const Tensor packed = at::rand({2, keys}).lt(0.007).cumsum(1);
    const Tensor scattered = at::randint(3, {keys}, at::kInt);
    const Tensor lengths = torch::tensor({keys / 3, keys, int64_t{0}});
    const Tensor array = at::rand({2, 3, queries, keys}).lt(0.5);
    const auto same_id = [&](const Tensor& ids) {
      return ids.view({-1, 1, keys, 1}).slice(2, keys - queries).eq(ids.view({-1, 1, 1, keys}));
    };
    std::vector<std::pair<AttentionMask, Tensor>> table{
        {{}, j.ge(0)},
        {AttentionMask::causal(), j <= p},
        {AttentionMask::causal(Alignment::TopLeft), j <= i},
        {AttentionMask::window(150, 7), (j >= p - 150) & (j <= p + 7)},
        {AttentionMask::window(0, std::nullopt), j >= p},
        {AttentionMask::global_tokens({70, 0, 70, 299}),
         at::isin(j, torch::tensor({0, 70, 299})) | at::isin(p, torch::tensor({0, 70, 299}))},
        {AttentionMask::documents(packed), same_id(packed)},
        {AttentionMask::documents(scattered), same_id(scattered)},
        {AttentionMask::key_padding(lengths), j < lengths.view({3, 1, 1, 1})},
        {array, array},
        {array.narrow(2, 0, 1), array.narrow(2, 0, 1)},
        {(AttentionMask::causal() & array) | AttentionMask::documents(packed),
         ((j <= p) & array) | same_id(packed)}};
    for (const int64_t n : {1, 3, 64, 65, 200}) {
      table.emplace_back(AttentionMask::dilated(n), (p - j).remainder(n).eq(0));
      for (const int64_t width : {int64_t{1}, n / 2 + 1})
        table.emplace_back(AttentionMask::strided(n, width), j % n >= n - width);
      const Tensor layout = at::rand({1, 2, (queries + n - 1) / n, (keys + n - 1) / n}).lt(0.5);
      table.emplace_back(AttentionMask::blocks(layout, n), layout.repeat_interleave(n, 2)
                                                               .repeat_interleave(n, 3)
                                                               .slice(2, 0, queries)
                                                               .slice(3, 0, keys));
    }
    for (size_t row = 0; row < table.size(); ++row) {
      SCOPED_TRACE(c10::str("row ", row, " at ", queries, " x ", keys));
      const auto& [mask, formula] = table[row];
      const Tensor expected = formula.expand({-1, -1, queries, keys});
      EXPECT_TRUE(close(mask.to_dense(queries, keys), expected, 0));
      EXPECT_DOUBLE_EQ(mask.density(queries, keys), expected.to(at::kDouble).mean().item<double>());
    }
  }
}

TEST(AttentionMask, ANeighborhoodIsARectangleOfTheGrid) {
  // Whether two coordinates on an axis of `cells` are within a window of `size`.
  const auto near = [](const Tensor& query, const Tensor& key, int64_t size, int64_t cells,
                       GridBorder border) {
    Tensor first = query - size / 2;
    if (border == GridBorder::Shift) first = first.clamp(0, std::max<int64_t>(cells - size, 0));
    return (key >= first) & (key < first + size);
  };
  for (const auto& [rows, columns, height, width] :
       {std::array<int64_t, 4>{1, 1, 1, 1}, {20, 13, 7, 5}, {3, 70, 5, 9}, {90, 2, 3, 3}}) {
    const int64_t keys = rows * columns;
    for (const int64_t queries : {keys, keys / 3 + 1}) {
      const Tensor p = at::arange(keys - queries, keys).unsqueeze(1);
      const Tensor j = at::arange(keys);
      for (const GridBorder border : {GridBorder::Clip, GridBorder::Shift}) {
        SCOPED_TRACE(c10::str(rows, " x ", columns, " cells, ", queries, " queries"));
        const Tensor expected =
            near(p.floor_divide(columns), j.floor_divide(columns), height, rows, border) &
            near(p % columns, j % columns, width, columns, border);
        const auto mask = AttentionMask::neighborhood_2d(columns, height, width, border);
        EXPECT_TRUE(close(mask.to_dense(queries, keys)[0][0], expected, 0));
      }
    }
  }
}

TEST(AttentionMask, DrawsItself) {
  EXPECT_EQ((AttentionMask::window(3, 0) | AttentionMask::global_tokens({0, 1})).picture(10, 10, 5),
            "10 x 10, 62% kept\n#####\n#+...\n##+..\n#+#+.\n#.+#+\n");
}

TEST(AttentionMask, RefusesWhatDoesNotFit) {
  EXPECT_ERROR(AttentionMask::window(-1, 0), "a window reaches -1 keys");
  EXPECT_ERROR(AttentionMask::dilated(0), "step is 0");
  EXPECT_ERROR(AttentionMask::neighborhood_2d(8, 3, 4), "3 by 4; expected odd sizes");
  EXPECT_ERROR(AttentionMask::neighborhood_2d(8, 3, 3).density(20, 20), "whole rows of keys");
  EXPECT_ERROR(AttentionMask::documents(at::zeros({4})), "ids must be a tensor of integers");
  EXPECT_ERROR(AttentionMask::documents(at::zeros({4}, at::kLong)).density(5, 5), "4 document ids");
  EXPECT_ERROR(AttentionMask::key_padding(torch::tensor({2, 9})).density(5, 5), "lengths[1] is 9");
  EXPECT_ERROR(AttentionMask::key_padding(torch::tensor({2, 9})) &
                   AttentionMask::key_padding(torch::tensor({1, 2, 3})),
               "masks for 2 and 3 samples");
}

TEST(AttentionMask, PlanAndMemoryAreLinearInTheLength) {
  const HardwareManager hw({.device = "cpu", .threads = 1});
  const AttentionMask mask = AttentionMask::window(100, 0) | AttentionMask::global_tokens({0});
  for (const Path path : {Path::CpuKernel, Path::Composite}) {
    const PathGuard guard(path);
    const auto peak = [&](int64_t length) {
      const Tensor x = at::randn({1, 1, length, 8}).requires_grad_();
      hw.reset_peak_memory();
      const uint64_t before = hw.memory_stats().allocated;
      sparse_attention(x, x, x, mask, {.bias = x.select(3, 0).unsqueeze(2), .dropout_p = 0.1})
          .sum()
          .backward();
      return hw.memory_stats().peak - before;
    };
    EXPECT_LT(peak(8192), 9 * peak(1024));
  }
}

TEST(AttentionMask, OldPlansGoUnlessAGraphCapturedThem) {
  const emulator::ScopedCard card(*emulator::cards().front());
  const auto plan = [](int64_t reach, int64_t length) {
    return AttentionMask::window(reach, 0).plan(length, length, at::kCPU)[0];
  };
  const Tensor captured = plan(7, 100);
  emulator::options().capturing = true;
  EXPECT_TRUE(plan(7, 100).is_same(captured));
  emulator::options().capturing = false;
  const std::array plain{plan(7, 101), plan(8, 100)};
  for (int64_t other = 10; other < 80; ++other) {
    plan(7, other);
    plan(other, 1);
  }
  EXPECT_TRUE(plan(7, 100).is_same(captured));
  EXPECT_FALSE(plan(7, 101).is_same(plain[0]));
  EXPECT_FALSE(plan(8, 100).is_same(plain[1]));
}

TEST(AttentionMask, EqualRulesShareTheirPlans) {
  const auto plan = [](int64_t token, Alignment alignment) {
    return (AttentionMask::causal(alignment) | AttentionMask::global_tokens({token}))
        .plan(9, 20, at::kCPU)[0];
  };
  const Tensor first = plan(15, Alignment::TopLeft);
  EXPECT_TRUE(plan(15, Alignment::TopLeft).is_same(first));
  EXPECT_FALSE(plan(16, Alignment::TopLeft).is_same(first));
  EXPECT_FALSE(plan(15, Alignment::BottomRight).is_same(first));
}

TEST(AttentionPaths, TheFirstUseCheckRunsTheBuildThatTheCallWill) {
  using kernels::attention::Problem;
  using Build = std::tuple<int, bool, bool, at::Float32Precision>;
  static std::vector<Build> launched;
  static const kernels::KernelSet& good = *emulator::cards().front();
  static constexpr auto kCuda = at::Float32Backend::CUDA;
  static constexpr auto kMatmul = at::Float32Op::MATMUL;
  kernels::attention::Kernels watched = *good.attention;
  watched.forward = [](const Problem& p, const kernels::attention::Forward& f, void* stream) {
    launched.emplace_back(kernels::attention::gpu_head_size(p.width),
                          p.queries <= kernels::attention::kFewQueries, p.dropout.seed != nullptr,
                          at::globalContext().float32Precision(kCuda, kMatmul));
    good.attention->forward(p, f, stream);
  };
  kernels::KernelSet card = good;
  card.attention = &watched;
  const emulator::ScopedCard scope(card);
  const auto expect_one_check = [](int64_t queries, int64_t width, double dropout_p) {
    launched.clear();
    const Tensor x = at::ones({1, 1, queries, width});
    for (int call = 0; call < 2; ++call) sparse_attention(x, x, x, {}, {.dropout_p = dropout_p});
    EXPECT_EQ(last_path().path, Path::GpuKernel);
    ASSERT_EQ(launched.size(), 3);
    EXPECT_EQ(launched[0], launched[1]);
  };
  const at::Float32Precision before = at::globalContext().float32Precision(kCuda, kMatmul);
  at::globalContext().setFloat32Precision(kCuda, kMatmul, at::Float32Precision::IEEE);
  expect_one_check(20, 8, 0);
  expect_one_check(20, 8, 0.1);
  expect_one_check(1, 8, 0);
  expect_one_check(20, 65, 0);
  at::globalContext().setFloat32Precision(kCuda, kMatmul, at::Float32Precision::TF32);
  expect_one_check(20, kernels::attention::kMaxGpuHeadSize, 0);
  expect_one_check(20, 8, 0);
  at::globalContext().setFloat32Precision(kCuda, kMatmul, before);
}

TEST(AttentionPaths, AHeadTooWideForTheGpuKernelFallsBackAndSaysSo) {
  const emulator::ScopedCard card(*emulator::cards().front());
  const Tensor x = at::ones({1, 1, 3, 512});
  EXPECT_TRUE(close(sparse_attention(x, x, x, AttentionMask::window(1, 0)), x));
  EXPECT_EQ(last_path().path, Path::Composite);
  EXPECT_THAT(last_path().detail,
              HasSubstr(c10::str("head sizes up to ", kernels::attention::kMaxGpuHeadSize)));
}

TEST(AttentionPaths, OnTheCpuLibTorchTakesOnlyDenseAndPlainCausalCalls) {
  const Tensor x = at::randn({1, 2, 129, 16});
  for (const AttentionMask& mask :
       {AttentionMask(), AttentionMask::causal(), AttentionMask::window(500, 0),
        AttentionMask(at::ones({129, 129}, at::kBool).tril())}) {
    const Tensor expected = sparse_attention(x, x, x, mask);
    EXPECT_EQ(last_path().path, Path::CpuKernel);
    const PathGuard guard(Path::LibTorch);
    EXPECT_TRUE(close(sparse_attention(x, x, x, mask), expected));
    EXPECT_EQ(last_path().path, Path::LibTorch);
  }
  const PathGuard guard(Path::LibTorch);
  EXPECT_ERROR(sparse_attention(x, x, x, AttentionMask::window(127, 0)), "was forced");
  EXPECT_ERROR(sparse_attention(x, x, x, AttentionMask::window(std::nullopt, 1)), "was forced");
  EXPECT_ERROR(sparse_attention(x.narrow(2, 0, 5), x, x, AttentionMask::causal()), "was forced");
  EXPECT_ERROR(sparse_attention(x, x, x, {}, {.dropout_p = 0.1}), "was forced");
}

}  // namespace
}  // namespace hearth::testing
