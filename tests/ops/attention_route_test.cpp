// Which attention calls go to LibTorch, and that they give the same results there.
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <hearth/ops/attention.hpp>
#include <torch/autograd.h>
#include <torch/library.h>

#include "attention/params.hpp"
#include "emulator/device.hpp"
#include "ops/attention/route.hpp"
#include "support/paths.hpp"
#include "support/waits.hpp"

namespace hearth::testing {
namespace {

using detail::AttentionFacts;
using detail::Fused;
using detail::MaskForm;
using detail::Peer;
using detail::Platform;

TEST(AttentionRoute, FollowsItsTable) {
  using enum MaskForm;
  const auto on = [](Platform platform, Fused plain, Fused with_array, Fused direct) {
    return [=](AttentionFacts facts) {
      facts.platform = platform;
      facts.plain = plain;
      facts.with_array = with_array;
      facts.direct = direct;
      return facts;
    };
  };
  const auto a100 = on(Platform::Cuda, Fused::Flash, Fused::Efficient, Fused::Flash);
  const auto h100 = on(Platform::Cuda, Fused::Cudnn, Fused::Cudnn, Fused::Flash);
  const auto no_flash = on(Platform::Cuda, Fused::Efficient, Fused::Efficient, Fused::Efficient);
  const auto no_array = on(Platform::Cuda, Fused::Cudnn, Fused::None, Fused::Flash);
  const auto nothing = on(Platform::Cuda, Fused::None, Fused::None, Fused::None);
  const auto mi300 = on(Platform::Rocm, Fused::Flash, Fused::Efficient, Fused::Flash);
  const auto cpu = on(Platform::Cpu, Fused::Flash, Fused::None, Fused::None);
  const auto amx = on(Platform::CpuWithMatrixUnits, Fused::Flash, Fused::None, Fused::None);
  constexpr bool kGoes = true;
  constexpr bool kStays = false;
  const std::vector<std::tuple<AttentionFacts, Peer, bool>> table{
      {a100({}), Peer::Sdpa, kGoes},
      {a100({.form = CausalTopLeft, .dropout_p = 0.1}), Peer::Sdpa, kGoes},
      {a100({.form = CausalBottomRight}), Peer::Flash, kGoes},
      {a100({.form = Window, .kept_share = 0.1, .dropout_p = 0.1}), Peer::Flash, kGoes},
      {h100({.form = CausalTopLeft}), Peer::Sdpa, kGoes},
      {no_flash({.form = CausalBottomRight}), Peer::Efficient, kGoes},
      {mi300({.form = CausalBottomRight}), Peer::Flash, kGoes},
      // What no kernel of LibTorch's does as Hearth promises.
      {nothing({}), Peer::None, kStays},
      {no_array({.bias = true}), Peer::None, kStays},
      {a100({.dropout_p = 1}), Peer::None, kStays},
      {a100({.deterministic = true}), Peer::Sdpa, kStays},
      {a100({.has_kernel = false, .deterministic = true}), Peer::Sdpa, kStays},
      {a100({.width = 256, .dropout_p = 0.1}), Peer::Sdpa, kStays},
      // Masks that LibTorch takes only as an array.
      {a100({.form = General}), Peer::SdpaWithArray, kStays},
      {h100({.form = General, .kept_share = 0.8}), Peer::SdpaWithArray, kGoes},
      {h100({.form = General, .kept_share = 0.7}), Peer::SdpaWithArray, kStays},
      {no_array({.form = General}), Peer::None, kStays},
      {mi300({.form = General}), Peer::SdpaWithArray, kGoes},
      {mi300({.form = Window, .kept_share = 0.1}), Peer::SdpaWithArray, kStays},
      {no_flash({.form = Window, .kept_share = 0.6}), Peer::SdpaWithArray, kStays},
      {no_flash({.form = General, .kept_share = 0.6, .uses_matrix_units = false}),
       Peer::SdpaWithArray, kGoes},
      {no_flash({.form = General, .kept_share = 0.4, .uses_matrix_units = false}),
       Peer::SdpaWithArray, kStays},
      {no_flash({.form = General, .kept_share = 0.1, .has_kernel = false, .width = 512}),
       Peer::SdpaWithArray, kGoes},
      {a100({.bias = true}), Peer::SdpaWithArray, kStays},
      {no_flash({.uses_matrix_units = false, .bias = true}), Peer::SdpaWithArray, kGoes},
      // Decoding.
      {a100({.queries = 1, .group = 4}), Peer::Sdpa, kGoes},
      {h100({.queries = 1}), Peer::Flash, kGoes},
      {a100({.form = CausalBottomRight, .queries = 4}), Peer::Flash, kGoes},
      {a100({.form = CausalBottomRight, .queries = 4, .group = 4}), Peer::Flash, kStays},
      {a100({.queries = 1, .dropout_p = 0.1}), Peer::Sdpa, kStays},
      {no_flash({.queries = 1}), Peer::Sdpa, kStays},
      {no_flash({.queries = 1, .keys = 100}), Peer::Sdpa, kGoes},
      {mi300({.queries = 1}), Peer::Sdpa, kStays},
      {h100({.form = General, .queries = 1}), Peer::SdpaWithArray, kStays},
      // The CPU.
      {cpu({}), Peer::Sdpa, kStays},
      {amx({.form = CausalTopLeft}), Peer::Sdpa, kGoes},
      {amx({.form = CausalBottomRight}), Peer::None, kStays},
      {amx({.deterministic = true}), Peer::Sdpa, kStays}};
  for (size_t row = 0; row < table.size(); ++row) {
    const auto& [facts, peer, preferred] = table[row];
    EXPECT_EQ(detail::route_attention(facts), (detail::AttentionRoute{peer, preferred})) << row;
  }
}

/// Attention on [B, H, L, D] by its definition.
Tensor by_definition(const std::vector<Tensor>& in, const Tensor& keep, double scale) {
  const int64_t group = in[0].size(1) / in[1].size(1);
  const Tensor scores = in[0].matmul(in[1].repeat_interleave(group, 1).mT()) * scale;
  return (scores.masked_fill(~keep, -1e30).softmax(3) * keep)
      .matmul(in[2].repeat_interleave(group, 1));
}

/// An emulated NVIDIA card. SDPA runs on the CPU, and the ops that LibTorch has only for a GPU have
/// stand-ins that keep their contracts and refuse what those leave open.
class Rerouted : public ::testing::Test {
 protected:
  Rerouted() {
    first_choice = at::SDPBackend::flash_attention;
    window_error = 0;
    at::manual_seed(0);
    detail::emulate_platform(Platform::Cuda);
    ops_.impl("_fused_sdp_choice", torch::CppFunction::makeFromBoxedFunction<choose>());
    ops_.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flash>());
    ops_.impl("_efficient_attention_forward",
              torch::CppFunction::makeFromBoxedFunction<efficient>());
  }
  ~Rerouted() override { detail::emulate_platform(std::nullopt); }

