#pragma once

#include <torch/nn/module.h>

namespace hearth::detail {

/// Puts back the train or eval mode of a module and of each module within it.
class ModeGuard {
 public:
  explicit ModeGuard(torch::nn::Module& root) { note(root); }
  ~ModeGuard() {
    for (const auto& [module, training] : modes_) module->train(training);
  }
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;

 private:
  void note(torch::nn::Module& module) {
    modes_.emplace_back(&module, module.is_training());  // Before its children, which it also sets.
    for (const auto& child : module.children()) note(*child);
  }

  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

}  // namespace hearth::detail
