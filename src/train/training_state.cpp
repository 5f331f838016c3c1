#include <ATen/ATen.h>
#include <hearth/device/log.hpp>
#include <torch/nn/module.h>

#include <list>
#include <ranges>

#include "ops/random_state.hpp"
#include "runtime/trained.hpp"
#include "train/checkpoint_file.hpp"
#include "train/mode_guard.hpp"
#include "train/rank_state.hpp"
#include "train/step_events.hpp"
#include "train/tensor_bytes.hpp"
#include "train/weight_settings.hpp"

namespace hearth {
namespace {

using detail::Restore;
using detail::StatePart;
using detail::StateParts;

/// No part's name is empty, so no part has a key that begins with a dot.
constexpr const char* kSettingsPrefix = ".settings.";
constexpr const char* kLrSchedulerPart = "lr_scheduler";

bool has_part(const StateParts& parts, const std::string& name) {
  return std::ranges::count(parts, name, &StatePart::name) > 0;
}

std::vector<at::Tensor> placed_tensors(const StateParts& parts) {
  std::vector<at::Tensor> placed;
  for (const auto& part : parts) {
    if (!part->in_place) continue;
    for (const auto& entry : part->save({})) placed.push_back(entry.second);
  }
  return placed;
}

std::vector<at::Tensor> trained_tensors(const StateParts& parts) {
  std::vector<at::Tensor> all;
  for (const auto& part : parts) {
    std::vector<at::Tensor> own;
    if (part->module != nullptr) own = part->module->parameters();
    if (part->optimizer != nullptr) own = detail::held_by(*part->optimizer);
    all.insert(all.end(), own.begin(), own.end());
  }
  return detail::without_repeats(std::move(all));
}

/// A load's first stage, for one part.
void begin_part(const StatePart& part, const detail::StoredMap& own, Restore& restore,
                const std::string& file) {
  if (own.empty() && part.optional) {
    restore.differences.push_back(
        {c10::str("the file holds no \"", part.name, '"'), "it keeps its present state"});
    return;
  }
  TORCH_CHECK(!own.empty() || part.save({}).empty(), file, ": it holds no \"", part.name, '"');
  try {
    part.load(own, restore);
  } catch (const std::exception& error) {
    TORCH_CHECK(false, file, ": cannot load \"", part.name, "\": ", detail::message_of(error));
  }
}

void begin_random(const detail::CheckpointFile& saved, int rank, const std::string& file) {
  try {
    detail::set_random_states(saved.tensors, rank, saved.checksum);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, file, ": cannot load the random state: ", detail::message_of(error));
  }
}

detail::RunSettings saved_settings(const detail::StoredMap& saved) {
  detail::RunSettings settings;
  for (const auto& [name, text] : detail::under(kSettingsPrefix, saved))
    settings[name] = detail::bytes_of(text.read());
  return settings;
}

void refuse_differences(const Restore& restore, const std::string& file) {
  std::vector<std::string> all;
  for (const Restore::Difference& difference : restore.differences) all.push_back(difference.what);
  TORCH_CHECK(all.empty(), file, ": a strict load refuses it: ", c10::Join("; ", all));
}

}  // namespace

TrainingState::TrainingState(TrainStep& step) : step_(&step) {
  add("model", step.model()).add("optimizer", step.optimizer()).add("scaler", step.scaler());
  add_state_dict(
      "steps", [&step] { return TensorMap{{"value", at::scalar_tensor(step.steps(), at::kLong)}}; },
      [&step](const TensorMap& state) { step.set_steps(state.at("value").item<int64_t>()); });
  if (step.scheduler() != nullptr) add("schedule", *step.scheduler());
}

TrainingState& TrainingState::add(StatePart part) {
  TORCH_CHECK(!part.name.empty() && part.name.find('.') == std::string::npos,
              "TrainingState: the name \"", part.name, "\" is empty or holds a dot");
  TORCH_CHECK(part.name != detail::kRandomPart && !has_part(parts_, part.name),
              "TrainingState: the name \"", part.name, "\" is taken");
  parts_.push_back(std::make_shared<StatePart>(std::move(part)));
  return *this;
}

TrainingState& TrainingState::keep_per_rank(const std::string& name) {
  const auto part = std::ranges::find(parts_, name, &StatePart::name);
  TORCH_CHECK(part != parts_.end(), "TrainingState: there is no part \"", name, '"');
  (*part)->per_rank = true;
  return *this;
}

TrainingState& TrainingState::note(const std::string& name, const std::string& value) {
  TORCH_CHECK(!name.empty(), "TrainingState: a note needs a name");
  notes_[name] = value;
  return *this;
}

TrainingState& TrainingState::note(const std::string& name, double value) {
  return note(name, detail::setting_text(value));
}

void TrainingState::check_window() const {
  TORCH_CHECK(step_ == nullptr || step_->pending() == 0,
              "TrainingState: an accumulation window is open; wait for its end, or call flush()");
}