  static std::vector<Tensor> inputs(int64_t queries, int64_t keys, int64_t key_heads = 2,
                                    int64_t width = 8) {
    return leaves({at::randn({2, 2, queries, width}), at::randn({2, key_heads, keys, width}),
                   at::randn({2, key_heads, keys, width})},
                  at::kCPU);
  }

  /// Checks the result and both derivatives, and returns the op that LibTorch ran, if any.
  static std::string run(const std::vector<Tensor>& in, const AttentionMask& mask) {
    const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.scale = 0.3});
    const PathReport report = last_path();
    const Tensor keep = mask.to_dense(in[0].size(2), in[1].size(2));
    expect_all_close(derivatives(out, in), derivatives(by_definition(in, keep, 0.3), in), 1e-4);
    return report.path == Path::LibTorch ? report.detail : "";
  }

  static constexpr const char* kSdpa = "scaled_dot_product_attention";
  static constexpr const char* kFlash = "_flash_attention_forward";
  static inline at::SDPBackend first_choice;
  static inline int64_t window_error;

  static std::vector<Tensor> derivatives(const Tensor& out, const std::vector<Tensor>& in) {
    const Tensor loss = out.square().sum();
    std::vector<Tensor> all = torch::autograd::grad({loss}, in, {}, /*retain_graph=*/true);
    const std::vector<Tensor> first = torch::autograd::grad({loss}, in, {}, true, true);
    const std::vector<Tensor> second = with_gradients(first, in);
    all.insert(all.end(), second.begin(), second.end());
    all.push_back(out);
    return all;
  }

 private:
  static void choose(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
    TORCH_CHECK(first_choice != at::SDPBackend::math || at::globalContext().userEnabledMathSDP(),
                "No available kernel");
    const bool needs_array =
        !stack->at(3).isNone() && first_choice != at::SDPBackend::cudnn_attention;
    *stack = {
        static_cast<int64_t>(needs_array ? at::SDPBackend::efficient_attention : first_choice)};
  }

  /// A window from the bottom right, on [B, L, H, D].
  static void answer(const c10::OperatorHandle& op, torch::jit::Stack& stack, int64_t left,
                     int64_t right, double scale) {
    std::vector<Tensor> in;
    for (int i = 0; i < 3; ++i) in.push_back(stack[i].toTensor().transpose(1, 2));
    const int64_t shift = in[1].size(2) - in[0].size(2);
    TORCH_CHECK(shift >= 0, "more queries than keys");
    const Tensor keep =
        at::ones({in[0].size(2), in[1].size(2)}, at::kBool).tril(shift + right).triu(shift - left);
    TORCH_CHECK(keep.any(1).all().item<bool>(), "a query without keys");
    stack = {by_definition(in, keep, scale).transpose(1, 2)};
    for (const c10::Argument& result : c10::ArrayRef(op.schema().returns()).slice(1)) {
      const bool is_tensor = result.type()->kind() == c10::TypeKind::TensorType;
      stack.push_back(is_tensor ? c10::IValue(at::empty({0})) : c10::IValue(0));
    }
  }

  static const c10::IValue& argument(const c10::OperatorHandle& op, const torch::jit::Stack* stack,
                                     const char* name) {
    return stack->at(op.schema().argumentIndexWithName(name).value());
  }

  static void flash(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const int64_t keys = stack->at(1).toTensor().size(1);
    const auto bound = [&](const char* name) {
      const int64_t given = argument(op, stack, name).toOptional<int64_t>().value_or(-1);
      return given < 0 ? keys : given + window_error;
    };
    answer(op, *stack, bound("window_size_left"),
           argument(op, stack, "is_causal").toBool() ? 0 : bound("window_size_right"),
           argument(op, stack, "scale").toDouble());
  }

  static void efficient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const Tensor k = stack->at(1).toTensor();
    TORCH_CHECK(argument(op, stack, "custom_mask_type").toInt() == 2 &&
                argument(op, stack, "compute_log_sumexp").toBool() &&
                k.size(2) == stack->at(0).toTensor().size(2));
    answer(op, *stack, k.size(1), 0, argument(op, stack, "scale").toDouble());
  }

  emulator::ScopedCard card_{*emulator::cards().front()};
  torch::Library ops_{torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__,
                      __LINE__};
};

