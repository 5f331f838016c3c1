// Optimizers in checkpoints: plain tensors, archives, version 1, and weights outside the modules.
#include <torch/optim.h>

#include "support/one_weight.hpp"
#include "support/small_run.hpp"
#include "train/checkpoint_file.hpp"

namespace hearth::testing {
namespace {

namespace optim = torch::optim;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(std::vector<Tensor>)>;

template <class Optimizer, class Options>
MakeOptimizer maker(const Options& options) {
  return [options](std::vector<Tensor> weights) {
    return std::make_unique<Optimizer>(std::move(weights), options);
  };
}

struct CountingAdam : optim::Adam {
  using Adam::Adam;
  Tensor step(LossClosure closure) override {
    param_groups()[0].options().set_lr(0.1 / static_cast<double>(++count));
    return Adam::step(closure);
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    Adam::save(archive);
    archive.write("count", c10::IValue(count));
  }
  void load(torch::serialize::InputArchive& archive) override {
    Adam::load(archive);
    c10::IValue value;
    archive.read("count", value);
    count = value.toInt();
  }
  int64_t count = 0;
};

/// A loop without `TrainStep`, on a tied weight, a second one, and a temperature outside the
/// module.
struct TiedRun {
  explicit TiedRun(const MakeOptimizer& make, double start = 1, at::ScalarType dtype = at::kFloat)
      : tied(model.register_parameter("embedding", (at::arange(6).view({2, 3}) * start).to(dtype))),
        bias(model.register_parameter("bias", at::full({3}, start, dtype))),
        temperature(at::full({}, start, dtype).requires_grad_()) {
    model.register_parameter("head", tied);
    optimizer = make({tied, bias, tied, temperature});
    state.add("model", model).add("optimizer", *optimizer);
  }

  void train(int steps) const {
    for (int i = 0; i < steps; ++i) {
      optimizer->step([&] {
        optimizer->zero_grad();
        const Tensor loss = ((tied + bias).sin() * temperature - 0.3).pow(4).sum();
        loss.backward();
        return loss;
      });
    }
  }

  [[nodiscard]] Tensor weights() const {
    return at::flatten_dense_tensors({tied, bias, temperature}).detach();
  }

  torch::nn::Module model;
  Tensor tied;
  Tensor bias;
  Tensor temperature;
  std::unique_ptr<optim::Optimizer> optimizer;
  TrainingState state;
};

const MakeOptimizer kAdam = maker<optim::Adam>(optim::AdamOptions(0.05).amsgrad(true));
const MakeOptimizer kFusedAdam = maker<FusedAdam>(optim::AdamOptions(0.05).amsgrad(true));
const MakeOptimizer kSubclass = maker<CountingAdam>(optim::AdamOptions(0.05));

std::map<std::string, MakeOptimizer> every_optimizer() {
  const auto lbfgs = optim::LBFGSOptions(0.1).max_iter(2).history_size(4);
  return {{"SGD", maker<optim::SGD>(optim::SGDOptions(0.01).momentum(0.9).nesterov(true))},
          {"Adam", kAdam},
          {"AdamW", maker<optim::AdamW>(optim::AdamWOptions(0.05))},
          {"FusedAdam", kFusedAdam},
          {"FusedAdamW", maker<FusedAdamW>(optim::AdamWOptions(0.05))},
          {"RMSprop", maker<optim::RMSprop>(optim::RMSpropOptions().momentum(0.5).centered(true))},
          {"Adagrad", maker<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1))},
          {"LBFGS", maker<optim::LBFGS>(lbfgs)},
          {"Wolfe", maker<optim::LBFGS>(optim::LBFGSOptions(lbfgs).line_search_fn("strong_wolfe"))},
          {"subclass", kSubclass}};
}

TEST(OptimizerState, ResumesBitForBitAndOnlyASubclassIsAnArchive) {
  const TempFolder folder;
  const auto file = folder.path() / "run";
  for (const auto& [name, make] : every_optimizer()) {
    for (const auto& [saved_at, trained_before] : {std::pair(0, 2), {1, 0}, {3, 0}, {3, 5}}) {
      SCOPED_TRACE(c10::str(name, ' ', saved_at, ' ', trained_before));
      TiedRun straight(make);
      straight.train(saved_at);
      straight.state.save(file);
      straight.train(3);
      EXPECT_EQ(read_safetensors(file).tensors.contains("optimizer.archive"), name == "subclass");

      TiedRun resumed(make, 2);
      resumed.train(trained_before);
      resumed.state.load(file, {.strict = true});
      resumed.train(3);
      EXPECT_TRUE(resumed.weights().equal(straight.weights()));
    }
  }
}

TEST(OptimizerState, ARefusedLoadAndATrialChangeNothing) {
  const TempFolder folder;
  const auto file = folder.path() / "run";
  for (const auto& [name, make] : every_optimizer()) {
    SCOPED_TRACE(name);
    TiedRun other(make, 2);
    other.train(1);
    other.optimizer->param_groups()[0].options().set_lr(0.7);
    other.state.note("window", 1).save(file);
    TiedRun twin(make);
    twin.train(6);

    TiedRun run(make);
    run.train(3);
    EXPECT_ERROR(run.state.note("window", 2).load(file, {.strict = true}), "window is 2");
    const Tensor grad = run.temperature.grad();
    const Tensor values = grad.clone();
    run.state.preserve([&] { run.train(2); });
    EXPECT_TRUE(run.temperature.grad().is_same(grad) && grad.equal(values));
    run.train(3);
    EXPECT_TRUE(run.weights().equal(twin.weights()));
  }
}

