// Masks that are planned on a GPU: the same lists as the host's, and no waiting.
#include <ATen/CPUGeneratorImpl.h>
#include <hearth/ops/attention.hpp>
#include <torch/autograd.h>

#include <numeric>
#include <random>

#include "attention/plan_params.hpp"
#include "emulator/device.hpp"
#include "support/paths.hpp"
#include "support/waits.hpp"

namespace hearth::testing {
namespace {

using kernels::attention::kBlock;
using kernels::attention::kFull;
using Plan = std::vector<Tensor>;
using ::testing::IsEmpty;

constexpr int kBits = 6;  // Before it come the offsets, blocks and patterns of each side.

/// One side of a plan without its numbering: the offsets, the blocks, and each entry's pattern.
std::vector<Tensor> contents(const Plan& plan, int side) {
  const Tensor offsets = plan[3 * side].cpu();
  const auto used = offsets[-1].item<int64_t>();
  const Tensor patterns = plan[3 * side + 2].cpu().narrow(0, 0, used).to(at::kLong);
  return {offsets, plan[3 * side + 1].cpu().narrow(0, 0, used), patterns.eq(kFull),
          plan[kBits].cpu().view({-1, 2 * kBlock}).index({patterns.index({patterns.ne(kFull)})})};
}

void expect_same_effect(const Plan& actual, const Plan& expected) {
  for (const int side : {0, 1}) {
    const std::vector<Tensor> found = contents(actual, side);
    const std::vector<Tensor> wanted = contents(expected, side);
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_TRUE(found[i].equal(wanted[i])) << "array " << i << " of side " << side;
    EXPECT_FALSE(actual[3 * side + 1].slice(0, found[1].numel()).any().item<bool>());
  }
}

int64_t bytes_of(const Plan& plan) {
  int64_t bytes = 0;
  for (const Tensor& tensor : plan) bytes += static_cast<int64_t>(tensor.nbytes());
  return bytes;
}

/// The same masks for the same seed, with their tensors on a device.
class RandomMasks {
 public:
  RandomMasks(uint64_t seed, c10::Device device)
      : numbers_(seed), tensors_(at::detail::createCPUGenerator(seed)), device_(device) {}

 private:
  std::mt19937_64 numbers_;
  at::Generator tensors_;
  c10::Device device_;

  int64_t up_to(int64_t n) { return static_cast<int64_t>(numbers_() % n) + 1; }
  /// Often a multiple of the block size, or next to one.
  int64_t length() { return up_to(2) == 1 ? up_to(330) : kBlock * up_to(5) + up_to(3) - 2; }
  std::optional<int64_t> bound() {
    return up_to(4) == 1 ? std::nullopt : std::optional(length() - 1);
  }
  int64_t one_or(int64_t n) { return up_to(2) == 1 ? 1 : n; }
  Tensor flips(at::IntArrayRef shape, double p) {
    return at::rand(shape, tensors_).lt(p).to(device_);
  }

  AttentionMask rule() {
    switch (up_to(queries <= keys ? 10 : 7)) {
      case 1: return AttentionMask::window(bound(), bound());
      case 2: return AttentionMask::window(bound(), 0, Alignment::TopLeft);
      case 3: return AttentionMask::dilated(length());
      case 4: {
        const int64_t stride = length();
        return AttentionMask::strided(stride, up_to(stride));
      }
      case 5: return AttentionMask::global_tokens({length() - 1, length(), up_to(keys) - 1});
      case 6:
        return AttentionMask::key_padding(
            at::randint(keys + 1, {one_or(2)}, tensors_, at::kInt).to(device_));
      case 7: {
        const int64_t size = std::array{1, 1, 5, 24, 64, 128}.at(up_to(6) - 1);
        const int64_t rows = one_or(kernels::ceil_div(queries, size));
        const double share = std::array{0.0002, 0.5, 0.9998}.at(size == 1 ? up_to(3) - 1 : 1);
        return AttentionMask::blocks(
            flips({one_or(2), one_or(3), rows, kernels::ceil_div(keys, size)}, share), size);
      }
      case 8: return AttentionMask::documents(flips({one_or(2), keys}, 0.01).cumsum(1));
      case 9:
        return AttentionMask::neighborhood_2d(std::gcd(keys, up_to(2) == 1 ? 60 : 64 * 63 * 65),
                                              2 * up_to(6) - 1, 2 * up_to(6) - 1,
                                              up_to(2) == 1 ? GridBorder::Clip : GridBorder::Shift);
      default: return AttentionMask::documents(flips({keys}, 0.02).cumsum(0).remainder(2));
    }
  }

 public:
  const int64_t queries = up_to(5) == 1 ? 1 : length();
  const int64_t keys = length();

