// How each simple kind of part of a TrainingState turns into tensors and back.
#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include <charconv>

#include "ops/random_state.hpp"
#include "train/matching.hpp"
#include "train/state_part.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace {

template <class Number>
std::string shortest_text(Number value) {
  std::array<char, 32> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), value, std::chars_format::general).ptr};
}

detail::StatePart in_place_part(const std::string& name,
                                const std::function<TensorMap()>& targets) {
  const auto load = [targets](const detail::StoredMap& saved, detail::Restore& restore) {
    detail::check_matching(targets(), saved, /*strict=*/true);
    restore.finish.push_back(detail::prepare_copy(targets(), saved));
  };
  return {.name = name,
          .save = [targets](const auto& /*placed*/) { return targets(); },
          .load = load,
          .in_place = true};
}

}  // namespace

std::string detail::setting_text(double value) { return shortest_text(value); }
std::string detail::setting_text(float value) { return shortest_text(value); }

std::string detail::message_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

TensorMap detail::copy_of(const TensorMap& tensors) {
  TensorMap copies;
  for (const auto& [name, tensor] : tensors)
    copies[name] = tensor.detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  return copies;
}

void detail::Restore::differs(const std::string& name, const std::string& saved,
                              const std::string& present, bool saved_holds) {
  differences.push_back({c10::str(name, " is ", present, ", but was ", saved, " in the saved run"),
                         saved_holds ? "the saved value holds" : "this run's value holds"});
}

void detail::Restore::compare(const RunSettings& saved, const RunSettings& present,
                              bool saved_holds) {
  for (const auto& [name, value] : present) {
    const auto old = saved.find(name);
    if (old != saved.end() && old->second != value) differs(name, old->second, value, saved_holds);
  }
}

detail::StatePart detail::small_part(const std::string& name,
                                     const std::function<TensorMap()>& save,
                                     const std::function<void(const TensorMap&)>& load) {
  return {.name = name,
          .save = [save](const auto& /*placed*/) { return save(); },
          .load =
              [save, load](const StoredMap& saved, Restore& restore) {
                if (restore.may_refuse)
                  restore.undo.emplace_back([load, before = copy_of(save())] { load(before); });
                try {
                  load(read_all(saved));
                } catch (const std::out_of_range&) {  // The map's own message names no key.
                  for (const auto& entry : save())
                    TORCH_CHECK(saved.contains(entry.first), "it lacks the entry ", entry.first);
                  throw;
                }
              }};
}

TrainingState& TrainingState::add_state_dict(const std::string& name,
                                             const std::function<TensorMap()>& save,
                                             const std::function<void(const TensorMap&)>& load,
                                             const Schedule* schedule) {
  detail::StatePart part = detail::small_part(name, save, load);
  if (schedule != nullptr)
    part.settings = [name, schedule] {
      return detail::RunSettings{{name, schedule->description()}};
    };
  return add(std::move(part));
}

TrainingState& TrainingState::add(const std::string& name, torch::nn::Module& module) {
  detail::StatePart part = in_place_part(name, [&module] { return weights_of(module); });
  part.module = &module;
  return add(std::move(part));
}

TrainingState& TrainingState::add(const std::string& name, at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "TrainingState: the tensor ", name, " is undefined");
  return add(in_place_part(name, [&tensor] { return TensorMap{{"value", tensor}}; }));
}

TrainingState& TrainingState::add(const std::string& name, torch::optim::Optimizer& optimizer) {
  const bool of_step = step_ != nullptr && &step_->optimizer() == &optimizer;
  return add(detail::optimizer_part(name, optimizer, of_step ? step_ : nullptr));
}

TrainingState& TrainingState::add(const std::string& name, GradScaler& scaler) {
  const auto save = [&scaler] {
    const GradScaler::State now = scaler.state();
    return TensorMap{{"scale", at::scalar_tensor(now.scale, at::kDouble)},
                     {"growth_tracker", at::scalar_tensor(now.growth_tracker, at::kLong)},
                     {"overflows_at_floor", at::scalar_tensor(now.overflows_at_floor, at::kLong)}};
  };
  detail::StatePart part = detail::small_part(name, save, [&scaler](const TensorMap& state) {
    scaler.set_state({state.at("scale").item<double>(), state.at("growth_tracker").item<int64_t>(),
                      state.at("overflows_at_floor").item<int64_t>()});
  });
  part.settings = [name, &scaler]() -> detail::RunSettings {
    if (!scaler.is_enabled()) return {};
    const GradScalerOptions& options = scaler.options();
    return {{name + " growth_factor", detail::setting_text(options.growth_factor)},
            {name + " backoff_factor", detail::setting_text(options.backoff_factor)},
            {name + " growth_interval", std::to_string(options.growth_interval)},
            {name + " min_scale", detail::setting_text(options.min_scale)}};
  };
  return add(std::move(part));
}

TrainingState& TrainingState::add(const std::string& name, const at::Generator& generator) {
  return add_state_dict(
      name, [generator] { return TensorMap{{"state", detail::state_of(generator)}}; },
      [generator](const TensorMap& state) { detail::set_state(generator, state.at("state")); });
}

TrainingState& TrainingState::add(const std::string& name, int64_t& value) {
  return add_state_dict(
      name, [&value] { return TensorMap{{"value", at::scalar_tensor(value, at::kLong)}}; },
      [&value](const TensorMap& state) { value = state.at("value").item<int64_t>(); });
}

TrainingState& TrainingState::add(const std::string& name, double& value) {
  return add_state_dict(
      name, [&value] { return TensorMap{{"value", at::scalar_tensor(value, at::kDouble)}}; },
      [&value](const TensorMap& state) { value = state.at("value").item<double>(); });
}

TrainingState& TrainingState::add(const std::string& name, std::string& text) {
  return add_state_dict(
      name, [&text] { return TensorMap{{"value", detail::tensor_of(text)}}; },
      [&text](const TensorMap& state) { text = detail::bytes_of(state.at("value")); });
}

}  // namespace hearth
