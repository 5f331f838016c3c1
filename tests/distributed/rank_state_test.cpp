// These hold for any number of ranks. test_rank_state.py starts them on three, and then on others.
#include <ATen/CPUGeneratorImpl.h>
#include <hearth/distributed/ddp.hpp>

#include "support/one_weight.hpp"
#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

struct RankState : ::testing::Test {
  ProcessGroup group{{.timeout = std::chrono::seconds(120)}};
  int64_t rank = group.rank();
  int64_t size = group.world_size();
  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
  TempFolder own;
  std::filesystem::path folder = variable_or("HEARTH_TEST_FOLDER", own.path().c_str());
  LoggedWarnings warnings;
};

TEST_F(RankState, EachRankGetsItsOwnPartsBack) {
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(rank);
  int64_t position = 10 + rank;
  Tensor order = at::arange(rank + 1);
  TrainingState state(group);
  state.add_per_rank("generator", generator).add_per_rank("position", position);
  state.add("order", order).keep_per_rank("order").save(folder / "own");
  const Tensor next = at::rand({3}, generator);
  position = 0;
  order.zero_();
  state.load(folder / "own", {.strict = true});
  EXPECT_TRUE(at::rand({3}, generator).equal(next));
  EXPECT_EQ(position, 10 + rank);
  EXPECT_TRUE(order.equal(at::arange(rank + 1)));
  EXPECT_EQ(warnings.text, "");
  EXPECT_ERROR(state.keep_per_rank("none"), "there is no part \"none\"");
}

TEST_F(RankState, WarnsOnceOfAPartInWhichTheRanksDiffer) {
  SmallModel model;
  DistributedDataParallel ddp(group, model);
  FusedAdamW optimizer(model.parameters());
  TrainStep step(hw, ddp, optimizer);
  at::manual_seed(rank);
  step([&] { return model.forward(at::randn({4, 3})).square().mean(); });
  int64_t position = rank;
  TrainingState state(step);
  state.add("position", position);
  for (int i = 0; i < 2; ++i) state.save(folder / "shared");
  const bool warns = rank == 0 && size > 1;
  EXPECT_EQ(std::ranges::count(warnings.text, ';'), warns ? 1 : 0) << warnings.text;
  EXPECT_THAT(warnings.text, HasSubstr(warns ? "\"position\" differs between ranks 0 and 1" : ""));
  state.load(folder / "shared");
  EXPECT_EQ(position, 0);
}

TEST_F(RankState, ARefusalOnOneRankChangesNothingOnAny) {
  int64_t position = 1;
  Tensor weight = at::ones({2});
  TrainingState state(group);
  state.add_per_rank("position", position).add("weight", weight);
  state.note("window", 1).save(folder / "refused");
  position = 2;
  weight.zero_();
  if (rank == size - 1) state.note("window", 2);
  EXPECT_ERROR(state.load(folder / "refused", {.strict = true}), "window is 2, but was 1");
  EXPECT_EQ(position, 2);
  EXPECT_EQ(weight.sum().item<int>(), 0);
}

/// The first launch in a folder saves, and later ones resume.
TEST_F(RankState, NamesAnotherNumberOfRanks) {
  int64_t position = 10 + rank;
  int64_t saved_size = size;
  TrainingState state(group);
  state.add_per_rank("position", position).add("size", saved_size);
  if (!std::filesystem::exists(folder / "resized")) state.save(folder / "resized");
  position = -1;
  state.load(folder / "resized");
  EXPECT_EQ(position, rank < saved_size ? 10 + rank : -1);
  const std::string line = c10::str("is ", size, ", but \"position\" was saved for ", saved_size);
  EXPECT_EQ(warnings.text.find(line) != std::string::npos, rank == 0 && size != saved_size);
}

}  // namespace
}  // namespace hearth::testing