/// In the order of loading: first those that change nothing in the first stage, and a schedule
/// after the optimizer whose rates it sets.
StateParts TrainingState::parts() const {
  StateParts all = parts_;
  if (step_ != nullptr && step_->lr_scheduler() != nullptr && !has_part(all, kLrSchedulerPart)) {
    all.push_back(std::make_shared<StatePart>(
        detail::lr_scheduler_part(kLrSchedulerPart, *step_->lr_scheduler())));
    all.back()->optional = true;
  }
  std::ranges::stable_partition(all, [](const auto& part) { return part->optimizer != nullptr; });
  std::ranges::stable_partition(all, [](const auto& part) { return part->in_place; });
  return all;
}

detail::RunSettings TrainingState::settings() const {
  detail::RunSettings all;
  for (const auto& part : parts()) all.merge(part->settings());
  if (step_ != nullptr) {
    all.insert({{"schedule", "none"},
                {kLrSchedulerPart, "none"},
                {"clip_norm", detail::setting_text(step_->options().clip_norm)},
                {"accumulation_steps", std::to_string(step_->options().accumulation_steps)},
                {"precision", std::string(to_string(step_->hardware().precision()))}});
  }
  if (step_ != nullptr) all.merge(detail::weight_settings(step_->model(), step_->optimizer()));
  detail::put_under("", notes_, all);
  return all;
}

void TrainingState::save(const std::filesystem::path& path, const SaveStateOptions& options) const {
  check_window();
  TORCH_CHECK(options.keep >= 1, "TrainingState: keep is ", options.keep, "; expected at least 1");
  if (step_ != nullptr) detail::StepEvents::of(*step_).save_begins(*step_);
  const StateParts all = parts();
  TensorMap tensors = detail::random_states(ranks());
  tensors.merge(detail::collect_parts(ranks(), all, placed_tensors(all)));
  detail::together(ranks(), [&] {
    if (detail::rank_in(ranks()) != 0) return;
    for (const auto& [name, text] : settings())
      tensors[kSettingsPrefix + name] = detail::tensor_of(text);
    detail::write_checkpoint(path, tensors, options.keep);
  });
}

void TrainingState::load(const std::filesystem::path& path, const LoadStateOptions& options) {
  check_window();
  const std::string file = path.string();
  detail::CheckpointFile saved;
  detail::together(ranks(), [&] { saved = detail::read_checkpoint(path); });
  detail::check_same_file(ranks(), std::to_string(saved.checksum), file);

  const StateParts all = parts();
  Restore restore{.placed = placed_tensors(all)};
  restore.undo.emplace_back([before = detail::as_stored(detail::random_states(nullptr))] {
    detail::set_random_states(before, 0, 0);
  });
  try {
    detail::together(ranks(), [&] {
      restore.compare(saved_settings(saved.tensors), settings(), /*saved_holds=*/false);
      for (const auto& part : all) {
        if (const auto own = detail::saved_for_rank(ranks(), *part, saved.tensors, restore))
          begin_part(*part, *own, restore, file);
      }
      begin_random(saved, detail::rank_in(ranks()), file);
      if (options.strict) refuse_differences(restore, file);
    });
  } catch (...) {
    for (const auto& undo : restore.undo | std::views::reverse) undo();
    throw;
  }
  restore.undo.clear();
  detail::together(ranks(), [&] {
    for (const auto& finish : restore.finish) finish();
  });
  if (detail::rank_in(ranks()) != 0) return;
  for (const auto& [what, holds] : restore.differences)
    detail::log(LogLevel::Warning, c10::str(file, ": ", what, "; ", holds));
}

bool TrainingState::resume(const std::filesystem::path& path, const LoadStateOptions& options) {
  std::error_code error;
  // Any doubt, such as a folder that cannot be read, is for `load` to report.
  const bool absent =
      std::filesystem::status(path, error).type() == std::filesystem::file_type::not_found;
  detail::check_same_file(ranks(), absent ? "absent" : "present", path.string());
  if (!absent) load(path, options);
  return !absent;
}

void TrainingState::preserve(const std::function<void()>& trial) {
  check_window();
  const detail::TrialScope in_trial;
  const StateParts all = parts();
  const std::vector<at::Tensor> placed = placed_tensors(all);
  const detail::StoredMap random = detail::as_stored(detail::random_states(nullptr));
  std::vector<detail::StoredMap> before;
  std::list<detail::ModeGuard> modes;
  for (const auto& part : all) {
    before.push_back(detail::as_stored(detail::copy_of(part->save(placed))));
    if (part->module != nullptr) modes.emplace_back(*part->module);
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> grads;
  for (const at::Tensor& weight : trained_tensors(all))
    grads.emplace_back(weight, std::exchange(weight.mutable_grad(), {}));

  std::exception_ptr failure;
  try {
    trial();
  } catch (...) {
    failure = std::current_exception();
  }
  if (step_ != nullptr) step_->discard_window();
  for (const auto& [weight, grad] : grads) weight.mutable_grad() = grad;
  for (size_t i = 0; i < all.size(); ++i) {
    Restore restore{.placed = placed, .may_refuse = false};
    begin_part(*all[i], before[i], restore, "TrainingState");
    for (const auto& finish : restore.finish) finish();
  }
  detail::set_random_states(random, 0, detail::default_generator(c10::kCPU).current_seed());
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hearth
