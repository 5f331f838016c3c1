// What a resumed run gets back beyond weights, what it is told, and what that costs in memory.
#include <torch/optim.h>

#include "support/one_weight.hpp"
#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

namespace optim = torch::optim;

struct Resume : ::testing::Test {
  TempFolder folder;
  std::filesystem::path file = folder.path() / "run.safetensors";
  HardwareManager hw{{.device = "cpu", .precision = Precision::FP32}};
};

TEST_F(Resume, GoesOnWithLibTorchsSchedulers) {
  const auto rates = [&](bool resume) {
    OneWeight model;
    optim::SGD optimizer(model.parameters(), 0.1);
    optim::StepLR step_lr(optimizer, 3, 0.5);
    optim::ReduceLROnPlateauScheduler plateau(optimizer, optim::ReduceLROnPlateauScheduler::min,
                                              0.1F, /*patience=*/4);
    TrainStep step(hw, model, optimizer);
    TrainingState state(step);
    step.set_lr_scheduler(step_lr);
    state.add("plateau", plateau);
    if (resume) state.load(file, {.strict = true});
    std::vector<double> seen;
    while (step.steps() < 12) {
      state.preserve([&] { step([&] { return model.w.sum(); }); });
      step([&] { return model.w.sum(); });
      plateau.step(static_cast<float>(step.steps()));
      if (step.steps() == 4) state.save(file);
      if (step.steps() > 4) seen.push_back(optimizer.param_groups()[0].options().get_lr());
    }
    return seen;
  };
  const std::vector<double> straight = rates(false);
  EXPECT_NEAR(straight.back(), 0.1 / 8 / 100, 1e-9);
  EXPECT_EQ(rates(true), straight);
}

TEST_F(Resume, NamesEachDifferenceAndWhatHolds) {
  OneWeight model;
  optim::AdamW old_optimizer(model.parameters(), optim::AdamWOptions(0.1).weight_decay(0.5));
  TrainStep old_step(hw, model, old_optimizer, {.clip_norm = 1, .schedule = {{2, 12}}});
  TrainingState old_state(old_step);
  old_step([&] { return model.w.sum(); });
  old_state.note("--window", 256).note("dropout", 0.1).note("data", "a.txt").save(file);

  OneWeight other;
  FusedAdamW optimizer(other.parameters(), optim::AdamWOptions(0.2).betas({0.9, 0.95}));
  TrainStep step(hw, other, optimizer, {.accumulation_steps = 2, .schedule = {{2, 20}}});
  TrainingState state(step);
  state.note("--window", 128).note("dropout", 0.1).note("data", "b.txt");
  const auto& options = static_cast<optim::AdamWOptions&>(optimizer.param_groups()[0].options());

  EXPECT_ERROR(state.load(file, {.strict = true}), "optimizer weight_decay is 0.01, but was 0.5");
  EXPECT_EQ(options, optim::AdamWOptions(0.2).betas({0.9, 0.95}));
  EXPECT_EQ(std::tuple(other.value(), step.steps(), optimizer.state().size()), std::tuple(1, 0, 0));

  LoggedWarnings warnings;
  state.load(file);
  const std::string saved = " in the saved run; the saved value holds";
  const std::string own = " in the saved run; this run's value holds";
  for (const std::string& line :
       {"optimizer weight_decay is 0.01, but was 0.5" + saved,
        "optimizer beta2 is 0.95, but was 0.999" + saved,
        "optimizer lr is 0.2, but was 0.1" + saved,
        "optimizer class is FusedAdamW, but was AdamW" + own, "clip_norm is 0, but was 1" + own,
        "accumulation_steps is 2, but was 1" + own, "--window is 128, but was 256" + own,
        "data is b.txt, but was a.txt" + own,
        "schedule is " + step.scheduler()->schedule().description() + ", but was " +
            old_step.scheduler()->schedule().description() + own}) {
    EXPECT_THAT(warnings.text, HasSubstr(line));
  }
  EXPECT_EQ(std::ranges::count(warnings.text, ';'), 9) << warnings.text;
  EXPECT_EQ(options, optim::AdamWOptions(0.1).weight_decay(0.5));

  warnings.text.clear();
  old_state.load(file);
  EXPECT_EQ(warnings.text, "");
}

Tensor with_edges(int64_t nodes, const std::vector<int64_t>& ends) {
  const Tensor indices = at::tensor(ends).view({2, -1});
  return at::sparse_coo_tensor(indices, at::arange(1, indices.size(1) + 1, at::kFloat),
                               {nodes, nodes});
}

