// The files of Metrics through resumes, damage and failing writes.
#include <hearth/train/metrics.hpp>
#include <sys/resource.h>

#include <csignal>

#include "support/metric_lines.hpp"
#include "support/one_weight.hpp"
#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

constexpr const char* kDiscarded = "metrics.discarded.jsonl";

/// In this scope, writing a file beyond `bytes` fails, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(uintmax_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;

 private:
  rlimit before_{};
  void (*handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

/// tests/programs/test_metrics.py names the folder, and then reads it with TensorBoard.
TEST(MetricFiles, HoldEachValueOnceAfterAResume) {
  const TempFolder temporary;
  const fs::path folder = variable_or("HEARTH_TEST_METRICS_DIR", temporary.path().c_str());
  const fs::path checkpoint = temporary.path() / "checkpoint";
  const std::string odd_tag = "a \"b\"\\\n\t火🔥\u2028/" + std::string(200, 'c');
  std::map<std::string, Series> first;
  {
    SmallRun run;
    Metrics metrics(run.step, folder);
    run.train(3);
    metrics.log("kept", 1);
    metrics.log("again", 1);
    run.state.save(checkpoint);
    run.train(200);
    metrics.log("lost", 1);
    metrics.flush();
    first = read_metrics(folder);
  }
  {
    SmallRun run(1);
    Metrics metrics(run.step, folder);
    run.state.load(checkpoint);
    metrics.log("again", 2);
    run.train(2);
    metrics.log(odd_tag, 0.1);
    metrics.log("nan", NAN);
    metrics.log("high", INFINITY);
    metrics.log("low", at::tensor({-INFINITY}).to(at::kHalf));
  }
  auto written = read_metrics(folder);
  EXPECT_THAT(steps_of(written["train/loss"]), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_EQ(written["train/loss"][5], first["train/loss"][5]);
  EXPECT_EQ(written["kept"], (Series{{3, 1}}));
  EXPECT_EQ(written["again"], (Series{{3, 2}}));
  EXPECT_EQ(written[odd_tag], (Series{{5, 0.1}}));
  EXPECT_TRUE(std::isnan(written["nan"][5]));
  EXPECT_EQ(written["high"][5], INFINITY);
  EXPECT_EQ(written["low"][5], -INFINITY);
  EXPECT_FALSE(written.contains("lost"));
  auto discarded = read_metrics(folder, kDiscarded);
  EXPECT_EQ(discarded["train/loss"].size(), 200);
  EXPECT_EQ(discarded["lost"], first["lost"]);
}

TEST(MetricFiles, HaveAllThatACheckpointHas) {
  const TempFolder folder;
  SmallRun run;
  const Hook earlier = run.step.on_step([&](const auto&) { run.state.save(folder.path() / "a"); });
  const Metrics metrics(run.step, folder.path());
  run.train(2);
  EXPECT_THAT(steps_of(read_metrics(folder.path())["train/loss"]), ElementsAre(1, 2));
}

TEST(MetricFiles, LoseLaterStepsOnlyOnceTrainingGoesOnFromAnEarlierOne) {
  const TempFolder folder;
  SmallRun run;
  Metrics metrics(run.step, folder.path());
  run.train(1);
  run.state.save(folder.path() / "best");
  run.train(3);
  run.state.load(folder.path() / "best");
  metrics.log("test", 7);
  metrics.flush();
  EXPECT_THAT(steps_of(read_metrics(folder.path())["train/loss"]), ElementsAre(1, 2, 3, 4));
  run.train(1);
  metrics.flush();
  auto written = read_metrics(folder.path());
  EXPECT_THAT(steps_of(written["train/loss"]), ElementsAre(1, 2));
  EXPECT_EQ(written["test"], (Series{{1, 7}}));
}

TEST(MetricFiles, TakeANewValueForALoadedStepWheneverTheyWereFlushed) {
  for (const int64_t flush_steps : {1, 100}) {
    const TempFolder folder;
    SmallRun run;
    Metrics metrics(run.step, folder.path(), {.flush_steps = flush_steps});
    for (const char* name : {"first", "second"}) {
      run.train(2);
      metrics.log("own", 1);
      run.state.save(folder.path() / name);
    }
    run.train(2);
    for (const char* name : {"second", "first", "second"}) {
      run.state.load(folder.path() / name);
      metrics.log("own", 3);
      metrics.log("own", 5);
    }
    metrics.flush();
    EXPECT_EQ(read_metrics(folder.path())["own"], (Series{{2, 4}, {4, 4}}));
  }
}

TEST(MetricFiles, HoldOneMeanAcrossAFlush) {
  const TempFolder folder;
  SmallRun run;
  Metrics metrics(run.step, folder.path(), {.tensorboard = false});
  for (const double value : {1, 3}) {
    metrics.log("own", value);
    metrics.flush();
  }
  EXPECT_EQ(read_metrics(folder.path())["own"], (Series{{0, 2}}));
  for (const auto& entry : fs::directory_iterator(folder.path()))
    EXPECT_FALSE(entry.path().filename().string().starts_with("events"));
}

TEST(MetricFiles, GoOnFromVersionOneWhereverItWasTorn) {
  const std::string stored = read_file("tests/stored/metrics-v1.jsonl");
  const size_t last_line = stored.rfind('\n', stored.size() - 2) + 1;
  for (const size_t length : {last_line + 1, last_line + 30, stored.size() - 1, stored.size()}) {
    TempFolder folder;
    folder.write("metrics.jsonl", stored.substr(0, length));
    SmallRun run;
    const LoggedWarnings warnings;
    run.step.set_steps(2);
    Metrics metrics(run.step, folder.path());
    run.train(1);
    metrics.flush();
    const bool torn = length < stored.size() - 1;  // Without only its line break, a line is whole.
    EXPECT_EQ(warnings.text.find("1 unfinished or damaged") != std::string::npos, torn);
    EXPECT_THAT(read_file(folder.path() / "metrics.jsonl"),
                ::testing::StartsWith(torn ? stored.substr(0, last_line) : stored));
    EXPECT_EQ(read_file(folder.path() / kDiscarded),
              torn ? stored.substr(last_line, length - last_line) + '\n' : "");
    EXPECT_THAT(steps_of(read_metrics(folder.path())["train/loss"]), ElementsAre(1, 2, 3));
  }
}

TEST(MetricFiles, GoOnFromAFirstLineThatWasTorn) {
  TempFolder folder;
  folder.write("metrics.jsonl", "{\"step\":1,\"ta");
  SmallRun run;
  const Metrics metrics(run.step, folder.path(), {.flush_steps = 1});
  run.train(1);
  EXPECT_THAT(steps_of(read_metrics(folder.path())["train/loss"]), ElementsAre(1));
}

TEST(MetricFiles, LoseNothingWhenAnEditorSavesThemDuringTheRun) {
  using Edit = std::function<std::string(const std::string&)>;
  const std::vector<Edit> edits{
      [](const auto& text) { return text; },
      [](const auto& text) { return text.substr(0, text.size() - 1); },
      [](const auto& text) { return "\n" + text + " \r\n\n"; },
      [](const auto& text) { return "\xef\xbb\xbf" + text.substr(0, text.size() - 1) + "\r\n"; }};
  for (const Edit& edit : edits) {
    TempFolder folder;
    const fs::path file = folder.path() / "metrics.jsonl";
    SmallRun run;
    const Metrics metrics(run.step, folder.path(), {.flush_steps = 1});
    run.train(2);
    fs::rename(folder.write("saved", edit(read_file(file))), file);
    run.train(2);
    auto written = read_metrics(folder.path());
    EXPECT_EQ(written.size(), 4);
    for (const auto& [tag, series] : written)
      EXPECT_THAT(steps_of(series), ElementsAre(1, 2, 3, 4));
    EXPECT_FALSE(fs::exists(folder.path() / kDiscarded));
  }
}

TEST(MetricFiles, StartAgainInARemovedFolderUnlessAnotherRunTookIt) {
  const TempFolder temporary;
  const fs::path folder = temporary.path() / "run";
  SmallRun run;
  Metrics metrics(run.step, folder);
  fs::remove_all(folder);
  run.train(1);
  metrics.flush();
  EXPECT_THAT(steps_of(read_metrics(folder)["train/loss"]), ElementsAre(1));
  const auto holds_events = [](const fs::directory_entry& entry) {
    const std::string bytes = entry.is_regular_file() ? read_file(entry) : "";
    return bytes.find("train/loss", bytes.find("brain.Event:2")) != std::string::npos;
  };
  EXPECT_EQ(std::count_if(fs::directory_iterator(folder), {}, holds_events), 1);

  fs::remove_all(folder);
  SmallRun other;
  const Metrics others(other.step, folder);
  run.train(1);
  EXPECT_ERROR(metrics.flush(), "another run is using this folder");
  EXPECT_TRUE(read_metrics(folder).empty());
}

TEST(MetricFiles, AreLeftAloneIfNewerForeignOrInUse) {
  SmallRun run;
  for (const auto& [content, error] :
       {std::pair("{\"hearth.metrics\":2}\n", "its format has version 2"),
        std::pair("{\"loss\":1}\n", "another program's file"),
        std::pair("{\"loss\": NaN}\n", "none of its lines can be read"),
        std::pair("{\"step\":1}\r{\"step\":2}\r", "none of its lines can be read"),
        std::pair("{\"loss\":1}", "another program's file")}) {
    TempFolder folder;
    const fs::path file = folder.write("metrics.jsonl", content);
    EXPECT_ERROR(Metrics(run.step, folder.path()), error);
    EXPECT_EQ(read_file(file), content);
    EXPECT_ERROR(Metrics(run.step, file / "below"), "cannot write: Not a directory");
  }
  const TempFolder folder;
  const Metrics first(run.step, folder.path());
  EXPECT_ERROR(Metrics(run.step, folder.path()), "another run is using this folder");
}

TEST(MetricFiles, ReportAFailedWriteAndLoseNothing) {
  const TempFolder folder;
  SmallRun run;
  Metrics metrics(run.step, folder.path(), {.flush_steps = 1});
  const LoggedWarnings errors;
  run.train(1);
  std::string thrown;
  {
    const FileSizeLimit limit(fs::file_size(folder.path() / "metrics.jsonl") + 10);
    run.train(2);
    thrown = error_of([&] { metrics.flush(); });
  }
  EXPECT_THAT(thrown, HasSubstr("metrics.jsonl: cannot write: File too large"));
  EXPECT_THAT(errors.text, HasSubstr("metrics.jsonl: cannot write: File too large"));
  run.train(1);
  EXPECT_THAT(steps_of(read_metrics(folder.path())["train/loss"]), ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace hearth::testing
