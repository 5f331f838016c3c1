// The smallest training run, and what Hearth warns of.
#pragma once

#include <hearth/device/log.hpp>
#include <hearth/train/train_step.hpp>
#include <torch/nn/module.h>

#include "support/common.hpp"

namespace hearth::testing {

/// w starts at 1.
struct OneWeight : torch::nn::Module {
  explicit OneWeight(at::ScalarType dtype = at::kFloat)
      : w(register_parameter("w", at::ones({1}, dtype))) {}

  [[nodiscard]] double value() const { return w.item<double>(); }

  Tensor w;
};

/// Collects Hearth's warnings in a scope.
class LoggedWarnings {
 public:
  LoggedWarnings() {
    set_log_level(LogLevel::Warning);
    set_log_sink([this](LogLevel, std::string_view message) { text += message; });
  }
  ~LoggedWarnings() {
    set_log_sink({});
    set_log_level(level_);
  }
  LoggedWarnings(const LoggedWarnings&) = delete;
  LoggedWarnings& operator=(const LoggedWarnings&) = delete;

  std::string text;

 private:
  LogLevel level_ = log_level();
};

}  // namespace hearth::testing
