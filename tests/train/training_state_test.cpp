#include <sys/resource.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/rmsprop.h>

#include <csignal>

#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

template <class Optimizer>
void expect_exact_resume(Precision precision) {
  const TempFolder folder;
  const auto file = folder.path() / "new folder" / "run.safetensors";
  SmallRun<Optimizer> straight(0, precision);
  EXPECT_FALSE(straight.state.resume(file));
  straight.train(5);
  straight.state.save(file);
  straight.train(5);

  SmallRun<Optimizer> resumed(1, precision);
  resumed.train(2);
  EXPECT_TRUE(resumed.state.resume(file));
  EXPECT_EQ(resumed.step.steps(), 5);
  resumed.train(5);
  EXPECT_TRUE(resumed.weights().equal(straight.weights()));
  EXPECT_EQ(resumed.step.scaler().get_scale(), straight.step.scaler().get_scale());
}

TEST(TrainingState, ResumesBitForBit) {
  expect_exact_resume<FusedAdamW>(Precision::FP32);
  expect_exact_resume<FusedAdam>(Precision::FP16);
  expect_exact_resume<torch::optim::RMSprop>(Precision::FP16);
  expect_exact_resume<torch::optim::Adagrad>(Precision::BF16);
}

TEST(TrainingState, HoldsValuesOfYourOwn) {
  struct Counter {
    [[nodiscard]] TensorMap state_dict() const { return {{"seen", at::tensor(seen)}}; }
    void load_state_dict(const TensorMap& state) { seen = state.at("seen").item<int>(); }
    int seen = 7;
  } counter;
  int64_t position = (int64_t{1} << 60) + 1;
  double best = 0.1;
  std::string note = "é";
  Tensor average = at::ones({2});
  TrainingState state;
  state.add("position", position).add("best", best).add("note", note).add("average", average);
  state.add("counter", counter);
  EXPECT_ERROR(state.add("best", best), "is taken");
  const TempFolder folder;
  state.save(folder.path() / "a");
  std::tie(position, best, note, counter.seen) = std::tuple(0, 0, "", 0);
  average.zero_();
  state.load(folder.path() / "a");
  EXPECT_EQ(std::tie(position, best, note, counter.seen),
            std::tuple((int64_t{1} << 60) + 1, 0.1, "é", 7));
  EXPECT_TRUE(average.equal(at::ones({2})));
  EXPECT_ERROR(state.add("more", best).load(folder.path() / "a"), "holds no \"more\"");
}

TEST(TrainingState, RefusesADamagedFileByNameAndChangesNothing) {
  TempFolder folder;
  SmallRun source;
  source.train(2);
  source.state.save(folder.path() / "good");
  const std::string good = read_file(folder.path() / "good");
  SmallRun run(1);
  const Tensor before = run.weights();
  for (size_t at = 0; at < good.size(); at += at < 1500 ? 7 : 211) {
    std::string flipped = good;
    flipped[at] ^= 4;
    EXPECT_ERROR(run.state.load(folder.write("flipped", flipped)), "flipped: ") << at;
    EXPECT_ERROR(run.state.load(folder.write("cut", good.substr(0, at))), "cut: ") << at;
  }
  EXPECT_TRUE(run.weights().equal(before));
  EXPECT_EQ(run.step.steps(), 0);
}

TEST(TrainingState, RefusesAnotherRunsFileAndChangesNothing) {
  const TempFolder folder;
  const auto file = folder.path() / "run";
  SmallRun twin;
  twin.train(6);

  SmallRun<torch::optim::RMSprop> other_optimizer(1);
  other_optimizer.train(1);
  other_optimizer.state.save(folder.path() / "rmsprop");
  SmallRun(1, Precision::FP32, 5).state.save(folder.path() / "wider");
  save_weights(twin.model, folder.path() / "weights");
  write_safetensors(folder.path() / "newer", {{}, {{"hearth.checkpoint", "3"}}});

  SmallRun run;
  run.train(3);
  EXPECT_ERROR(run.state.load(folder.path() / "rmsprop"), "another optimizer");
  EXPECT_ERROR(run.state.load(folder.path() / "wider"), "linear.weight is [5, 3], not [4, 3]");
  EXPECT_ERROR(run.state.load(folder.path() / "weights"), "not a Hearth checkpoint");
  EXPECT_ERROR(run.state.load(folder.path() / "newer"), "format version 3");
  run.train(3);
  EXPECT_TRUE(run.weights().equal(twin.weights()));

  run.step.set_accumulation_steps(2);
  run.train(1);
  EXPECT_ERROR(run.state.save(file), "window is open");
}

TEST(TrainingState, AFullDiskLeavesTheLastCheckpointWhole) {
  const TempFolder folder;
  const auto file = folder.path() / "run";
  SmallRun run;
  run.state.save(file);
  const std::string last = read_file(file);
  run.train(1);

  std::signal(SIGXFSZ, SIG_IGN);
  rlimit normal{};
  getrlimit(RLIMIT_FSIZE, &normal);
  const rlimit full{last.size() / 2, normal.rlim_max};
  setrlimit(RLIMIT_FSIZE, &full);
  const std::string error = error_of([&] { run.state.save(file); });
  setrlimit(RLIMIT_FSIZE, &normal);

  EXPECT_THAT(error, HasSubstr("run: cannot write: File too large"));
  EXPECT_EQ(read_file(file), last);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(TrainingState, RefusesAnOptimizerThatWouldLoseItsState) {
  struct Forgetful : FusedAdam {
    using FusedAdam::FusedAdam;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  };
  SmallRun<Forgetful> run;
  run.train(1);
  EXPECT_ERROR(run.state.save(TempFolder().path() / "run"), "does not implement save()");
}

void expect_three_steps_in(const char* file) {
  SmallRun run(9);
  run.state.load(file, {.strict = true});
  EXPECT_EQ(run.step.steps(), 3);
  EXPECT_EQ(run.step.schedule().position(), 3);
  EXPECT_EQ(run.optimizer.state().size(), 4);
  EXPECT_EQ(run.model.norm->num_batches_tracked.item<int>(), 3);
  if (!test_device().is_cpu()) return;
  run.train(2);
  SmallRun straight;
  straight.train(5);
  // The bias before a BatchNorm has only rounding for a gradient, which differs between processors.
  EXPECT_TRUE(close(run.model.linear->weight, straight.model.linear->weight, 1e-4));
}

TEST(TrainingState, OpensFormatVersion1) {
  expect_three_steps_in("tests/stored/checkpoint-v1.safetensors");
}

TEST(TrainingState, OpensFormatVersion2) {
  expect_three_steps_in("tests/stored/checkpoint-v2.safetensors");
}

}  // namespace
}  // namespace hearth::testing
