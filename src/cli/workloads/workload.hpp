// What `hearth bench` trains. These are workloads to time, and claim nothing about profit.
#pragma once

#include <torch/nn/module.h>

namespace hearth::workloads {

/// On data that training never saw, beside what a trivial rule gets there.
struct Score {
  std::string name;
  double value = 0;
  std::string rule;
  double rule_value = 0;
};

/// A module whose parameters are what is trained, on the device that it was made for.
class Workload : public torch::nn::Module {
 public:
  /// The loss on a fresh batch. It draws random numbers, and changes nothing else.
  virtual at::Tensor loss(int64_t batch) = 0;

  /// What comes before each step and is part of it, such as gathering experience.
  virtual void advance() {}

  virtual std::optional<Score> score() { return std::nullopt; }
};

struct Market;

/// A reference model: "dqn", "ppo", "mamba2" or "tft".
std::shared_ptr<Workload> market_workload(const std::string& name, const Market& market);

/// One fused kernel in its layer, on generated input: "gat", "attention" or "ffn".
std::shared_ptr<Workload> kernel_workload(const std::string& name, c10::Device device);

}  // namespace hearth::workloads
