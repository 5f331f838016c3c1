#include <hearth/train/training_state.hpp>
#include <torch/nn/module.h>

#include <list>

#include "ops/random_state.hpp"
#include "train/checkpoint_file.hpp"
#include "train/matching.hpp"
#include "train/mode_guard.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace {

constexpr const char* kRandom = "random";

std::string random_key(c10::Device device, int rank) {
  return c10::str(kRandom, '.', c10::DeviceTypeName(device.type(), /*lower_case=*/true), '.', rank);
}

std::vector<std::string> gather(detail::Ranks* ranks, const std::string& own) {
  return ranks != nullptr ? ranks->gather(own) : std::vector{own};
}

/// The default generators of every rank.
TensorMap random_states(detail::Ranks* ranks) {
  TensorMap states;
  const std::vector<c10::Device> devices = detail::devices_in_use();
  const std::string kind = c10::DeviceTypeName(devices.back().type());
  const auto kinds = gather(ranks, kind);
  const bool alike = std::ranges::count(kinds, kind) == std::ssize(kinds);
  for (const c10::Device device : devices) {
    if (!device.is_cpu() && !alike) continue;
    const at::Tensor own = detail::state_of(detail::default_generator(device));
    // As `load` will. It reseeds cuDNN's RNN dropout, whose own state cannot be saved.
    detail::set_state(detail::default_generator(device), own);
    int rank = 0;
    for (const std::string& bytes : gather(ranks, std::string(detail::bytes_of(own)))) {
      states[random_key(device, rank++)] = detail::tensor_of(bytes);
    }
  }
  return states;
}

/// A rank or a device that the saved run lacked starts afresh, from `seed`.
void set_random_states(const TensorMap& states, int rank, uint64_t seed) {
  for (const c10::Device device : detail::devices_in_use()) {
    at::Generator generator = detail::default_generator(device);
    if (const auto saved = states.find(random_key(device, rank)); saved != states.end()) {
      detail::set_state(generator, saved->second);
    } else {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed + rank);
    }
  }
}

std::string message_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

/// Runs `work`, and throws on every rank if it threw on any.
void together(detail::Ranks* ranks, const std::function<void()>& work) {
  if (ranks == nullptr) return work();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = c10::str(message_of(error), " (on rank ", ranks->rank(), ")");
  }
  for (const std::string& message : ranks->gather(failure)) TORCH_CHECK(message.empty(), message);
}

void check_same_file(detail::Ranks* ranks, const std::string& mark, const std::string& file) {
  for (const std::string& other : gather(ranks, mark)) {
    TORCH_CHECK(other == mark, file,
                ": the ranks see different files under this name; use a shared file system");
  }
}

}  // namespace

TrainingState::TrainingState(TrainStep& step) : step_(&step), ranks_(step.ranks()) {
  add("model", step.model()).add("optimizer", step.optimizer()).add("scaler", step.scaler());
  add({"steps",
       [&step] { return TensorMap{{"value", at::scalar_tensor(step.steps(), at::kLong)}}; },
       [&step](const TensorMap& state) { step.set_steps(state.at("value").item<int64_t>()); }});
  if (step.scheduler() != nullptr) add("schedule", *step.scheduler());
}

TrainingState& TrainingState::add(Part part) {
  TORCH_CHECK(!part.name.empty() && part.name.find('.') == std::string::npos,
              "TrainingState: the name \"", part.name, "\" is empty or holds a dot");
  TORCH_CHECK(part.name != kRandom && std::ranges::count(parts_, part.name, &Part::name) == 0,
              "TrainingState: the name \"", part.name, "\" is taken");
  parts_.push_back(std::move(part));
  return *this;
}

void TrainingState::check_window() const {
  TORCH_CHECK(step_ == nullptr || step_->pending() == 0,
              "TrainingState: an accumulation window is open; wait for its end, or call flush()");
}

