// A small training run with every kind of state.
#pragma once

#include <hearth/train/fused_adam.hpp>
#include <hearth/train/training_state.hpp>
#include <hearth/train/weights.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "support/common.hpp"

namespace hearth::testing {

struct SmallModel : torch::nn::Module {
  explicit SmallModel(int64_t width = 4)
      : linear(register_module("linear", torch::nn::Linear(3, width))),
        norm(register_module("norm", torch::nn::BatchNorm1d(width))) {}

  Tensor forward(const Tensor& x) { return at::dropout(norm(linear(x)), 0.25, is_training()); }

  torch::nn::Linear linear;
  torch::nn::BatchNorm1d norm;
};

template <class Optimizer = FusedAdamW>
struct SmallRun {
  explicit SmallRun(uint64_t seed = 0, Precision precision = Precision::FP32, int64_t width = 4)
      : hw({.device = test_device(), .precision = precision}),
        model(seeded(seed, width)),
        optimizer(placed_parameters(), 0.05),
        step(hw, model, optimizer,
             {.clip_norm = 1, .scaler = {.growth_interval = 3}, .schedule = {{2, 12}}}),
        state(step) {}

  Tensor loss(int64_t batch = 8) {
    return (model.forward(at::randn({batch, 3}, hw.device())) - 1).square().mean();
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) step([&] { return loss(); });
  }

  [[nodiscard]] Tensor weights() const {
    std::vector<Tensor> all;
    for (const auto& entry : weights_of(model))
      all.push_back(entry.second.flatten().to(at::kDouble));
    return at::cat(all).detach();
  }

  HardwareManager hw;
  SmallModel model;
  Optimizer optimizer;
  TrainStep step;
  TrainingState state;

 private:
  static int64_t seeded(uint64_t seed, int64_t width) {
    at::manual_seed(seed);
    return width;
  }

  std::vector<Tensor> placed_parameters() {
    hw.prepare_model(model);
    return model.parameters();
  }
};

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

}  // namespace hearth::testing
