#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <fmt/format.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/nn/module.h>

#include <chrono>

#include "train/compile.hpp"
#include "train/mode_guard.hpp"
#include "train/step_events.hpp"

namespace hearth {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The weights become constants of the graph, which the tracer allows only without gradients.
torch::jit::Module trace_and_freeze(const TensorFunction& forward, const Tensors& example,
                                    const Tensors& weights) {
  Tensors trainable = weights;
  std::erase_if(trainable, [](const at::Tensor& weight) { return !weight.requires_grad(); });
  const bool cached_casts = at::autocast::is_autocast_cache_enabled();
  const auto set = [&](bool on) {
    for (const at::Tensor& weight : trainable) weight.set_requires_grad(on);
    at::autocast::set_autocast_cache_enabled(on && cached_casts);
  };
  set(false);
  const auto restore = c10::make_scope_exit([&] { set(true); });

  torch::jit::Module module("__torch__.Traced");
  module.register_attribute("training", c10::BoolType::get(), false);
  const auto run = [&](const torch::jit::Stack& stack) {
    Tensors inputs;
    for (const c10::IValue& input : stack) inputs.push_back(input.toTensor());
    return torch::jit::Stack{forward(inputs)};
  };
  const auto traced = torch::jit::tracer::trace(
      {example.begin(), example.end()}, run, [](const at::Tensor&) { return std::string(); },
      /*strict=*/true, /*force_outplace=*/false, &module);
  module.type()->addMethod(module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*module.type()->name(), "forward"), traced.first->graph));
  return torch::jit::freeze(module);
}

/// Valid inputs with other values, which show whether the trace froze any that it should not have.
Tensors varied(const Tensors& example) {
  Tensors inputs;
  for (const at::Tensor& input : example) {
    const at::Tensor rolled = input.roll(1);
    inputs.push_back(input.is_floating_point() ? rolled * 0.75 : rolled);
  }
  return inputs;
}

bool agree(const at::Tensor& got, const at::Tensor& wanted, Precision precision) {
  if (got.sizes() != wanted.sizes() || got.dtype() != wanted.dtype()) return false;
  if (!wanted.is_floating_point() || wanted.numel() == 0) return got.equal(wanted);
  const bool full = precision == Precision::FP32 && wanted.element_size() >= 4;
  const double scale = wanted.nan_to_num(0, 0, 0).abs().max().item<double>();
  return got.allclose(wanted, 0, (full ? 1e-4 : 2e-2) * scale);
}

}  // namespace

struct CompiledModel::State {
  at::Tensor eager(const Tensors& inputs) const {
    const AutocastGuard autocast = hardware.autocast();
    return forward(inputs);
  }

  at::Tensor traced(const Tensors& inputs) {
    const AutocastGuard off(hardware.device().type(), Precision::FP32);  // The trace has the casts.
    return frozen->forward({inputs.begin(), inputs.end()}).toTensor();
  }

  [[nodiscard]] size_t fingerprint() const {
    size_t hash = 0;
    for (const at::Tensor& weight : weights) {
      hash = c10::get_hash(hash, weight.is_inference() ? 0 : weight._version(),
                           weight.has_storage() ? weight.const_data_ptr() : nullptr);
    }
    return hash;
  }

  /// The median milliseconds of the eager and the traced call, taken in turns.
  std::array<double, 2> time_both() {
    using Clock = std::chrono::steady_clock;
    std::array<std::vector<double>, 2> times;
    const auto deadline = Clock::now() + std::chrono::milliseconds(200);
    while (times[0].size() < 5 || Clock::now() < deadline) {
      for (size_t i = 0; i < 2; ++i) {
        const auto start = Clock::now();
        i == 0 ? eager(example) : traced(example);
        hardware.synchronize();
        times.at(i).push_back(
            std::chrono::duration<double, std::milli>(Clock::now() - start).count());
      }
    }
    for (auto& samples : times) std::ranges::sort(samples);
    return {times[0][times[0].size() / 2], times[1][times[1].size() / 2]};
  }

  CompileReport compile() {
    const at::Tensor expected = eager(example);  // An error here is the caller's to see.
    try {
      frozen =
          trace_and_freeze([&](const Tensors& inputs) { return eager(inputs); }, example, weights);
      const Tensors other = varied(example);
      const at::Tensor other_expected = eager(other);
      for (int round = 0; round < 2; ++round) {  // The executor optimises after its first runs.
        if (!agree(traced(example), expected, hardware.precision()) ||
            !agree(traced(other), other_expected, hardware.precision())) {
          return {false,
                  "the traced model gave other outputs: it branches on values, draws random "
                  "numbers, or computes outside LibTorch's ops"};
        }
      }
    } catch (const std::exception& error) {
      return {false, "the model could not be traced: " + detail::first_line(error)};
    }
    const auto [before, after] = time_both();
    const bool faster = after < 0.95 * before;
    return {faster,
            fmt::format("{}: {:.3g} ms against {:.3g} ms",
                        faster ? "traced and frozen" : "tracing gains too little", after, before)};
  }

  const HardwareManager& hardware;
  torch::nn::Module& model;
  TensorFunction forward;
  Tensors example = {};
  Tensors weights = {};
  size_t frozen_for = 0;
  std::optional<torch::jit::Module> frozen = {};
  CompileReport report = {};
};

CompiledModel::CompiledModel(const HardwareManager& hardware, torch::nn::Module& model,
                             TensorFunction forward, const Tensors& example)
    : state_(std::make_unique<State>(State{hardware, model, std::move(forward)})) {
  State& state = *state_;
  for (const at::Tensor& input : example) {
    TORCH_CHECK(input.defined(), "compile_model: an example input is undefined");
    state.example.push_back(input.detach().clone());
  }
  state.weights = model.parameters();
  for (const at::Tensor& buffer : model.buffers()) state.weights.push_back(buffer);
  const detail::TrialScope in_trial;
  const detail::ModeGuard modes(model);
  const at::NoGradGuard no_grad;
  model.eval();
  state.report = state.compile();
  state.frozen_for = state.fingerprint();
  if (!state.report.applied) state.frozen.reset();
}

CompiledModel::CompiledModel(CompiledModel&&) noexcept = default;
CompiledModel::~CompiledModel() = default;

at::Tensor CompiledModel::operator()(const Tensors& inputs) {
  State& state = *state_;
  const bool training = state.model.is_training();
  // BatchNorm changes its statistics without a new version, so a training call counts as a change.
  if (state.frozen && (training || state.fingerprint() != state.frozen_for)) {
    state.frozen.reset();
    state.report = {false,
                    "the model has trained or changed since it was frozen; compile it again"};
  }
  if (training) return state.forward(inputs);
  const at::NoGradGuard no_grad;
  return state.frozen && detail::same_shapes(inputs, state.example) ? state.traced(inputs)
                                                                    : state.eager(inputs);
}

const CompileReport& CompiledModel::report() const { return state_->report; }

}  // namespace hearth