TEST_F(Rerouted, ABackEndWithoutAttentionHandsOverWhatItsKernelWouldKeep) {
  kernels::KernelSet partial = *emulator::cards().front();
  const emulator::ScopedCard card(partial);
  const auto in = inputs(2, 1024, /*key_heads=*/1);
  partial.planning = nullptr;
  sparse_attention(in[0], in[1], in[2], {});
  EXPECT_EQ(last_path().path, Path::GpuKernel);
  partial = *emulator::cards().front();
  partial.attention = nullptr;
  sparse_attention(in[0], in[1], in[2], {});
  EXPECT_EQ(last_path().path, Path::LibTorch);
}

TEST_F(Rerouted, EachFormGoesToItsKernel) {
  const auto top_left = AttentionMask::causal(Alignment::TopLeft);
  EXPECT_EQ(run(inputs(20, 30, 1), {}), kSdpa);
  EXPECT_EQ(run(inputs(20, 20), AttentionMask::causal()), kSdpa);
  EXPECT_EQ(run(inputs(20, 30), top_left), kSdpa);
  EXPECT_EQ(run(inputs(30, 20), top_left), kSdpa);
  EXPECT_EQ(run(inputs(30, 20), AttentionMask::causal()), kSdpa);  // 10 queries see no key.
  EXPECT_EQ(run(inputs(1, 30), AttentionMask::window(5, 0)), kSdpa);
  EXPECT_EQ(run(inputs(20, 30, 1), AttentionMask::causal()), kFlash);
  EXPECT_EQ(run(inputs(20, 30), AttentionMask::window(5, 2) & AttentionMask::causal()), kFlash);
  first_choice = at::SDPBackend::efficient_attention;
  EXPECT_EQ(run(inputs(20, 30), AttentionMask::causal()), "_efficient_attention_forward");
  EXPECT_EQ(run(inputs(20, 30, 1), AttentionMask::causal()), kSdpa);
  first_choice = at::SDPBackend::math;
  EXPECT_EQ(run(inputs(20, 20), AttentionMask::causal()), "");
}

TEST_F(Rerouted, EverySmallWindowGivesItsDefinition) {
  const PathGuard forced(Path::LibTorch);
  const std::array<std::optional<int64_t>, 4> bounds{0, 1, 3, std::nullopt};
  for (const auto& [queries, keys] : {std::pair{1, 5}, {3, 6}, {5, 5}, {6, 3}, {4, 1}}) {
    const std::vector<Tensor> in = inputs(queries, keys);
    for (const Alignment alignment : {Alignment::BottomRight, Alignment::TopLeft}) {
      for (const auto& left : bounds) {
        for (const auto& right : bounds) {
          const AttentionMask mask = AttentionMask::window(left, right, alignment);
          SCOPED_TRACE(mask.picture(queries, keys));
          EXPECT_NE(run(in, mask), "");
        }
      }
    }
  }
}