TEST_F(Resume, SavesASparseBufferSparse) {
  constexpr int64_t kNodes = 100'000;
  for (const at::Layout layout : {at::kSparse, at::kSparseCsr, at::kSparseCsc, at::kSparseBsr}) {
    SCOPED_TRACE(c10::str(layout));
    const auto graph = [&](const std::vector<int64_t>& ends) {
      const Tensor coo = with_edges(kNodes, ends);
      if (layout == at::kSparseBsr) return coo.to_sparse_bsr({2, 2});
      return layout == at::kSparse ? coo : coo.to_sparse(layout);
    };
    const auto same = [](const Tensor& a, const Tensor& b) {
      const auto [x, y] = std::pair(a.to_sparse().coalesce(), b.to_sparse().coalesce());
      return x.indices().equal(y.indices()) && x.values().equal(y.values());
    };
    OneWeight model;
    const Tensor edges = model.register_buffer("edges", graph({9, 0, 5, kNodes - 1}));
    TrainingState().add("model", model).note("a", 1).save(file);
    EXPECT_LT(std::filesystem::file_size(file), 1 << 20);

    OneWeight other;
    const Tensor loaded = other.register_buffer("edges", graph({1, 20, 30, 4, 5, 6}));
    TrainingState state;
    state.add("model", other).note("a", 2);
    EXPECT_ERROR(state.load(file, {.strict = true}), "a is 2");
    state.preserve([&] { state.load(file); });
    EXPECT_TRUE(same(loaded, graph({1, 20, 30, 4, 5, 6})));
    state.load(file);
    EXPECT_EQ(loaded.layout(), layout);
    EXPECT_TRUE(same(loaded, edges));
  }
}

TEST_F(Resume, ChecksSparseIndicesAndTakesADenseFormToo) {
  OneWeight model;
  const Tensor edges = model.register_buffer("edges", with_edges(4, {0, 1, 2, 3}));
  save_weights(model, file);
  Safetensors content = read_safetensors(file);
  content.tensors.at("edges:indices")[0][0] = 4;
  content.tensors.at("w").fill_(7);
  write_safetensors(file, content);
  EXPECT_ERROR(load_weights(model, file), "the sparse tensor edges is not valid");
  EXPECT_EQ(model.value(), 1);
  load_weights(model, TensorMap{{"w", model.w}, {"edges", at::eye(4)}});
  EXPECT_TRUE(edges.is_sparse() && edges.to_dense().equal(at::eye(4)));
}

TEST_F(Resume, NeedsNoSecondCopyOfAnything) {
  torch::nn::Linear model(1500, 2000);
  model->weight.set_data(model->weight.t().contiguous().t());
  optim::AdamW optimizer(model->parameters());
  TrainStep step(hw, *model, optimizer);
  TrainingState state(step);
  step([&] { return model(at::ones({1, 1500})).sum(); });
  const Tensor before = model->weight.detach().clone();
  const uint64_t held = hw.memory_stats().allocated;
  hw.reset_peak_memory();
  state.save(file);
  model->weight.detach().zero_();
  state.load(file);
  EXPECT_TRUE(model->weight.equal(before));
  model->weight.detach().zero_();
  load_weights(*model, file, {.prefix = "model."});
  EXPECT_TRUE(model->weight.equal(before));
  EXPECT_LT(hw.memory_stats().peak - held, before.nbytes() / 2);
  EXPECT_EQ(hw.memory_stats().allocated, held);
}

TEST_F(Resume, KeepsTheLastFewAndNoOtherFile) {
  int64_t count = 0;
  TrainingState state;
  state.add("count", count);
  folder.write("run.old-best.safetensors", "");
  folder.write("run.old-1.txt", "");
  for (count = 1; count <= 12; ++count) state.save(file, {.keep = 3});
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 5);
  for (const int64_t number : {10, 11}) {
    state.load(folder.path() / c10::str("run.old-", number, ".safetensors"));
    EXPECT_EQ(count, number);
  }
  EXPECT_TRUE(state.resume(file));
  EXPECT_EQ(count, 12);
  state.save(file);
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "run.old-10.safetensors"));
  EXPECT_ERROR(state.save(file, {.keep = 0}), "keep is 0");
}

}  // namespace
}  // namespace hearth::testing
