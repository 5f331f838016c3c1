#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/train/detail/side_stream.hpp>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "runtime/torch_gpu.hpp"
#include "runtime/window.hpp"
#include "train/compile.hpp"

namespace hearth {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr int kWarmupSteps = 3;

detail::GraphCapture& emulated_capture() {
  static detail::GraphCapture capture;
  return capture;
}

std::string obstacle_for(TrainStep& step) {
  const c10::Device device = step.hardware().device();
  if (!detail::has_streams(device) && !emulated_capture()) {
    return "only CUDA and ROCm devices have graphs, and a traced model trains no faster";
  }
  return step.obstacle_to_replay();
}

/// The modes of all modules, and the addresses of their tensors.
size_t layout_of(const torch::nn::Module& module) {
  size_t hash = c10::get_hash(module.is_training());
  for (const auto& own :
       {module.parameters(/*recurse=*/false), module.buffers(/*recurse=*/false)}) {
    for (const at::Tensor& tensor : own) {
      hash = c10::get_hash(hash, tensor.has_storage() ? tensor.const_data_ptr() : nullptr);
    }
  }
  for (const auto& child : module.children()) hash = c10::get_hash(hash, layout_of(*child));
  return hash;
}

at::Tensor copy_of(const at::Tensor& tensor) { return tensor.defined() ? tensor.clone() : tensor; }

}  // namespace

void detail::emulate_graph_capture(GraphCapture capture) {
  emulated_capture() = std::move(capture);
}

struct CompiledStep::State {
  StepResult eager(const Tensors& given) {
    return step([&] { return compute_loss(given); });
  }

  /// LibTorch wants the warm-up and the recording on one stream, and not the default one.
  void aside(const std::function<void()>& work) {
    if (!side) return work();
    const auto join = c10::make_scope_exit([&] { side->join(); });
    side->run(work);
  }

  [[nodiscard]] size_t fingerprint() const {
    return c10::get_hash(detail::as_device_optimizer(step.optimizer())->fingerprint(),
                         layout_of(step.model()), detail::Window::departures());
  }

  StepResult warm_up(const Tensors& given) {
    if (!detail::same_shapes(given, inputs)) {
      inputs.clear();
      for (const at::Tensor& input : given) inputs.push_back(copy_of(input.detach()));
      warm_steps = 0;
    }
    StepResult result;
    aside([&] { result = eager(given); });
    ++warm_steps;
    recorded_for = fingerprint();
    return result;
  }

  void record() {
    step.hardware().synchronize();
    step.hardware().clear_cache();  // A graph cannot use the blocks that the warm-up left there.
    try {
      const auto work = [this] { outputs = step.record([this] { return compute_loss(inputs); }); };
      aside([&] { replay = recorder ? recorder->record(work) : emulated_capture()(work); });
      report = {true, "the whole step is replayed as one graph"};
    } catch (const std::exception& error) {
      usable = false;
      report = {false, "the step could not be recorded: " + detail::first_line(error)};
    }
  }

  StepResult run(const Tensors& given) {
    if (!usable) return eager(given);
    if (const std::string obstacle = obstacle_for(step); !obstacle.empty()) {
      report = {false, obstacle};
      replay = nullptr;
      warm_steps = 0;
      return eager(given);
    }
    if (warm_steps > 0 && fingerprint() != recorded_for) {
      replay = nullptr;
      warm_steps = 0;
      report = {false, "the optimizer or the model changed, so the step is warming up again"};
    }
    const bool same = detail::same_shapes(given, inputs);
    if (!replay && (!same || warm_steps < kWarmupSteps)) return warm_up(given);
    if (!replay) record();
    if (!replay || !same) return eager(given);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].copy_(given[i].detach());
    replay();
    for (const auto& group : step.optimizer().param_groups()) {
      for (const at::Tensor& weight : group.params()) weight.unsafeGetTensorImpl()->bump_version();
    }
    StepResult result{copy_of(outputs.loss), copy_of(outputs.grad_norm), true,
                      copy_of(outputs.overflow)};
    step.count_step(result);
    return result;
  }

  TrainStep& step;
  TensorFunction compute_loss;
  CompileReport report = {};
  bool usable = true;  // until a recording fails
  std::unique_ptr<detail::GraphRecorder> recorder = {};
  std::optional<detail::SideStream> side = {};  // The recorder's.
  int warm_steps = 0;
  size_t recorded_for = 0;
  Tensors inputs = {};      // The graph reads these,
  StepResult outputs = {};  // and writes these.
  std::function<void()> replay = {};
};

CompiledStep::CompiledStep(TrainStep& step, TensorFunction compute_loss)
    : state_(std::make_unique<State>(State{step, std::move(compute_loss)})) {
  const std::string obstacle = obstacle_for(step);
  state_->report.reason = obstacle.empty() ? "the step is warming up" : obstacle;
  const c10::Device device = step.hardware().device();
  if (!detail::has_streams(device)) return;
  state_->recorder = std::make_unique<detail::GraphRecorder>(device);
  state_->side.emplace(state_->recorder->stream());
}

CompiledStep::CompiledStep(CompiledStep&&) noexcept = default;
CompiledStep::~CompiledStep() = default;

StepResult CompiledStep::operator()(const Tensors& inputs) {
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.defined(), "CompiledStep: an input is undefined");
    TORCH_CHECK(!input.requires_grad(),
                "CompiledStep: an input needs a gradient, which a graph "
                "cannot give it; compute it within the function");
    // A graph would keep the value that a CPU scalar had when it was recorded.
    TORCH_CHECK(input.device() == state_->step.hardware().device(), "CompiledStep: an input is on ",
                input.device(), "; pass it through prepare_data");
  }
  return state_->run(inputs);
}

const CompileReport& CompiledStep::report() const { return state_->report; }

}  // namespace hearth
