// The StoppingRanks tests hold for any number of ranks. test_stopping.py starts them on three.
#include <hearth/distributed/ddp.hpp>
#include <hearth/train/folder_lock.hpp>
#include <hearth/train/stop_handler.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/optim/sgd.h>

#include "support/child_process.hpp"
#include "support/one_weight.hpp"

namespace hearth::testing {
namespace {

struct Stopping : ::testing::Test {
  void call() {
    step([&] { return model.w.sum(); });
  }

  HardwareManager hw{{.device = "cpu"}};
  OneWeight model;
  torch::optim::SGD optimizer{model.parameters(), 0.1};
  TrainStep step{hw, model, optimizer, {.accumulation_steps = 2}};
};

TEST_F(Stopping, ASignalWithinAWindowSavesOnceAtItsEnd) {
  const TempFolder folder;
  TrainingState state(step);
  for (const int signal : {SIGTERM, SIGINT}) {
    int saves = 0;
    const StopHandler stop(step, [&] {
      state.save(folder.path() / "run");
      ++saves;
    });
    for (int i = 0; i < 3; ++i) call();
    std::raise(signal);
    EXPECT_FALSE(stop.stopped());
    call();
    EXPECT_EQ(stop.signal(), signal);
    const double at_the_stop = model.value();
    for (int i = 0; i < 2; ++i) call();
    EXPECT_EQ(saves, 1);
    state.load(folder.path() / "run");
    EXPECT_EQ(model.value(), at_the_stop);
  }
}

TEST_F(Stopping, ARehearsalIsNotSavedAndAFailedSaveIsTriedAgain) {
  int saves = 0;
  StopHandler stop(step, [&] { TORCH_CHECK(++saves > 1, "the disk is full"); });
  std::raise(SIGTERM);
  step.rehearse([&] {
    call();
    call();
  });
  EXPECT_EQ(saves, 0);
  call();
  EXPECT_ERROR(call(), "the disk is full");
  EXPECT_FALSE(stop.stopped());
  EXPECT_TRUE(stop.poll());
}

TEST(StopHandler, OnlyASecondCtrlCEndsTheProcess) {
  const auto after = [](const std::vector<int>& signals) {
    return in_child([&] {
      StopHandler stop;
      for (const int signal : signals) std::raise(signal);
      return stop.poll() ? 0 : 1;
    });
  };
  EXPECT_EQ(after({}), 1);
  EXPECT_EQ(after({SIGTERM, SIGTERM, SIGINT}), 0);
  EXPECT_EQ(after({SIGINT, SIGINT}), -SIGINT);
}

volatile std::sig_atomic_t earlier_handlers_calls = 0;

TEST(StopHandler, PassesOnASignalThatStoppedNothing) {
  const auto before =
      std::signal(SIGTERM, [](int) { earlier_handlers_calls = earlier_handlers_calls + 1; });
  for (const bool polls : {true, false}) {
    StopHandler outer;
    (void)StopHandler();
    std::raise(SIGTERM);
    if (polls) outer.poll();
    EXPECT_EQ(earlier_handlers_calls + 0, 0);
  }
  EXPECT_EQ(earlier_handlers_calls + 0, 1);
  std::signal(SIGTERM, before);
}

TEST(StopHandler, DoesNotShieldAForkedChild) {
  const StopHandler stop;
  EXPECT_EQ(in_child([] { return std::raise(SIGTERM); }), -SIGTERM);
}

TEST(FolderLock, RefusesASecondRunUntilTheFirstEnds) {
  TempFolder folder;
  const auto run = folder.path() / "new" / "run";
  {
    const FolderLock first(run);
    EXPECT_ERROR(FolderLock(run / "."),
                 c10::str("another run is using this folder (process ", getpid(), " on "));
    EXPECT_EQ(in_child([&] {
                return error_of([&] { (void)FolderLock(run); }).find("another run") !=
                       std::string::npos;
              }),
              1);
    TrainingState state;
    state.save(run / "state");
    EXPECT_TRUE(state.resume(run / "state"));
  }
  EXPECT_NO_THROW((void)FolderLock(run));
  EXPECT_ERROR(FolderLock(folder.write("file", "")), "file: cannot write: ");
}

TEST(FolderLock, EndsWithAKilledRunWhoseChildLivesOn) {
  const TempFolder folder;
  std::array<int, 2> test_ends{};
  ASSERT_EQ(pipe(test_ends.data()), 0);
  const int status = in_child([&] {
    const FolderLock lock(folder.path());
    if (fork() != 0) return pause();
    ::close(test_ends[1]);
    kill(getppid(), SIGKILL);
    char nothing = 0;
    return static_cast<int>(read(test_ends[0], &nothing, 1));
  });
  EXPECT_EQ(status, -SIGKILL);
  EXPECT_NO_THROW((void)FolderLock(folder.path()));
  for (const int end : test_ends) ::close(end);
}

struct StoppingRanks : ::testing::Test {
  ProcessGroup group{{.timeout = std::chrono::seconds(120)}};
  bool is_last = group.rank() == group.world_size() - 1;
  TempFolder own;
  std::filesystem::path shared = variable_or("HEARTH_TEST_FOLDER", own.path().c_str());
};

TEST_F(StoppingRanks, OneRanksSignalStopsAllThoughSomeHaveRunOutOfBatches) {
  HardwareManager hw({.device = "cpu"});
  OneWeight model;
  DistributedDataParallel ddp(group, model);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  TrainStep step(hw, ddp, optimizer, {.accumulation_steps = 2});
  TrainingState state(step);
  const StopHandler stop(step, [&] { state.save(shared / "stopped"); });

  const int batches = is_last ? 100 : 1 + 2 * group.rank();
  for (int i = 0; i < batches && !stop.stopped(); ++i) {
    if (is_last && i == 6) std::raise(SIGTERM);
    step([&] { return model.w.sum(); });
  }
  step.flush();
  EXPECT_EQ(stop.signal(), SIGTERM);
  EXPECT_EQ(step.steps(), 4);
  model.w.data().zero_();
  state.load(shared / "stopped");
  EXPECT_NEAR(model.value(), 0.6, 1e-6);
}

TEST_F(StoppingRanks, AgreeInALoopOfTheirOwn) {
  StopHandler stop(group);
  EXPECT_FALSE(stop.poll());
  if (is_last) std::raise(SIGINT);
  EXPECT_TRUE(stop.poll());
  EXPECT_EQ(stop.signal(), SIGINT);
}

TEST_F(StoppingRanks, ShareOneLockAndAreRefusedTogether) {
  const FolderLock lock(shared / "locked", group);
  EXPECT_ERROR(FolderLock(shared / "locked", group), "another run is using this folder");
  group.barrier();
}

}  // namespace
}  // namespace hearth::testing
