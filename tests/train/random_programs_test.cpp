// Seeded random training programs against a plain loop in one process. This holds for any number of
// ranks, and test_ranks.py starts it on two and three.
#include <hearth/distributed/ddp.hpp>
#include <hearth/train/batch_size.hpp>
#include <hearth/train/fused_adam.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <random>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using Tensors = std::vector<Tensor>;
namespace optim = torch::optim;

constexpr double kRate = 0.05;
constexpr int64_t kWarmup = 3;

enum class Rule : uint8_t { Sgd, AdamW, FusedAdamW };

struct Program {
  bool tied;
  bool outside_weight;
  bool through_wrapper;  ///< Or else the step is made on the bare model, beside the wrapper.
  bool scheduled;
  Rule rule;
  int64_t window;
  double clip_norm;
};

/// One rank's call: no samples, or at least two for BatchNorm.
struct Batch {
  int64_t first;
  int64_t size;
  bool poisoned;
};

struct Model : torch::nn::Module {
  Model(const Program& program, uint64_t seed) {
    at::manual_seed(seed);
    body = register_parameter("body", at::randn({3, 3}, at::kDouble));
    head = register_parameter("head", program.tied ? body : at::randn({3, 3}, at::kDouble));
    shift = register_parameter("shift", at::randn({3}, at::kDouble));
    norm->to(at::kDouble);
    temperature = at::rand({}, at::kDouble).add(1).requires_grad_(program.outside_weight);
    if (!program.outside_weight) temperature.fill_(1);
  }

  Tensor loss(const Batch& batch) {
    const Tensor samples = at::arange(batch.first, batch.first + batch.size, at::kDouble);
    const Tensor x = (samples.unsqueeze(1) * at::arange(1, 4)).sin() * (batch.poisoned ? NAN : 1);
    seen.add_(x.sum());
    return (norm(x.mm(body)).tanh().mm(head) + shift - x).square().mean() * temperature;
  }

  /// As a user would list them, with a tied weight twice.
  [[nodiscard]] Tensors trained() const {
    Tensors all = parameters();
    if (temperature.requires_grad()) all.push_back(temperature);
    return all;
  }

  [[nodiscard]] Tensor numbers() const {
    Tensors all{temperature.reshape({1})};
    for (const Tensors& tensors : {parameters(), buffers()}) {
      for (const Tensor& tensor : tensors) all.push_back(tensor.flatten().to(at::kDouble));
    }
    return at::cat(all).detach();
  }

  Tensor body;
  Tensor head;
  Tensor shift;
  Tensor temperature;
  Tensor seen = register_buffer("seen", at::zeros({}, at::kDouble));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
};

std::unique_ptr<optim::Optimizer> make_optimizer(Rule rule, const Tensors& tensors) {
  if (rule == Rule::AdamW) return std::make_unique<optim::AdamW>(tensors, kRate);
  if (rule == Rule::FusedAdamW) return std::make_unique<FusedAdamW>(tensors, kRate);
  return std::make_unique<optim::SGD>(tensors, optim::SGDOptions(kRate).momentum(0.5));
}

/// LibTorch alone. It computes every rank's calls, and keeps every rank's buffers.
class PlainLoop {
 public:
  PlainLoop(const Program& program, int ranks)
      : model(program, 0), program_(program), trained_(model.trained()), buffers_(ranks, copy()) {
    if (program.tied) trained_.erase(trained_.begin());
    optimizer_ = make_optimizer(program.rule == Rule::Sgd ? Rule::Sgd : Rule::AdamW, trained_);
  }

  /// `calls` is [call][rank].
  void train(const std::vector<std::vector<Batch>>& calls) {
    std::vector<Tensors> after = buffers_;
    double samples = 0;
    bool poisoned = false;
    optimizer_->zero_grad();
    for (const std::vector<Batch>& call : calls) {
      for (size_t rank = 0; rank < call.size(); ++rank) {
        if (call[rank].size == 0) continue;
        set(after[rank]);
        (model.loss(call[rank]) * call[rank].size).backward();
        after[rank] = copy();
        samples += static_cast<double>(call[rank].size);
        poisoned |= call[rank].poisoned;
      }
    }
    if (poisoned || samples == 0) return;
    buffers_ = after;
    for (const Tensor& weight : trained_) {
      if (weight.grad().defined()) weight.grad().div_(samples);
    }
    if (program_.clip_norm > 0) torch::nn::utils::clip_grad_norm_(trained_, program_.clip_norm);
    const double share = std::min(1.0, static_cast<double>(++taken_) / (kWarmup + 1));
    optimizer_->param_groups()[0].options().set_lr(kRate * (program_.scheduled ? share : 1));
    optimizer_->step();
  }

  void broadcast_buffers() { std::ranges::fill(buffers_, Tensors(buffers_[0])); }

  Tensor numbers_on(int rank) {
    set(buffers_[rank]);
    return model.numbers();
  }

  Model model;

 private:
  [[nodiscard]] Tensors copy() const {
    Tensors all = model.buffers();
    for (Tensor& buffer : all) buffer = buffer.clone();
    return all;
  }
  void set(const Tensors& values) const { at::_foreach_copy_(model.buffers(), values); }