  AttentionMask of(int64_t rules) {
    if (rules == 1) return rule();
    const int64_t on_the_left = up_to(2) == 1 ? rules / 2 : up_to(rules - 1);
    const AttentionMask left = of(on_the_left);
    const AttentionMask right = of(rules - on_the_left);
    return up_to(2) == 1 ? left & right : left | right;
  }
};

class DevicePlanner : public ::testing::TestWithParam<Route> {};
INSTANTIATE_TEST_SUITE_P(, DevicePlanner, ::testing::ValuesIn(gpu_routes()),
                         ::testing::PrintToStringParamName());

TEST_P(DevicePlanner, MatchesTheHostOnRandomMasks) {
  const c10::Device device = GetParam().device;
  const uint64_t first_seed = std::hash<std::string>()(GetParam().name) % 1000 * 1000;
  const auto draw = [](uint64_t seed, c10::Device on) {
    RandomMasks masks(seed, on);
    const int64_t rules = std::array{1, 1, 2, 3, 5, kernels::planning::kMaxRules}.at(seed % 6);
    return masks.of(rules).plan(masks.queries, masks.keys, on);
  };
  constexpr int kRounds = 120;
  std::vector<Plan> expected;
  for (int round = 0; round < kRounds; ++round)
    expected.push_back(draw(first_seed + round, at::kCPU));

  const auto entered = GetParam().enter();
  (void)AttentionMask::key_padding(torch::tensor({1})).plan(1, 1, device);  // The first-use check.
  for (int round = 0; round < kRounds; ++round) {
    SCOPED_TRACE(c10::str("seed ", first_seed + round));
    Plan actual;
    {
      const HostWaits waits;
      actual = draw(first_seed + round, device);
      EXPECT_THAT(waits.names(), IsEmpty());
      EXPECT_EQ(waits.calls("aten::cumsum_"), 1) << "the host made this plan";
    }
    expect_same_effect(actual, expected[round]);
  }
}

TEST_P(DevicePlanner, SpareEntriesAddNothingToABiasGradient) {
  const std::vector<Tensor> values{at::randn({2, 1, 130, 8}), at::randn({2, 1, 130, 130})};
  const auto run = [&](c10::Device device) {
    const auto in = leaves(values, device);
    const Tensor ids = torch::tensor({{64}, {100}}).le(at::arange(130)).to(device, at::kLong);
    return with_gradients(
        {sparse_attention(in[0], in[0], in[0], AttentionMask::documents(ids), {.bias = in[1]})},
        in);
  };
  const std::vector<Tensor> expected = run(at::kCPU);
  const auto entered = GetParam().enter();
  const PathGuard forced(Path::GpuKernel);
  expect_all_close(run(GetParam().device), expected, 1e-4);
}

class PlansOnAGpu : public ::testing::Test {
 protected:
  /// Forward and backward.
  static void attend(int64_t queries, int64_t keys, const AttentionMask& mask) {
    const auto in = leaves({at::randn({2, 1, queries, 8}), at::randn({2, 1, keys, 8})}, at::kCPU);
    with_gradients({sparse_attention(in[0], in[1], in[1], mask)}, in);
  }

