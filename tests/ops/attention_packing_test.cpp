// Masks that scatter their entries, which the CPU kernel computes in an order of its own.
#include <hearth/ops/attention.hpp>
#include <hearth/runtime/hardware_manager.hpp>

#include "support/paths.hpp"
#include "support/threads.hpp"

namespace hearth::testing {
namespace {

using Plan = std::vector<Tensor>;

// Positions in a plan.
constexpr int kBits = 6;
constexpr int kPacked = 7;

struct Case {
  const char* name;
  AttentionMask mask;
  int64_t queries;
  int64_t keys;
  int64_t width = 16;
  int64_t key_heads = 1;

  [[nodiscard]] Plan plan() const { return mask.plan(queries, keys, at::kCPU); }

  [[nodiscard]] std::vector<Tensor> inputs(at::ScalarType dtype) const {
    return {at::randn({2, 2, queries, width}).to(dtype),
            at::randn({2, key_heads, keys, width}).to(dtype),
            at::randn({2, key_heads, keys, width}).to(dtype)};
  }
};

std::vector<Case> scattered_cases() {
  const auto dilated = AttentionMask::dilated(4) & AttentionMask::window(100, 100);
  const Tensor by_head = at::cat(
      {AttentionMask::dilated(3).to_dense(200, 200), AttentionMask::dilated(7).to_dense(200, 200)},
      1);
  return {
      {"a dilated window", dilated, 256, 256},
      {"the same as a tensor", dilated.to_dense(301, 301), 301, 301, 24, 2},
      {"fewer queries than keys", dilated, 67, 333, 7},
      {"more queries than keys", dilated & AttentionMask::causal(), 290, 170},
      {"full blocks", AttentionMask::dilated(2), 256, 256, 64},
      {"lists of several segments",
       AttentionMask::dilated(2) | AttentionMask::global_tokens({4310}), 200, 4400, 4},
      {"a mask for each head", by_head, 200, 200, 16, 2},
      {"padding", dilated & AttentionMask::key_padding(torch::tensor({0, 150})), 260, 260},
      {"a global token", dilated | AttentionMask::global_tokens({5}), 400, 400},
      {"a neighbourhood", AttentionMask::neighborhood_2d(23, 5, 3), 17 * 23, 17 * 23},
      {"a shifted one", AttentionMask::neighborhood_2d(24, 7, 7, GridBorder::Shift), 576, 576, 40},
      {"1% at random", at::rand({300, 300}).lt(0.01), 300, 300}};
}

std::vector<Tensor> attend(const std::vector<Tensor>& tensors, const Plan& plan, double dropout,
                           std::optional<at::ScalarType> dtype = {}) {
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow("hearth::sparse_attention", "")
                      .typed<Tensor(const Tensor&, const Tensor&, const Tensor&, at::TensorList,
                                    const std::optional<Tensor>&, std::optional<double>, double)>();
  const auto in = leaves(tensors, at::kCPU, dtype);
  at::manual_seed(11);
  return with_gradients({op.call(in[0], in[1], in[2], plan, {}, {}, dropout)}, in);
}

/// The same plan with its partial blocks emptied, so that only the packed plan is still right.
Plan packed_only(Plan plan) {
  EXPECT_GT(plan[kPacked].numel(), 0);
  EXPECT_GT(plan[kBits].numel(), 0);
  plan[kBits] = at::zeros_like(plan[kBits]);
  return plan;
}

class PackedAttention : public OnEveryPath {
 protected:
  static void expect_right(const Case& c, at::ScalarType dtype, double dropout) {
    SCOPED_TRACE(c10::str(c.name, ", ", dtype, ", dropout ", dropout));
    const std::vector<Tensor> in = c.inputs(dtype);
    const std::vector<Tensor> actual = attend(in, packed_only(c.plan()), dropout);
    expect_route("sparse_attention");
    const PathGuard reference(Path::Composite);
    expect_all_close(actual, attend(in, c.plan(), dropout, at::kDouble), tolerance_for(dtype));
  }
};
INSTANTIATE_TEST_SUITE_P(, PackedAttention, ::testing::ValuesIn(cpu_routes()),
                         ::testing::PrintToStringParamName());

TEST_P(PackedAttention, MatchesFloat64) {
  for (const Case& c : scattered_cases()) {
    for (const auto dtype : {at::kFloat, at::kBFloat16, at::kDouble}) expect_right(c, dtype, 0);
    expect_right(c, at::kFloat, 0.3);
  }
}

TEST_P(PackedAttention, TakesMoreQueriesThanItReordersAtOnce) {
  const auto mask = AttentionMask::dilated(8) & AttentionMask::window(120, 0);
  expect_right({"8,300 queries", mask, 8300, 8300, 4}, at::kFloat, 0);
}

TEST_P(PackedAttention, RepeatsBitForBitOnAnyNumberOfThreads) {
  for (const Case& c : scattered_cases()) {
    SCOPED_TRACE(c.name);
    const std::vector<Tensor> in = c.inputs(at::kFloat);
    const auto run = [&](int count) {
      const ThreadCount threads(count);
      const AttentionMask planned_anew = c.mask.to_dense(c.queries, c.keys);
      return attend(in, packed_only(planned_anew.plan(c.queries, c.keys, at::kCPU)), 0.1);
    };
    const std::vector<Tensor> alone = run(1);
    for (const int count : {3, 7}) expect_all_close(run(count), alone, 0);
  }
}

TEST_P(PackedAttention, IgnoresKeysThatNoQuerySees) {
  const Case c{"every fourth key", AttentionMask::strided(4, 1), 130, 260};
  std::vector<Tensor> in = c.inputs(at::kFloat);
  const std::vector<Tensor> expected = attend(in, packed_only(c.plan()), 0);
  for (const int keys_or_values : {1, 2}) in[keys_or_values].slice(2, 0, c.keys, 4).fill_(NAN);
  expect_all_close(attend(in, packed_only(c.plan()), 0), expected, 0);
}

TEST(PackedPlan, NeedsNoScratchForAllKeysOnEveryThread) {
  const HardwareManager hw({.device = "cpu", .threads = 1});
  const Case c{"long lists", AttentionMask::dilated(2), 128, 32768};
  const std::vector<Tensor> in = c.inputs(at::kFloat);
  const Plan plan = packed_only(c.plan());
  const auto peak = [&](int threads) {
    at::set_num_threads(threads);
    hw.reset_peak_memory();
    const uint64_t before = hw.memory_stats().allocated;
    attend(in, plan, 0);
    return hw.memory_stats().peak - before;
  };
  EXPECT_LT(peak(16), 3 * peak(2) / 2);
}

TEST(PackedPlan, IsLeftOutWhereItWouldSaveLittle) {
  const auto is_packed = [](const AttentionMask& mask, int64_t queries) {
    return mask.plan(queries, 1024, at::kCPU)[kPacked].numel() > 0;
  };
  at::manual_seed(0);
  EXPECT_FALSE(is_packed(AttentionMask::causal(), 1024));
  EXPECT_FALSE(is_packed(AttentionMask::window(255, 0), 1024));
  EXPECT_FALSE(is_packed(at::rand({1024, 1024}).lt(0.5), 1024));
  EXPECT_FALSE(is_packed(AttentionMask::dilated(4), 1));
  EXPECT_TRUE(is_packed(AttentionMask::dilated(4), 1024));
}

}  // namespace
}  // namespace hearth::testing