  Program program_;
  Tensors trained_;
  std::vector<Tensors> buffers_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  int64_t taken_ = 0;
};

/// One process's life, from its start or a resume.
struct HearthRun {
  HearthRun(const Program& program, ProcessGroup& group, HardwareManager& hw, uint64_t seed)
      : model(program, seed),
        ddp(group, model),
        optimizer(make_optimizer(program.rule, model.trained())) {
    TrainStepOptions options{.clip_norm = program.clip_norm, .accumulation_steps = program.window};
    if (program.scheduled) options.lr_schedule = Schedule::constant(kWarmup);
    if (program.through_wrapper) {
      step.emplace(hw, ddp, *optimizer, options);
    } else {
      ddp.include(*optimizer);
      step.emplace(hw, model, *optimizer, options);
    }
  }

  Model model;
  DistributedDataParallel ddp;
  std::unique_ptr<optim::Optimizer> optimizer;
  std::optional<TrainStep> step;
};

class RandomPrograms : public ::testing::Test {
 protected:
  void run_program(int seed) {
    random_.seed(seed);
    const Program program{
        below(2) == 0, below(2) == 0, below(3) > 0, below(2) == 0, static_cast<Rule>(below(3)),
        1 + below(3),  below(2) * 0.5};
    PlainLoop plain(program, group_.world_size());
    run_.emplace(program, group_, hw_, group_.rank());
    for (int action = 0; action < 12; ++action) {
      const int kind = below(10);
      SCOPED_TRACE(c10::str("program ", seed, ", action ", action, " of kind ", kind));
      if (kind == 0) search();
      if (kind == 1) save_and_resume(program, plain);
      if (kind == 2) toggle_frozen(plain.model);
      if (kind > 2) plain.train(train_a_window(program));
      // No assertion that returns, since the other ranks would wait for this one.
      EXPECT_TRUE(close(run_->model.numbers(), plain.numbers_on(group_.rank()), 1e-6));
    }
  }

 private:
  int below(int n) { return static_cast<int>(random_() % n); }

  std::vector<std::vector<Batch>> train_a_window(const Program& program) {
    const bool cut_short = below(4) == 0;
    std::vector<std::vector<Batch>> calls(cut_short ? 1 : program.window);
    for (std::vector<Batch>& call : calls) {
      for (int rank = 0; rank < group_.world_size(); ++rank)
        call.push_back({below(100), below(5) == 0 ? 0 : 3 + below(3), below(12) == 0});
      if (below(6) == 0 && group_.world_size() == 1) fail_a_call();
      const Batch& own = call[group_.rank()];
      (*run_->step)([&] { return run_->model.loss(own); }, static_cast<double>(own.size));
    }
    if (cut_short) run_->step->flush();
    return calls;
  }

  void fail_a_call() {
    const auto fails = [&]() -> Tensor {
      run_->model.loss({0, 4, false});
      throw std::out_of_range("a bad batch");
    };
    EXPECT_THROW((*run_->step)(fails), std::out_of_range);
  }

  void search() {
    const auto loss = [&](int64_t size) {
      Tensor computed = run_->model.loss({0, size + 1, false});
      TORCH_CHECK_WITH(OutOfMemoryError, size <= 2, "full");
      return computed;
    };
    EXPECT_EQ(find_batch_size(*run_->step, loss, {.margin = 0}).batch_size, 2);
  }

  void save_and_resume(const Program& program, PlainLoop& plain) {
    run_->ddp.broadcast_buffers();
    plain.broadcast_buffers();
    TrainingState(*run_->step).save(folder_ / "random program");
    const int64_t steps = run_->step->steps();
    run_.emplace(program, group_, hw_, 100 + below(100) + group_.rank());
    TrainingState(*run_->step).load(folder_ / "random program");
    EXPECT_EQ(run_->step->steps(), steps);
    for (size_t i = 0; i < plain.model.parameters().size(); ++i)
      run_->model.parameters()[i].requires_grad_(plain.model.parameters()[i].requires_grad());
  }

  /// The last parameters, of the norm, always train.
  void toggle_frozen(const Model& twin) {
    const int index = below(3);
    const bool trains = !twin.parameters()[index].requires_grad();
    twin.parameters()[index].requires_grad_(trains);
    run_->model.parameters()[index].requires_grad_(trains);
  }

  ProcessGroup group_{{.timeout = std::chrono::seconds(120)}};
  HardwareManager hw_{{.device = "cpu", .precision = Precision::FP32}};
  TempFolder own_folder_;
  std::filesystem::path folder_ = variable_or("HEARTH_TEST_FOLDER", own_folder_.path().c_str());
  std::mt19937 random_;  // Every rank draws the same numbers.
  std::optional<HearthRun> run_;
};

TEST_F(RandomPrograms, EqualAPlainLoop) {
  for (int seed = 0; seed < 40; ++seed) run_program(seed);
}

}  // namespace
}  // namespace hearth::testing
