#include <hearth/device/log.hpp>
#include <hearth/train/eval_guard.hpp>

#include "ops/random_state.hpp"
#include "train/mode_guard.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace detail {

/// Puts back a device's default generator.
class RandomGuard {
 public:
  explicit RandomGuard(c10::Device device)
      : generator_(default_generator(device)), before_(state_of(generator_)) {}

  ~RandomGuard() {
    try {
      // Setting the state makes cuDNN seed its RNN dropout again, so an unused one is left alone.
      const at::Tensor now = state_of(generator_);
      if (bytes_of(now) != bytes_of(before_)) set_state(generator_, before_);
    } catch (const std::exception& error) {
      log(LogLevel::Error, c10::str("EvalGuard: cannot put back the random state: ", error.what()));
    }
  }

  RandomGuard(const RandomGuard&) = delete;
  RandomGuard& operator=(const RandomGuard&) = delete;

 private:
  at::Generator generator_;
  at::Tensor before_;
};

}  // namespace detail

struct EvalGuard::State {
  State(const HardwareManager& hardware, torch::nn::Module& model, Precision precision)
      : modes(model),
        autocast(hardware.device().type(),
                 precision == Precision::Auto ? hardware.precision() : precision) {}

  detail::ModeGuard modes;
  at::NoGradGuard no_grad;
  AutocastGuard autocast;
  std::optional<detail::RandomGuard> cpu_random;
  std::optional<detail::RandomGuard> device_random;
};

EvalGuard::EvalGuard(const HardwareManager& hardware, torch::nn::Module& model,
                     const EvalOptions& options)
    : state_(std::make_unique<State>(hardware, model, options.precision)) {
  if (options.restore_random) {
    state_->cpu_random.emplace(c10::kCPU);
    if (!hardware.device().is_cpu()) state_->device_random.emplace(hardware.device());
  }
  model.eval();
}

EvalGuard::~EvalGuard() = default;

}  // namespace hearth
