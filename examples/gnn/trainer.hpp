// The training loop of train_gnn.
#pragma once

#include <fmt/format.h>

#include "batches.hpp"
#include "common/progress.hpp"
#include "common/run.hpp"
#include "fingerprint.hpp"
#include "scores.hpp"

namespace example {

/// The scores are those of the epoch that did best on the validation nodes.
struct Training : RunOutcome {
  int64_t epochs = 0;
  int64_t best_epoch = 0;
  Scores validation;
  Scores test;
  double epoch_ms = 0;  ///< The median, with the loading and without the evaluation.
  std::vector<double> first_losses = {};  ///< This rank's, in ten steps.
};

class Trainer {
 public:
  Trainer(hearth::ProcessGroup& group, hearth::HardwareManager& hw, Network network,
          const hearth::data::NodeDataset& data, const Recipe& recipe, const Arguments& a)
      : a_(a),
        group_(group),
        hw_(hw),
        data_(data),
        batches_(data, recipe, a, hw, group),
        network_(std::move(network)),
        identity_(c10::str(a.model, ' ', recipe.residual, ' ', recipe.layers, ' ', recipe.heads,
                           ' ', a.seed, ' ', batches_.steps_per_epoch(), ' ', a.raw_features, ' ',
                           a.checkpoint ? fingerprint(data) : 0)),
        optimizer_(
            network_->parameters(),
            torch::optim::AdamOptions(recipe.learning_rate).weight_decay(recipe.weight_decay)),
        ddp_(group, *network_),
        step_(hw, ddp_, optimizer_),
        state_(step_) {
    constexpr int64_t kLeastEpochs = 10;
    run_.epochs =
        a.epochs.value_or(std::max(recipe.steps / batches_.steps_per_epoch(), kLeastEpochs));
    state_.add("identity", identity_).add("best_epoch", run_.best_epoch);
    for (const auto& [split, scores] :
         {std::pair{"validation", &run_.validation}, {"test", &run_.test}}) {
      const std::string name = split;
      state_.add(name + "_loss", scores->loss)
          .add(name + "_accuracy", scores->accuracy)
          .add(name + "_auc", scores->auc);
    }
    // These change the result, and neither the weights' shapes nor the optimizer record them.
    state_.note("--fanout", c10::Join(",", a.fanout))
        .note("--batch", a.batch)
        .note("--dropout", recipe.dropout)
        .note("--precision", std::string(to_string(hw.precision())));
    if (a.metrics) metrics_.emplace(step_, *a.metrics);
  }

  Training run() {
    if (group_.is_main()) std::cerr << batches_.scaler().description() << '\n';
    if (a_.checkpoint) {
      stop_.emplace(step_);
      resume();
    }
    take_steps();
    run_.last_step = step_.steps();
    if (stop_) run_.stop_signal = stop_->signal();
    stop_.reset();
    return run_;
  }

 private:
  void resume() {
    const std::string expected = identity_;
    if (!state_.resume(a_.checkpoint_file(), a_.loading)) {
      state_.save(a_.checkpoint_file());  // A folder that cannot be written should fail now.
      return;
    }
    TORCH_CHECK(
        identity_ == expected, a_.checkpoint_file().string(),
        ": it is of a run with another graph, model, --seed or number of steps in an epoch");
    run_.resumed_from_step = step_.steps();
    run_.epochs = std::max(run_.epochs, step_.steps() / batches_.steps_per_epoch());
    if (group_.is_main())
      std::cerr << "Resuming from step " << step_.steps() << ", with the saved --lr\n";
  }

  void take_steps() {
    const int64_t per_epoch = batches_.steps_per_epoch();
    const int64_t total = run_.epochs * per_epoch;
    const std::function<Batch()> next_batch = batches_.from_step(step_.steps(), total);
    ProgressBar bar(batches_.is_sampled() ? "step" : "epoch", total);
    std::vector<double> epoch_times;
    auto start = Clock::now();
    int64_t timed_from = step_.steps();
    at::Tensor loss = at::full({}, NAN);
    while (step_.steps() < total) {
      const Batch batch = next_batch();
      const hearth::StepResult result =
          step_([&] { return at::cross_entropy_loss(batch.logits(network_), batch.labels); },
                static_cast<double>(batch.labels.numel()));
      if (result.skipped()) ++run_.skipped_steps;
      if (result.loss.defined()) loss = result.loss;
      const int64_t done = step_.steps();
      if (done - run_.resumed_from_step <= 10) run_.first_losses.push_back(loss.item<double>());
      if (done % per_epoch == 0) {
        hw_.synchronize();
        // A resumed run may have seen only a part of its first epoch.
        epoch_times.push_back(milliseconds_since(start) * static_cast<double>(per_epoch) /
                              static_cast<double>(done - timed_from));
        evaluate(done / per_epoch);
        timed_from = done;
      }
      const bool stopped = stop_ && stop_->stopped();
      if (a_.saves_after(done, stopped || done == total))
        state_.save(a_.checkpoint_file(), a_.saving);
      if (group_.is_main()) {
        bar.update(done, [&] {
          std::string text = fmt::format("loss {:.3f}", loss.item<double>());
          if (run_.best_epoch == 0) return text;  // There has been no validation yet.
          return fmt::format("{}  validation {:.1f}%", text, 100 * run_.validation.accuracy);
        });
      }
      if (stopped) break;
      if (done == timed_from) start = Clock::now();
    }
    run_.epoch_ms = median(epoch_times);
  }

  void evaluate(int64_t epoch) {
    const hearth::EvalGuard evaluating(step_);
    at::Tensor of_all_nodes;
    const auto scores_of = [&](const at::Tensor& nodes) {
      const at::Tensor labels = data_.labels.index_select(0, nodes);
      if (batches_.is_sampled()) return Scores::of(sampled_logits(nodes), labels);
      if (!of_all_nodes.defined())
        of_all_nodes = network_(batches_.whole_graph()).to(at::kCPU, at::kFloat);
      return Scores::of(of_all_nodes.index_select(0, nodes), labels);
    };
    const Scores validation = scores_of(data_.validation);
    if (metrics_) {
      metrics_->log("validation/loss", validation.loss);
      metrics_->log("validation/accuracy", validation.accuracy);
    }
    if (!validation.beats(run_.validation)) return;
    run_.best_epoch = epoch;
    run_.validation = validation;
    run_.test = scores_of(data_.test);
  }

  /// The ranks take turns at the batches, and all get the whole result.
  at::Tensor sampled_logits(const at::Tensor& nodes) {
    const at::Tensor logits = at::zeros({nodes.numel(), data_.num_classes});
    for (int64_t first = group_.rank() * a_.batch; first < nodes.numel();
         first += group_.world_size() * a_.batch) {
      const Batch batch = batches_.sampled_around(nodes.slice(0, first, first + a_.batch));
      logits.slice(0, first, first + a_.batch).copy_(batch.logits(network_));
    }
    return group_.reduce(logits, hearth::Reduce::Sum);
  }

  const Arguments& a_;
  hearth::ProcessGroup& group_;
  hearth::HardwareManager& hw_;
  const hearth::data::NodeDataset& data_;
  Batches batches_;
  Network network_;
  std::string identity_;
  Training run_;
  hearth::FusedAdam optimizer_;
  hearth::DistributedDataParallel ddp_;
  hearth::TrainStep step_;
  hearth::TrainingState state_;
  std::optional<hearth::Metrics> metrics_;
  std::optional<hearth::StopHandler> stop_;
};

}  // namespace example