TEST_F(Rerouted, MasksThatKeepMostBlocksGoAsAnArray) {
  const AttentionMask padding = AttentionMask::key_padding(torch::tensor({0, 50}));
  const Tensor array = at::rand({1, 2, 70, 75}).lt(0.02);  // With queries that see no key.
  EXPECT_EQ(run(inputs(70, 75), padding), kSdpa);
  EXPECT_EQ(run(inputs(70, 75, 1), padding & AttentionMask::causal()), kSdpa);
  EXPECT_EQ(run(inputs(70, 75), array), kSdpa);
  EXPECT_EQ(run(inputs(70, 75), AttentionMask::documents(at::arange(75).div(9, "floor"))), "");
}

TEST_F(Rerouted, AConstantBiasGoesInTheArray) {
  const std::vector<Tensor> in = inputs(20, 30);
  Tensor bias = at::randn({2, 20, 30});
  bias[1][4] = -INFINITY;  // This query has no key left.
  const auto results = [&](Path path, Path expected) {
    const PathGuard forced(path);
    const Tensor out =
        sparse_attention(in[0], in[1], in[2], AttentionMask::causal(), {.bias = bias});
    EXPECT_EQ(last_path().path, expected);
    return derivatives(out, in);
  };
  expect_all_close(results(Path::Auto, Path::LibTorch), results(Path::Composite, Path::Composite),
                   1e-4);
  bias.requires_grad_();
  results(Path::Auto, Path::GpuKernel);
}

TEST_F(Rerouted, AHeadThatIsTooWideGoesThereWithAnyMask) {
  const auto in = inputs(20, 20, 2, kernels::attention::kMaxGpuHeadSize + 8);
  const AttentionMask mask = AttentionMask::documents(at::arange(20).div(9, "floor"));
  const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.scale = 0.1});
  EXPECT_EQ(last_path().path, Path::LibTorch);
  EXPECT_TRUE(close(out, by_definition(in, mask.to_dense(20, 20), 0.1)));
}

TEST_F(Rerouted, MakesNoPlanAndWaitsForNothing) {
  const std::vector<Tensor> in = inputs(23, 23);
  const auto step = [&](const AttentionMask& mask) {
    with_gradients({sparse_attention(in[0], in[1], in[2], mask)}, in);
    EXPECT_EQ(last_path().path, Path::LibTorch);
  };
  step(AttentionMask::key_padding(torch::tensor({1, 2})));
  const HostWaits waits;
  const int64_t before = emulator::launch_count();
  step(AttentionMask::causal());
  EXPECT_EQ(emulator::launch_count(), before);
  step(AttentionMask::key_padding(torch::tensor({7, 23})));
  EXPECT_EQ(emulator::launch_count(), before + 1);  // It writes the array.
  EXPECT_THAT(waits.names(), ::testing::IsEmpty());
}

TEST_F(Rerouted, APlanOfAWindowGoesThereToo) {
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow("hearth::sparse_attention", "")
                      .typed<Tensor(const Tensor&, const Tensor&, const Tensor&, at::TensorList,
                                    const std::optional<Tensor>&, std::optional<double>, double)>();
  const std::vector<Tensor> in = inputs(20, 30);
  const AttentionMask mask = AttentionMask::window(5, 2);
  // A plan for one query holds for all, which is no window.
  for (const auto& [planned, path] : {std::pair{20, Path::LibTorch}, {1, Path::GpuKernel}}) {
    const Tensor out = op.call(in[0], in[1], in[2], mask.plan(planned, 30, at::kCPU), {}, 0.3, 0);
    EXPECT_EQ(last_path().path, path);
    EXPECT_TRUE(close(out, by_definition(in, mask.to_dense(planned, 30), 0.3)));
  }
}

TEST_F(Rerouted, DropoutIsLibTorchsAndRefusesASecondDerivative) {
  const std::vector<Tensor> in = inputs(20, 20);
  const auto attend = [&] {
    at::manual_seed(5);
    return sparse_attention(in[0], in[1], in[2], AttentionMask::causal(), {.dropout_p = 0.3});
  };
  at::manual_seed(5);
  const Tensor expected = at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0.3, true);
  expect_all_close(with_gradients({attend()}, in), with_gradients({expected}, in), 1e-6);
  const auto create_graph = [&] {
    return torch::autograd::grad({attend().sum()}, in, {}, true, true);
  };
  EXPECT_ERROR(create_graph(), "create_graph needs the dropout mask again");
  const PathGuard as_advised(Path::GpuKernel);
  EXPECT_TRUE(create_graph()[0].requires_grad());
}