 private:
  emulator::ScopedCard card_{*emulator::cards().front()};
};

TEST_F(PlansOnAGpu, ANewMaskForEachBatchMakesTheHostWaitForNothing) {
  attend(70, 70, AttentionMask::key_padding(torch::tensor({70, 3})));
  const HostWaits waits;
  for (const AttentionMask& mask :
       {AttentionMask::causal() & AttentionMask::key_padding(torch::tensor({9, 66})),
        AttentionMask::documents(at::arange(70).div(30, "floor")),
        AttentionMask(at::rand({70, 70}).lt(0.5)),
        AttentionMask::window(9, 0) | AttentionMask::global_tokens({0})}) {
    attend(70, 70, mask);
    EXPECT_EQ(last_path().path, Path::GpuKernel);
  }
  EXPECT_THAT(waits.names(), IsEmpty());
}

TEST_F(PlansOnAGpu, DecodingMakesTheHostWaitForNothing) {
  const AttentionMask mask = AttentionMask::window(20, 0) | AttentionMask::global_tokens({0});
  attend(1, 49, mask);
  const HostWaits waits;
  constexpr int kTokens = 20;  // More than a mask keeps plans for.
  for (int64_t length = 50; length < 50 + kTokens; ++length) attend(1, length, mask);
  EXPECT_THAT(waits.names(), IsEmpty());
  EXPECT_EQ(waits.calls("aten::cumsum_"), kTokens);
}

TEST_F(PlansOnAGpu, EachCallRecordsItsStreamOnThePlan) {
  const Tensor x = at::ones({1, 1, 5, 8});
  for (const Path path : {Path::GpuKernel, Path::Composite}) {
    for (const bool inference : {false, true}) {
      const PathGuard forced(path);
      sparse_attention(x, x, x, AttentionMask::causal());
      const c10::InferenceMode mode(inference);
      const HostWaits waits;
      sparse_attention(x, x, x, AttentionMask::causal());
      EXPECT_EQ(waits.calls("hearth::record_stream"), 1) << inference;
    }
  }
}

TEST_F(PlansOnAGpu, TheCompositePathReadsThePlanOnceInEachDirection) {
  const PathGuard composite(Path::Composite);
  attend(1, 1, AttentionMask::key_padding(torch::tensor({1})));
  const HostWaits waits;
  attend(300, 300, AttentionMask::documents(at::arange(300).div(100, "floor")));
  EXPECT_THAT(waits.names(),
              ::testing::ElementsAre("hearth::read_on_host", "hearth::read_on_host"));
}

TEST_F(PlansOnAGpu, AWindowNeedsNoSpareRoom) {
  const Plan plan = AttentionMask::window(200, 0).plan(2000, 2100, at::kCPU);
  EXPECT_EQ(plan[1].numel(), plan[0][-1].item<int64_t>());
  EXPECT_EQ(plan[kBits].numel(), 2 * kBlock * plan[2].ne(kFull).sum().item<int64_t>());
}

TEST_F(PlansOnAGpu, TheHostPlansWhatWouldNeedTooMuchRoom) {
  constexpr int64_t kLength = 32768;  // Room for a pattern in each block would be 256 MiB.
  const AttentionMask documents = AttentionMask::documents(at::arange(kLength).div(999, "floor"));
  const HostWaits waits;
  EXPECT_LT(bytes_of(AttentionMask::dilated(3).plan(kLength, kLength, at::kCPU)), 5 << 20);
  EXPECT_EQ(waits.count(), 0);
  EXPECT_LT(bytes_of(documents.plan(kLength, kLength, at::kCPU)), 1 << 20);
  EXPECT_EQ(waits.count(), 1);
}

TEST_F(PlansOnAGpu, ALargeBiasGradientLeavesOutTheSpareEntries) {
  // The plan has room for 130 blocks in each head, and uses one.
  constexpr int64_t kKeys = 130 * kBlock;
  const Tensor keep = at::arange(kKeys).lt(5).view({1, kKeys});
  const auto gradient = [&](int64_t heads) {
    const Tensor k = at::arange(kKeys, at::kFloat).remainder(3).view({1, 1, kKeys, 1});
    const Tensor bias = at::zeros({kKeys}).requires_grad_();
    const Tensor q = at::ones({1, heads, 1, 1});
    return torch::autograd::grad({sparse_attention(q, k, k, keep, {.bias = bias}).sum()},
                                 {bias})[0];
  };
  const Tensor of_one_head = gradient(1);
  const HostWaits waits;
  EXPECT_TRUE(close(gradient(128), 128 * of_one_head));
  EXPECT_THAT(waits.names(), ::testing::Contains("hearth::read_on_host").Times(1));
}

TEST_F(PlansOnAGpu, TheHostPlansAMaskOfTooManyRules) {
  AttentionMask many = AttentionMask::global_tokens({0});
  std::vector<int64_t> positions{0};
  for (int64_t i = 1; i <= kernels::planning::kMaxRules; ++i)
    many = many | AttentionMask::global_tokens({positions.emplace_back(11 * i)});
  expect_same_effect(many.plan(200, 200, at::kCPU),
                     AttentionMask::global_tokens(positions).plan(200, 200, at::kCPU));
}

TEST_F(PlansOnAGpu, LengthsOutOfRangeKeepNoKeyOrAll) {
  const auto plan = [](int64_t low, int64_t high) {
    return AttentionMask::key_padding(torch::tensor({low, high})).plan(3, 70, at::kCPU);
  };
  expect_same_effect(plan(INT64_MIN, INT64_MAX), plan(0, 70));
}

TEST_F(PlansOnAGpu, APlanFromAGraphCaptureIsNotKept) {
  const AttentionMask mask = AttentionMask::key_padding(torch::tensor({3}));
  emulator::options().capturing = true;
  const Tensor recorded = mask.plan(5, 5, at::kCPU)[0];
  EXPECT_ERROR(AttentionMask::dilated(5).plan(50'000, 50'000, at::kCPU), "during a graph capture");
  emulator::options().capturing = false;
  EXPECT_FALSE(mask.plan(5, 5, at::kCPU)[0].is_same(recorded));
}

TEST(DevicePlannerCheck, TheHostTakesOverFromABrokenPlanner) {
  const auto draw = [] { return AttentionMask::key_padding(torch::tensor({9, 70})); };
  const Plan expected = draw().plan(70, 70, at::kCPU);
  static const kernels::KernelSet& good = *emulator::cards().front();
  kernels::planning::Kernels planner = *good.planning;
  planner.list = [](const kernels::planning::Program& program, const int32_t* sums,
                    const kernels::planning::PlanArrays& arrays, void* stream) {
    good.planning->list(program, sums, arrays, stream);
    arrays.bits[kBlock] ^= 1;  // One entry, of the side that only backward reads.
  };
  kernels::KernelSet broken = good;
  broken.planning = &planner;
  for (const auto& [card, fail] : {std::pair{&std::as_const(broken), false}, {&good, true}}) {
    const emulator::ScopedCard scope(*card, {.fail_launches = fail});
    expect_same_effect(draw().plan(70, 70, at::kCPU), expected);
  }
}

}  // namespace
}  // namespace hearth::testing
