// The two kinds of compilation that LibTorch offers to C++. Neither is torch.compile.
#pragma once

#include <hearth/train/train_step.hpp>

#include <memory>

namespace hearth {

/// A function from a step's or a model's inputs to its loss or output.
using TensorFunction = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

/// Says whether compilation took effect. Where it cannot, calls run uncompiled and do not throw.
struct CompileReport {
  bool applied = false;     ///< Whether the recorded graph or the traced model is in use.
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
  /// Takes over the other's recording. Don't call the other afterwards.
  CompiledStep(CompiledStep&&) noexcept;
  ~CompiledStep();

  /// Trains on one batch. `inputs` are on the step's device, and need no gradient.
  StepResult operator()(const std::vector<at::Tensor>& inputs);

  /// Says whether the step is replayed, as of the last call.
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
  /// Takes over the other's trace. Don't call the other afterwards.
  CompiledModel(CompiledModel&&) noexcept;
  ~CompiledModel();

  /// Returns `forward(inputs)`, from the trace where that applies.
  at::Tensor operator()(const std::vector<at::Tensor>& inputs);

  /// Says whether the trace is used, as of the last call.
  [[nodiscard]] const CompileReport& report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Makes a `CompiledStep`, for training. The step must outlive the result.
inline CompiledStep compile_model(TrainStep& step, TensorFunction compute_loss) {
  return {step, std::move(compute_loss)};
}

/// Makes a `CompiledModel`, for inference. The manager and the model must outlive the result.
inline CompiledModel compile_model(const HardwareManager& hardware, torch::nn::Module& model,
                                   TensorFunction forward, const std::vector<at::Tensor>& example) {
  return {hardware, model, std::move(forward), example};
}

}  // namespace hearth