void TrainingState::save(const std::filesystem::path& path) const {
  check_window();
  TensorMap tensors = random_states(ranks_);
  together(ranks_, [&] {
    if (ranks_ != nullptr && ranks_->rank() != 0) return;
    for (const Part& part : parts_) {
      for (const auto& [key, tensor] : part.save()) tensors[part.name + '.' + key] = tensor;
    }
    detail::write_checkpoint(path, tensors);
  });
}

TensorMap TrainingState::copy(bool with_in_place) const {
  TensorMap tensors = random_states(nullptr);
  for (const Part& part : parts_) {
    if (part.in_place && !with_in_place) continue;
    for (const auto& [key, tensor] : part.save()) {
      tensors[part.name + '.' + key] =
          tensor.detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
    }
  }
  return tensors;
}

void TrainingState::apply(const TensorMap& tensors, bool in_place, const std::string& source) {
  for (const Part& part : parts_) {
    if (part.in_place != in_place) continue;
    const TensorMap own = detail::under(part.name + '.', tensors);
    TORCH_CHECK(!own.empty() || part.save().empty(), source, ": it holds no \"", part.name, '"');
    try {
      part.load(own);
    } catch (const std::exception& error) {
      TORCH_CHECK(false, source, ": cannot load \"", part.name, "\": ", message_of(error));
    }
  }
}

void TrainingState::load(const std::filesystem::path& path) {
  check_window();
  const std::string file = path.string();
  detail::CheckpointFile saved;
  together(ranks_, [&] {
    saved = detail::read_checkpoint(path);
    for (const Part& part : parts_) {
      if (!part.in_place) continue;
      detail::check_matching(part.save(), detail::under(part.name + '.', saved.tensors),
                             /*strict=*/true, file + ": \"" + part.name + '"');
    }
  });
  check_same_file(ranks_, std::to_string(saved.checksum), file);

  const TensorMap before = copy(/*with_in_place=*/false);
  try {
    together(ranks_, [&] {
      apply(saved.tensors, /*in_place=*/false, file);
      try {
        set_random_states(saved.tensors, ranks_ != nullptr ? ranks_->rank() : 0, saved.checksum);
      } catch (const c10::Error& error) {
        TORCH_CHECK(false, file, ": cannot load the random state: ", message_of(error));
      }
    });
  } catch (...) {
    apply(before, /*in_place=*/false, "TrainingState");
    set_random_states(before, 0, 0);
    throw;
  }
  apply(saved.tensors, /*in_place=*/true, file);
}

bool TrainingState::resume(const std::filesystem::path& path) {
  std::error_code error;
  // Any doubt, such as a folder that cannot be read, is for `load` to report.
  const bool absent =
      std::filesystem::status(path, error).type() == std::filesystem::file_type::not_found;
  check_same_file(ranks_, absent ? "absent" : "present", path.string());
  if (!absent) load(path);
  return !absent;
}

void TrainingState::preserve(const std::function<void()>& trial) {
  check_window();
  const TensorMap before = copy(/*with_in_place=*/true);
  std::vector<std::pair<at::Tensor, at::Tensor>> grads;
  std::list<detail::ModeGuard> modes;
  for (torch::nn::Module* root : modules_) {
    modes.emplace_back(*root);
    for (const at::Tensor& parameter : root->parameters()) {
      grads.emplace_back(parameter, std::exchange(parameter.mutable_grad(), {}));
    }
  }
  std::exception_ptr failure;
  try {
    trial();
  } catch (...) {
    failure = std::current_exception();
  }
  if (step_ != nullptr) step_->discard_window();
  // A tied parameter is listed twice, and its first entry has the gradient.
  for (const auto& [parameter, grad] : grads | std::views::reverse) parameter.mutable_grad() = grad;
  for (const bool in_place : {true, false}) apply(before, in_place, "TrainingState");
  set_random_states(before, 0, detail::default_generator(c10::kCPU).current_seed());
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hearth