TEST(OptimizerState, AdamAndFusedAdamLoadEachOthers) {
  const TempFolder folder;
  const MakeOptimizer bare_subclass = [](std::vector<Tensor> weights) {
    struct Bare : optim::Adam {
      using Adam::Adam;
    };
    return std::make_unique<Bare>(std::move(weights), optim::AdamOptions(0.05).amsgrad(true));
  };
  for (const auto& [from, to] : {std::pair(kAdam, kFusedAdam),
                                 {kFusedAdam, kAdam},
                                 {kAdam, bare_subclass},
                                 {bare_subclass, kFusedAdam}}) {
    TiedRun first(from);
    first.train(3);
    first.state.save(folder.path() / "run");
    first.train(3);
    TiedRun second(to, 2);
    const LoggedWarnings warnings;
    second.state.load(folder.path() / "run");
    EXPECT_THAT(warnings.text, HasSubstr("optimizer class is"));
    second.train(3);
    EXPECT_TRUE(close(second.weights(), first.weights(), 1e-6));
  }
}

TEST(OptimizerState, KeepsMasterWeights) {
  const TempFolder folder;
  const auto file = folder.path() / "run";
  const MakeOptimizer make = maker<FusedAdamW>(optim::AdamWOptions(1e-3));
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    TiedRun straight(make, 1, dtype);
    straight.train(3);
    straight.state.save(file);
    straight.train(30);
    const TensorMap saved = read_safetensors(file).tensors;
    EXPECT_EQ(saved.at("optimizer.state.0.master").scalar_type(), at::kFloat);
    TiedRun resumed(make, 2, dtype);
    resumed.state.load(file);
    resumed.state.save(file);
    for (const auto& [name, tensor] : read_safetensors(file).tensors)
      EXPECT_TRUE(tensor.equal(saved.at(name))) << name;
    resumed.train(30);
    EXPECT_TRUE(resumed.weights().equal(straight.weights()));
  }
}

/// As the first release wrote it: the archive lists the tied weight twice, and the temperature's
/// value is not in the file.
void save_as_version_1(TiedRun& run, const std::filesystem::path& file) {
  std::vector<Tensor>& listed = run.optimizer->param_groups()[0].params();
  listed.insert(listed.begin() + 2, run.tied);
  torch::serialize::OutputArchive archive;
  run.optimizer->save(archive);
  listed.erase(listed.begin() + 2);
  std::vector<uint8_t> bytes;
  archive.save_to([&](const void* data, size_t size) {
    std::copy_n(static_cast<const uint8_t*>(data), size, std::back_inserter(bytes));
    return size;
  });
  TensorMap tensors{{"optimizer.archive", at::tensor(bytes)}};
  for (const auto& [name, weight] : weights_of(run.model)) tensors["model." + name] = weight;
  detail::write_checkpoint(file, tensors);
  Safetensors content = read_safetensors(file);
  content.metadata["hearth.checkpoint"] = "1";
  write_safetensors(file, content);
}

TEST(OptimizerState, Version1WithATiedWeightResumesBitForBit) {
  const TempFolder folder;
  for (const auto& [name, make] : every_optimizer()) {
    if (name == "LBFGS" || name == "Wolfe") continue;  // LibTorch cannot archive a short history.
    SCOPED_TRACE(name);
    TiedRun straight(make);
    straight.train(3);
    save_as_version_1(straight, folder.path() / "run");
    TiedRun resumed(make, 2);
    resumed.train(1);
    TiedRun twin(make, 2);
    twin.train(2);
    EXPECT_ERROR(resumed.state.load(folder.path() / "run", {.strict = true}), "lacks weights");
    resumed.train(1);
    EXPECT_TRUE(resumed.weights().equal(twin.weights()));

    const LoggedWarnings warnings;
    resumed.state.load(folder.path() / "run");
    EXPECT_THAT(warnings.text, HasSubstr("weights.2 of shape []; they keep their present values"));
    resumed.temperature.detach().copy_(straight.temperature.detach());
    straight.train(3);
    resumed.train(3);
    EXPECT_TRUE(resumed.weights().equal(straight.weights()));
  }
}

TEST(OptimizerState, RefusesStateOfOtherWeights) {
  const TempFolder folder;
  TiedRun run(kAdam);
  run.train(1);
  run.state.save(folder.path() / "run");
  const auto load_with = [&](const std::vector<Tensor>& weights) {
    optim::Adam optimizer(weights);
    TrainingState().add("model", run.model).add("optimizer", optimizer).load(folder.path() / "run");
  };
  EXPECT_ERROR(load_with({run.tied, run.bias}), "hold [3] weights and not [2]");
  EXPECT_ERROR(load_with({run.bias, run.tied, run.temperature}), "has the shape [2, 3]");
}

TEST(OptimizerState, KeepsTheSparseMomentumOfAnEmbedding) {
  const TempFolder folder;
  const auto run = [&](bool resume) {
    const Tensor table = at::ones({5, 2}).requires_grad_();
    optim::SGD optimizer({table}, optim::SGDOptions(0.1).momentum(0.9));
    TrainingState state;
    state.add("optimizer", optimizer);
    if (resume) state.load(folder.path() / "run");
    for (int64_t row = resume ? 2 : 0; row < 4; ++row) {
      optimizer.zero_grad();
      at::embedding(table, at::tensor({row}), -1, false, /*sparse=*/true).sum().backward();
      optimizer.step();
      if (row == 1) state.save(folder.path() / "run");
    }
    return table.detach();
  };
  const Tensor straight = run(false);
  EXPECT_TRUE(run(true).equal(straight));
}

}  // namespace
}  // namespace hearth::testing
