// The training loop of train_lm.
#pragma once

#include <fmt/format.h>
#include <hearth/hearth.hpp>

#include <iostream>

#include "arguments.hpp"
#include "common/progress.hpp"
#include "common/run.hpp"

namespace example {

struct Training : RunOutcome {
  int64_t micro_batch = 0;
  std::vector<double> first_losses = {};  ///< Of the last micro-batch in each of ten steps.
};

class Trainer {
 public:
  /// `identity` is what else must be the same for a checkpoint's weights to mean anything.
  Trainer(hearth::ProcessGroup& group, hearth::HardwareManager& hw, LanguageModel model,
          const at::Tensor& ids, std::string identity, const Arguments& a)
      : a_(a),
        group_(group),
        hw_(hw),
        model_(std::move(model)),
        windows_(ids.unfold(0, a.shape.context + 1, 1)),
        identity_(std::move(identity)),
        optimizer_(decay_groups(
            model_->parameters(),
            torch::optim::AdamWOptions(a.learning_rate).betas({0.9, 0.99}).weight_decay(0.1))),
        ddp_(group, *model_),
        step_(hw, ddp_, optimizer_,
              {.clip_norm = 1.0, .schedule = {{a.warmup, a.steps, /*final_ratio=*/0.1}}}),
        state_(step_) {
    state_.add("identity", identity_);
    // These change the result, and neither the weights' shapes nor the optimizer record them.
    state_.note("--context", a.shape.context)
        .note("--window", a.shape.window)
        .note("--dropout", a.shape.dropout)
        .note("--batch", a.batch)
        .note("--precision", std::string(to_string(hw.precision())));
    if (a.metrics) metrics_.emplace(step_, *a.metrics);
  }

  Training run() {
    if (a_.checkpoint) stop_.emplace(step_);
    Training result;
    result.resumed_from_step = resume();
    result.micro_batch = split_batch();
    if (a_.recommend) print_recommendations(result.micro_batch);
    result.step_ms = median(take_steps(result));
    result.last_step = step_.steps();
    if (stop_) result.stop_signal = stop_->signal();
    stop_.reset();
    return result;
  }

  /// Adds a value to the last step's metrics, if there are any.
  void log(const std::string& tag, double value) {
    if (metrics_) metrics_->log(tag, value);
  }

 private:
  int64_t resume() {
    if (!a_.checkpoint) return 0;
    const std::string expected = identity_;
    if (!state_.resume(a_.checkpoint_file(), a_.loading)) {
      state_.save(a_.checkpoint_file());  // A folder that cannot be written should fail now.
      return 0;
    }
    TORCH_CHECK(identity_ == expected, a_.checkpoint_file().string(),
                ": it is of a run with another text, --heads or --seed");
    if (group_.is_main())
      std::cerr << "Resuming from step " << step_.steps() << ", with the saved --lr\n";
    return step_.steps();
  }

  at::Tensor trial_loss(int64_t size) {
    return model_->loss(hw_.prepare_data(windows_[0].repeat({size, 1})));
  }

  /// Sets the accumulation, and returns the micro-batch.
  int64_t split_batch() {
    const int64_t share = (a_.batch - 1) / group_.world_size() + 1;
    hearth::BatchSizeResult limit{a_.micro_batch > 0 ? a_.micro_batch : share};
    if (a_.find_batch_size) {
      step_.set_accumulation_steps(2);  // Later calls hold the gradients of earlier ones.
      limit = hearth::find_batch_size(step_, [&](int64_t size) { return trial_loss(size); },
                                      {.max = share});
    }
    const hearth::BatchSplit split = limit.split(share);
    step_.set_accumulation_steps(split.accumulation_steps);
    return split.micro_batch;
  }

  void print_recommendations(int64_t micro_batch) {
    const auto found = hearth::recommend(step_, [&] { return trial_loss(micro_batch); });
    if (!group_.is_main()) return;
    for (const auto& item : found) std::cerr << item.fact << ": " << item.advice << '\n';
    if (found.empty()) std::cerr << "Found nothing that holds this model back.\n";
  }

  /// Returns the milliseconds of each step.
  std::vector<double> take_steps(Training& training) {
    const hearth::ShardedSampler sampler = sampler_for(group_, windows_.size(0), a_.batch, a_.seed);
    hearth::Prefetcher<at::Tensor> batches(hw_, [&, next = step_.steps()]() mutable {
      return next < a_.steps ? std::optional(windows_.index({sampler.indices(next++)}))
                             : std::nullopt;
    });
    auto compiled =
        hearth::compile_model(step_, [&](const auto& in) { return model_->loss(in[0]); });
    const int64_t calls = step_.options().accumulation_steps;

    std::vector<double> times;
    ProgressBar bar("step", a_.steps);
    for (const at::Tensor& rows : batches) {
      const auto start = Clock::now();
      at::Tensor loss;
      hearth::StepResult result;
      for (const at::Tensor& part : rows.tensor_split(calls)) {
        const auto weight = static_cast<double>(part.size(0));
        result = a_.compile && calls == 1 && group_.world_size() == 1
                     ? compiled({part})
                     : step_([&] { return model_->loss(part); }, weight);
        if (result.loss.defined()) loss = result.loss;
      }
      hw_.synchronize();
      times.push_back(milliseconds_since(start));
      if (result.skipped()) ++training.skipped_steps;
      if (times.size() <= 10 && loss.defined())
        training.first_losses.push_back(loss.item<double>());
      const int64_t done = step_.steps();
      const bool stopped = stop_ && stop_->stopped();
      if (a_.saves_after(done, stopped || done == a_.steps))
        state_.save(a_.checkpoint_file(), a_.saving);
      if (group_.is_main())
        bar.update(done, [&] { return fmt::format("loss {:.3f}", loss.item<double>()); });
      if (stopped) break;
    }
    bar.finish();
    if (a_.compile && group_.is_main())
      std::cerr << "--compile: " << compiled.report().reason << '\n';
    return times;
  }

  const Arguments& a_;
  hearth::ProcessGroup& group_;
  hearth::HardwareManager& hw_;
  LanguageModel model_;
  at::Tensor windows_;
  std::string identity_;
  hearth::FusedAdamW optimizer_;
  hearth::DistributedDataParallel ddp_;
  hearth::TrainStep step_;
  hearth::TrainingState state_;
  std::optional<hearth::Metrics> metrics_;
  std::optional<hearth::StopHandler> stop_;
};

}  // namespace example
