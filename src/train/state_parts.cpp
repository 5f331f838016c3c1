// How each kind of part of a TrainingState turns into tensors and back.
#include <hearth/train/training_state.hpp>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "ops/random_state.hpp"
#include "train/matching.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace {

using torch::optim::Optimizer;

/// The one form that every optimizer has is LibTorch's archive.
TensorMap save_optimizer(const Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::string bytes;
  archive.save_to([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  if (!optimizer.state().empty() && bytes.size() < 4096) {
    torch::serialize::InputArchive written;
    written.load_from(bytes.data(), bytes.size());
    TORCH_CHECK(
        !written.keys().empty(),
        "TrainingState: this optimizer has state, but does not implement save() and load()");
  }
  return {{"archive", detail::tensor_of(bytes)}};
}

void load_optimizer(Optimizer& optimizer, const TensorMap& state) {
  std::optional<c10::Device> device = detail::device_of(optimizer);
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.device() != device) device.reset();  // Each stays where it was saved.
    }
  }
  const std::string_view bytes = detail::bytes_of(state.at("archive"));
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), device);
  optimizer.state().clear();  // `load` would keep what the archive does not replace.
  try {
    optimizer.load(archive);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "it is of another optimizer, or of other parameter groups: ",
                error.what_without_backtrace());
  }
}

}  // namespace

TrainingState& TrainingState::add(const std::string& name, torch::nn::Module& module) {
  add({name, [&module] { return weights_of(module); },
       [&module](const TensorMap& state) { detail::copy_matching(weights_of(module), state); },
       /*in_place=*/true});
  modules_.push_back(&module);
  return *this;
}

TrainingState& TrainingState::add(const std::string& name, Optimizer& optimizer) {
  return add({name, [&optimizer] { return save_optimizer(optimizer); },
              [&optimizer](const TensorMap& state) { load_optimizer(optimizer, state); }});
}

TrainingState& TrainingState::add(const std::string& name, GradScaler& scaler) {
  const auto save = [&scaler] {
    const GradScaler::State now = scaler.state();
    return TensorMap{{"scale", at::scalar_tensor(now.scale, at::kDouble)},
                     {"growth_tracker", at::scalar_tensor(now.growth_tracker, at::kLong)},
                     {"overflows_at_floor", at::scalar_tensor(now.overflows_at_floor, at::kLong)}};
  };
  return add({name, save, [&scaler](const TensorMap& state) {
                scaler.set_state({state.at("scale").item<double>(),
                                  state.at("growth_tracker").item<int64_t>(),
                                  state.at("overflows_at_floor").item<int64_t>()});
              }});
}

TrainingState& TrainingState::add(const std::string& name, const at::Generator& generator) {
  return add(
      {name, [generator] { return TensorMap{{"state", detail::state_of(generator)}}; },
       [generator](const TensorMap& state) { detail::set_state(generator, state.at("state")); }});
}

TrainingState& TrainingState::add(const std::string& name, at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "TrainingState: the tensor ", name, " is undefined");
  const auto save = [&tensor] { return TensorMap{{"value", tensor}}; };
  return add({name, save, [save](const TensorMap& state) { detail::copy_matching(save(), state); },
              /*in_place=*/true});
}

TrainingState& TrainingState::add(const std::string& name, int64_t& value) {
  return add({name, [&value] { return TensorMap{{"value", at::scalar_tensor(value, at::kLong)}}; },
              [&value](const TensorMap& state) { value = state.at("value").item<int64_t>(); }});
}

TrainingState& TrainingState::add(const std::string& name, double& value) {
  return add({name,
              [&value] { return TensorMap{{"value", at::scalar_tensor(value, at::kDouble)}}; },
              [&value](const TensorMap& state) { value = state.at("value").item<double>(); }});
}

TrainingState& TrainingState::add(const std::string& name, std::string& text) {
  return add({name, [&text] { return TensorMap{{"value", detail::tensor_of(text)}}; },
              [&text](const TensorMap& state) { text = detail::bytes_of(state.at("value")); }});
}

}  // namespace hearth
