// The training loop of finetune_lm, and its evaluation.
#pragma once

#include <hearth/hearth.hpp>

#include "common/progress.hpp"
#include "identity.hpp"

namespace example::finetune {

/// The model, and where it runs.
struct Replica {
  hearth::ProcessGroup& group;
  hearth::HardwareManager& hw;
  CausalLM model;

  /// The mean over the batch's targets.
  at::Tensor loss(const hearth::models::TokenBatch& batch) {
    return model->loss(hw.prepare_data(batch.ids), hw.prepare_data(batch.targets),
                       {.documents = hw.prepare_data(batch.documents)});
  }

  /// The mean over all targets of `rows`. The ranks call it together, and share the work.
  double evaluate(const hearth::models::PackedRows& rows, int64_t micro_batch) {
    const hearth::EvalGuard evaluating(hw, *model);
    const std::vector<at::Tensor> parts = at::arange(rows.size()).split(micro_batch);
    double sum = 0;
    for (size_t i = group.rank(); i < parts.size(); i += group.world_size()) {
      const hearth::models::TokenBatch batch = rows.batch(parts[i]);
      sum += loss(batch).item<double>() * static_cast<double>(batch.target_count);
    }
    return group.reduce(sum, hearth::Reduce::Sum) / static_cast<double>(rows.target_count());
  }
};

inline hearth::BatchSplit split_batch(const hearth::ProcessGroup& group, const Arguments& a) {
  const int64_t share = (a.batch - 1) / group.world_size() + 1;
  return hearth::BatchSizeResult{a.micro_batch > 0 ? a.micro_batch : share}.split(share);
}

/// What a checkpoint stores, and the ranks keep alike. Under LoRA that is the adapters alone.
inline std::shared_ptr<torch::nn::Module> trained_part(const CausalLM& model) {
  if (!model->lora()) return model.ptr();
  auto adapters = std::make_shared<torch::nn::Module>("adapters");
  for (const auto& item : model->named_parameters()) {
    std::string name = item.key();
    std::ranges::replace(name, '.', '/');  // A parameter's own name cannot hold a dot.
    if (item->requires_grad()) adapters->register_parameter(name, item.value());
  }
  return adapters;
}

struct Tuning : RunOutcome {
  double initial_loss = 0;
  double validation_loss = 0;
};

class Trainer {
 public:
  /// `identity` is needed with --checkpoint, and must outlive this.
  Trainer(const Replica& replica, const TextDataset& data, std::optional<Identity>& identity,
          const Arguments& a, std::ostream& notes)
      : a_(a),
        notes_(notes),
        replica_(replica),
        data_(data),
        split_(split_batch(replica.group, a)),
        trained_(trained_part(replica.model)),
        optimizer_(decay_groups(replica.model->trainable_parameters(), adamw_options())),
        ddp_(replica.group, *trained_),
        step_(replica.hw, ddp_, optimizer_,
              {.clip_norm = 1.0,
               .accumulation_steps = split_.accumulation_steps,
               .schedule = {{warmup_steps(), a.steps, /*final_ratio=*/0.1}}}),
        state_(step_) {
    if (identity) identity->add_to(state_);
    state_.add("initial_loss", result_.initial_loss).note("--batch", a.batch);
    if (const auto& lora = replica.model->lora()) state_.note("--lora-dropout", lora->dropout);
    if (a.metrics) metrics_.emplace(step_, *a.metrics);
  }

  Tuning run() {
    if (a_.checkpoint && state_.resume(a_.checkpoint_file(), a_.loading)) {
      TORCH_CHECK(step_.steps() <= a_.steps, *a_.checkpoint, ": the run is at step ", step_.steps(),
                  ", beyond --steps ", a_.steps);
      result_.resumed_from_step = step_.steps();
      notes_ << "Resuming from step " << step_.steps() << ", with the saved --lr\n";
    } else {
      result_.initial_loss = evaluate();
      TORCH_CHECK(std::isfinite(result_.initial_loss), a_.model,
                  ": its loss is not finite, even before any training");
    }
    result_.step_ms = median(take_steps());
    result_.last_step = step_.steps();
    if (result_.stop_signal == 0) result_.validation_loss = evaluate();
    return result_;
  }

 private:
  [[nodiscard]] torch::optim::AdamWOptions adamw_options() const {
    const double usual = replica_.model->lora() ? kLoRALearningRate : kFullLearningRate;
    return torch::optim::AdamWOptions(a_.learning_rate.value_or(usual))
        .weight_decay(a_.weight_decay);
  }

  [[nodiscard]] int64_t warmup_steps() const {
    return a_.warmup.value_or(std::min<int64_t>((a_.steps + 9) / 10, 100));
  }

  double evaluate() {
    const double loss = replica_.evaluate(data_.validation, split_.micro_batch);
    if (metrics_) metrics_->log("validation/loss", loss);
    notes_ << fmt::format("Validation loss {:.4f} after {} step(s)\n", loss, step_.steps());
    return loss;
  }

  /// One optimizer step on this rank's rows, in which each target weighs the same. Returns their
  /// mean loss.
  double take_step(const at::Tensor& rows) {
    at::Tensor sum = at::zeros({}, replica_.hw.device());
    double targets = 0;
    hearth::StepResult result;
    for (const at::Tensor& part : rows.tensor_split(split_.accumulation_steps)) {
      const hearth::models::TokenBatch batch = data_.training.batch(part);
      const auto weight = static_cast<double>(batch.target_count);
      result = step_([&] { return replica_.loss(batch); }, weight);
      if (result.loss.defined()) sum += result.loss * weight;
      targets += weight;
    }
    if (result.skipped()) ++result_.skipped_steps;
    return sum.item<double>() / std::max(targets, 1.0);
  }

  /// Returns the milliseconds of each step.
  std::vector<double> take_steps() {
    const hearth::ShardedSampler sampler =
        sampler_for(replica_.group, data_.training.size(), a_.batch, a_.seed);
    std::optional<hearth::StopHandler> stop;
    if (a_.checkpoint) stop.emplace(step_);
    replica_.model->train();

    std::vector<double> times;
    ProgressBar bar("step", a_.steps);
    while (step_.steps() < a_.steps && result_.stop_signal == 0) {
      const auto start = Clock::now();
      const double loss = take_step(sampler.indices(step_.steps()));
      times.push_back(milliseconds_since(start));
      const int64_t done = step_.steps();
      if (stop) result_.stop_signal = stop->signal();
      if (replica_.group.is_main()) {
        const double seconds_left = times.back() * static_cast<double>(a_.steps - done) / 1000;
        bar.update(done,
                   [&] { return fmt::format("loss {:.3f}, {:.0f} s left", loss, seconds_left); });
      }
      const bool is_last = done == a_.steps || result_.stop_signal != 0;
      if (a_.eval_every > 0 && done % a_.eval_every == 0 && !is_last) {
        bar.finish();
        evaluate();
      }
      if (a_.saves_after(done, is_last)) state_.save(a_.checkpoint_file(), a_.saving);
    }
    return times;
  }

  const Arguments& a_;
  std::ostream& notes_;
  Replica replica_;
  const TextDataset& data_;
  hearth::BatchSplit split_;
  std::shared_ptr<torch::nn::Module> trained_;
  hearth::FusedAdamW optimizer_;
  hearth::DistributedDataParallel ddp_;
  hearth::TrainStep step_;
  hearth::TrainingState state_;
  std::optional<hearth::Metrics> metrics_;
  Tuning result_;
};

}  // namespace example::finetune
