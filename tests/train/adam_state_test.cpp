// What fused Adam keeps: master weights, one state for a tied weight, and none of a failed step.
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/serialize.h>

#include "support/one_weight.hpp"
#include "support/waits.hpp"
#include "train/compile.hpp"
#include "train/fake_graph.hpp"

namespace hearth::testing {
namespace {

using Tensors = std::vector<Tensor>;

constexpr std::array kNarrowTypes{at::kHalf, at::kBFloat16};

Tensor weight_of(at::ScalarType type, at::IntArrayRef shape = {3}) {
  return at::ones(shape, at::device(test_device()).dtype(type)).requires_grad_();
}

/// Adam then moves each weight by its learning rate in each step.
void push(torch::optim::Optimizer& optimizer, int steps, double gradient = 1e-3) {
  for (int i = 0; i < steps; ++i) {
    for (const auto& group : optimizer.param_groups()) {
      for (const Tensor& w : group.params()) w.mutable_grad() = at::full_like(w, gradient);
    }
    optimizer.step();
  }
}

void hand_over(const torch::optim::Optimizer& from, torch::optim::Optimizer& to) {
  std::stringstream stream;
  torch::save(from, stream);
  torch::load(to, stream);
}

bool is_rounding_of(const Tensor& weight, double value) {
  return weight.equal(at::full_like(weight, value));
}

TEST(AdamState, ATiedWeightIsSteppedOnceAndResumes) {
  const Tensor w = weight_of(at::kFloat);
  const auto tied = [&] {
    auto optimizer = std::make_unique<FusedAdam>(Tensors{w, w}, 0.1);
    optimizer->add_param_group(Tensors{w});
    return optimizer;
  };
  const auto first = tied();
  const auto second = tied();
  hand_over(*first, *second);
  push(*second, 1, 1);
  EXPECT_TRUE(close(w, at::full({3}, 0.9)));
  hand_over(*second, *first);
  push(*first, 1, -1);  // The average of the two gradients is -1 / 19.
  EXPECT_TRUE(close(w, at::full({3}, 0.9 + 0.1 / 19)));
}

TEST(AdamState, SmallUpdatesAddUpInNarrowWeights) {
  for (const at::ScalarType type : kNarrowTypes) {
    const Tensor w = weight_of(type);
    FusedAdam optimizer({w}, 1e-3);
    push(optimizer, 100);
    EXPECT_TRUE(is_rounding_of(w, 0.9)) << w;
  }
}

TEST(AdamState, NarrowWeightsInAnyLayoutAreTheRoundingOfAFloat32Run) {
  for (const at::ScalarType type : kNarrowTypes) {
    at::manual_seed(0);
    const auto draw = [&](at::IntArrayRef shape) {
      return at::randn(shape, test_device()).to(type);
    };
    // The last is so large that the others' gradients are widened into its memory.
    const Tensors narrow{draw({37}), draw({4, 3, 2, 5}).contiguous(at::MemoryFormat::ChannelsLast),
                         draw({6, 8}).slice(1, 0, 8, 2), draw({0}),
                         draw({1 << 12}).repeat({1 << 12})};
    Tensors wide;
    for (const Tensor& w : narrow) wide.push_back(w.to(at::kFloat));
    const auto options = torch::optim::AdamWOptions(0.01).weight_decay(0.1).amsgrad(true);
    FusedAdamW ours(narrow, options);
    FusedAdamW reference(wide, options);
    for (int step = 0; step < 2; ++step) {
      for (size_t i = 0; i < narrow.size(); ++i) {
        narrow[i].mutable_grad() = (narrow[i] - step).contiguous();
        wide[i].mutable_grad() = narrow[i].grad().to(at::kFloat);
      }
      ours.step();
      reference.step();
    }
    for (size_t i = 0; i < narrow.size(); ++i) EXPECT_TRUE(narrow[i].equal(wide[i].to(type))) << i;
  }
}

TEST(AdamState, AWeightThatTheUserSetsWinsOverItsMaster) {
  const Tensor w = weight_of(at::kBFloat16, {2});
  FusedAdam optimizer({w}, 1e-3);
  for (int i = 0; i < 100; ++i) {
    w.data()[0] = 0.25;
    push(optimizer, 1);
  }
  EXPECT_TRUE(is_rounding_of(w[0], 0.249)) << w;
  EXPECT_TRUE(is_rounding_of(w[1], 0.9)) << w;

  w.mutable_grad().reset();
  w.set_data(at::full({2}, 2.0, at::device(test_device())));  // as `module.to(torch::kFloat)` does
  push(optimizer, 1);
  EXPECT_TRUE(close(w, at::full({2}, 1.999)));
}

TEST(AdamState, MastersAreSavedAndStateWithoutThemLoads) {
  const TempFolder folder;
  const Tensor w = weight_of(at::kBFloat16);
  // Each single step is too small to change the weight.
  for (int i = 0; i < 20; ++i) {
    FusedAdam saved({w}, 1e-3);
    TrainingState state;
    state.add("optimizer", saved).resume(folder.path() / "run");
    FusedAdam archived({w});
    hand_over(saved, archived);
    push(archived, 1);
    hand_over(archived, saved);
    state.save(folder.path() / "run");
  }
  EXPECT_TRUE(is_rounding_of(w, 0.98)) << w;

  const Tensor v = weight_of(at::kBFloat16);
  torch::optim::Adam plain({v}, 1e-3);
  push(plain, 1);
  FusedAdam fused({v});
  hand_over(plain, fused);
  push(fused, 100);
  EXPECT_TRUE(close(v, at::full({3}, 0.9), 4e-3));
}

TEST(AdamState, MastersHoldThroughSkipsAndReplaysWithoutAWait) {
  if (!test_device().is_cuda()) detail::emulate_graph_capture(capture_fake_graph);
  HardwareManager hw({.device = test_device(), .precision = Precision::FP32});
  OneWeight model(at::kBFloat16);
  hw.prepare_model(model);
  FusedAdam optimizer(model.parameters(), 1e-3);
  TrainStep step(hw, model, optimizer, {.skip_nonfinite = true});
  CompiledStep compiled =
      compile_model(step, [&](const Tensors& in) { return (model.w * in[0]).sum(); });
  for (int i = 0; i < 200; ++i) {
    if (i == 100) {
      EXPECT_TRUE(is_rounding_of(model.w, 0.95)) << model.w;
      model.w.data().fill_(2);
    }
    compiled({at::full({1}, i % 2 == 0 ? NAN : 1, hw.device())});
  }
  EXPECT_TRUE(compiled.report().applied) << compiled.report().reason;
  EXPECT_TRUE(is_rounding_of(model.w, 1.95)) << model.w;
  detail::emulate_graph_capture({});

  // LibTorch's CPU op reads its step count, which a GPU's does not. Masters must add no read.
  const auto waits = [](at::ScalarType type) {
    FusedAdam alone({weight_of(type)});
    push(alone, 1);
    const HostWaits watch;
    alone.step();
    return watch.count();
  };
  EXPECT_EQ(waits(at::kBFloat16), waits(at::kFloat));
}

TEST(AdamState, OutOfMemoryAtAnyAllocationOfAStepChangesNothing) {
  const auto total =
      static_cast<double>(decide_settings(probe_hardware(), {"cpu"}).memory_budget.value);
  const HardwareManager hw({.device = "cpu", .memory_fraction = 1e6 / total});
  const auto weights = [] {
    Tensors all{at::ones({5}), at::ones({7}, at::kBFloat16), at::ones({6}).slice(0, 0, 6, 2)};
    for (const Tensor& w : all) w.mutable_grad() = at::ones_like(w);
    return all;
  };
  const Tensors tried = weights();
  const Tensors straight = weights();
  FusedAdam optimizer(tried, 0.1);
  FusedAdam reference(straight, 0.1);
  for (int step = 0; step < 3; ++step) {
    const auto fits_in = [&](int64_t room) {
      const MemoryStats now = hw.memory_stats();
      const Tensor rest =
          at::empty({static_cast<int64_t>(now.limit - now.allocated) - room}, at::kByte);
      try {
        optimizer.step();
      } catch (const c10::OutOfMemoryError&) {
        return false;
      }
      return true;
    };
    int64_t room = 0;
    for (; !fits_in(room); room += 2) {
      ASSERT_EQ(optimizer.state().size(), reference.state().size());
      ASSERT_TRUE(at::cat(tried).equal(at::cat(straight))) << room;
    }
    EXPECT_GT(room, 0);
    reference.step();
    EXPECT_TRUE(at::cat(tried).equal(at::cat(straight)));
    for (const Tensors& all : {tried, straight}) {
      for (const Tensor& w : all) w.grad().mul_(-2);
    }
  }
}

TEST(AdamState, ARefusedOrSkippedFirstStepSavesAsNoState) {
  HardwareManager hw({.device = "cpu"});
  OneWeight model;
  const Tensor sparse = at::ones({3}).requires_grad_();
  FusedAdam optimizer(Tensors{model.w, sparse}, 0.1);
  model.w.mutable_grad() = at::ones({1});
  sparse.mutable_grad() = at::ones({3}).to_sparse();
  EXPECT_ERROR(optimizer.step(), "sparse");
  EXPECT_TRUE(optimizer.state().empty());

  TrainStep step(hw, model, optimizer);
  EXPECT_TRUE(step([&] { return model.w.sum() * NAN; }).skipped());
  FusedAdam other(Tensors{at::ones({1}), at::ones({3})});
  push(other, 1);
  hand_over(optimizer, other);
  EXPECT_TRUE(other.state().empty());
  step([&] { return model.w.sum(); });
  EXPECT_NEAR(model.value(), 0.9, 1e-6);
}

}  // namespace
}  // namespace hearth::testing