TEST_F(Rerouted, DeterministicCallsAndForcedPathsStay) {
  const std::vector<Tensor> in = inputs(20, 20);
  for (const Path path : {Path::GpuKernel, Path::Composite}) {
    const PathGuard forced(path);
    EXPECT_EQ(run(in, AttentionMask::causal()), "");
  }
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  const auto undo =
      c10::make_scope_exit([] { at::globalContext().setDeterministicAlgorithms(false, false); });
  EXPECT_EQ(run(in, AttentionMask::causal()), "");
  const PathGuard forced(Path::LibTorch);
  EXPECT_EQ(run(in, AttentionMask::causal()), kSdpa);
}

TEST_F(Rerouted, ACallStaysWhereLibTorchHasNoBackEndLeft) {
  first_choice = at::SDPBackend::math;
  at::globalContext().setSDPUseMath(false);
  const auto undo = c10::make_scope_exit([] { at::globalContext().setSDPUseMath(true); });
  EXPECT_EQ(run(inputs(20, 20), AttentionMask::window(5, 0)), "");
}

TEST_F(Rerouted, AFlashKernelWithOtherWindowsIsNotUsed) {
  window_error = 1;
  EXPECT_EQ(run(inputs(200, 200), AttentionMask::window(5, 0)), "");
}

TEST_F(Rerouted, ChecksItsArgumentsAndFollowsAutocast) {
  const Tensor x = at::ones({2, 2, 20, 8});
  EXPECT_ERROR(sparse_attention(x, x, x.narrow(2, 0, 4)), "v has shape [2, 2, 4, 8]");
  EXPECT_ERROR(sparse_attention(x, x, x, at::ones({20, 4}, at::kBool)), "ends in [20, 4]");
  EXPECT_ERROR(sparse_attention(x, x, x, AttentionMask::key_padding(torch::tensor({1, 2, 3}))),
               "the mask is for [3, 1, 20, 20]");
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto undo =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
  EXPECT_EQ(sparse_attention(x, x.to(at::kBFloat16), x).scalar_type(), at::kBFloat16);
  EXPECT_EQ(last_path().path, Path::LibTorch);
}

/// On a card, as under `./dev gpu-check`, this meets LibTorch's real kernels.
TEST(ReroutedOnAGpu, EachFormMatchesFloat64) {
  const c10::Device device = test_device();
  const AttentionMask causal = AttentionMask::causal();
  const std::vector<std::tuple<int64_t, int64_t, AttentionMask>> calls{
      {70, 90, {}},
      {70, 70, causal},
      {90, 70, causal},
      {70, 90, causal},
      {1, 90, causal},
      {70, 90, AttentionMask::causal(Alignment::TopLeft)},
      {70, 90, AttentionMask::window(20, 3)},
      {70, 90, AttentionMask::key_padding(torch::tensor({0, 50}))}};
  int rerouted = 0;
  for (const auto& [queries, keys, mask] : calls) {
    for (const auto& [dtype, key_heads] :
         {std::pair{at::kHalf, 1}, {at::kHalf, 2}, {at::kFloat, 2}}) {
      SCOPED_TRACE(c10::str(dtype, ", ", key_heads, " key heads\n", mask.picture(queries, keys)));
      const std::vector given{at::randn({2, 2, queries, 32}).to(dtype),
                              at::randn({2, key_heads, keys, 32}).to(dtype),
                              at::randn({2, key_heads, keys, 32}).to(dtype)};
      const auto in = leaves(given, device);
      const Tensor out = sparse_attention(in[0], in[1], in[2], mask, {.scale = 0.2});
      rerouted += int{last_path().path == Path::LibTorch};
      const auto exact = leaves(given, at::kCPU, at::kDouble);
      expect_all_close(
          with_gradients({out}, in),
          with_gradients({by_definition(exact, mask.to_dense(queries, keys), 0.2)}, exact),
          2 * tolerance_for(dtype));
    }
  }
  // Every NVIDIA card has a kernel for the six plain forms with as many key heads as heads.
  if (device.is_cuda() && !at::Context::hasROCM()) {
    EXPECT_GE(rerouted, 12);
  }
}

}  // namespace
}  // namespace hearth::testing
