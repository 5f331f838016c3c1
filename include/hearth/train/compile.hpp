// The two kinds of compilation that LibTorch offers to C++. Neither is torch.compile.
#pragma once

#include <hearth/train/train_step.hpp>

#include <memory>

namespace hearth {

/// From a step's or a model's inputs to its loss or output.
using TensorFunction = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

struct CompileReport {
  bool applied = false;
  std::string reason = {};  ///< What was applied, or why nothing was.
};

/// A `TrainStep` that a GPU replays as one CUDA or HIP graph. That saves the host's time for each
/// launch, so it helps small models. Where it cannot apply, calls take the ordinary step.
///
/// After three steps on inputs of one shape, the fourth is recorded. From then on the function is
/// not called for such inputs, so all that varies must reach it through them. Other shapes take the
/// ordinary step. It records anew if the optimizer's options, its state or the model's mode change.
class HEARTH_API CompiledStep {
 public:
  /// The step must outlive this.
  CompiledStep(TrainStep& step, TensorFunction compute_loss);
  CompiledStep(CompiledStep&&) noexcept;
  ~CompiledStep();

  /// `inputs` are on the step's device, and need no gradient.
  StepResult operator()(const std::vector<at::Tensor>& inputs);

  /// As of the last call.
  [[nodiscard]] const CompileReport& report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A model that is traced and frozen for inference, if that gave the same outputs faster.
///
/// In eval mode a call runs at the manager's precision and gives no gradients. It takes the traced
/// path only for inputs of the example's shapes, and only while the weights are unchanged. In
/// training mode it calls the function as it is. Tracing fixes the branches that the example took.
class HEARTH_API CompiledModel {
 public:
  /// `forward` uses `model`. Both it and the manager must outlive this, and the model's mode stays.
  CompiledModel(const HardwareManager& hardware, torch::nn::Module& model, TensorFunction forward,
                const std::vector<at::Tensor>& example);
  CompiledModel(CompiledModel&&) noexcept;
  ~CompiledModel();

  at::Tensor operator()(const std::vector<at::Tensor>& inputs);

  /// As of the last call.
  [[nodiscard]] const CompileReport& report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// For training.
inline CompiledStep compile_model(TrainStep& step, TensorFunction compute_loss) {
  return {step, std::move(compute_loss)};
}

/// For inference.
inline CompiledModel compile_model(const HardwareManager& hardware, torch::nn::Module& model,
                                   TensorFunction forward, const std::vector<at::Tensor>& example) {
  return {hardware, model, std::move(forward), example};
}

}  // namespace hearth
