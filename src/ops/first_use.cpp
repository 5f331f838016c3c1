#include "ops/first_use.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <torch/csrc/autograd/autograd.h>

#include <map>
#include <mutex>

#include "ops/support.hpp"

namespace hearth::detail {
namespace {

using Key = std::tuple<std::string_view, c10::DeviceIndex, at::ScalarType, Variant>;

std::mutex first_use_mutex;
std::map<Key, std::string> verdicts;

/// Leaves behind whatever modes the caller was in.
class PlainAutograd {
 public:
  PlainAutograd() { at::SavedTensorDefaultHooks::set_tls_state({}); }
  ~PlainAutograd() { at::SavedTensorDefaultHooks::set_tls_state(hooks_); }
  PlainAutograd(const PlainAutograd&) = delete;
  PlainAutograd& operator=(const PlainAutograd&) = delete;

 private:
  c10::InferenceMode no_inference_{false};  // This turns grad mode on too.
  NoAutocast no_autocast_;
  at::impl::SavedTensorDefaultHooksTLS hooks_ = at::SavedTensorDefaultHooks::get_tls_state();
};

std::string run_trial(const Trial& trial, const Tensor& like) {
  RECORD_FUNCTION("hearth::first_use_check", c10::ArrayRef<const c10::IValue>());
  const PlainAutograd plain;
  // A wrong lane or index is off by about the values themselves, far beyond any rounding.
  const double tolerance = like.scalar_type() == at::kFloat ? 5e-3 : 5e-2;
  try {
    const std::vector<Tensor> actual = trial.run(Path::GpuKernel, like.device());
    const std::vector<Tensor> expected = trial.run(Path::Composite, at::kCPU);
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto error = actual[i].cpu().sub(expected[i]).abs().max().item<double>();
      const auto size = expected[i].abs().max().item<double>();
      // A sum that cancels keeps the error of its terms, so a small result is allowed that much.
      constexpr double kSizeOfATerm = 0.25;
      if (error <= tolerance * std::max(size, kSizeOfATerm)) continue;
      return c10::str("its result ", i, " differs from the composite path's by ", error, " in ",
                      size);
    }
    return {};
  } catch (const std::exception& error) {
    const std::string message = error.what();
    // A full card says nothing about the kernel.
    for (const char* sign : {"out of memory", "ALLOC_FAILED"}) {
      if (message.find(sign) != std::string::npos) throw;
    }
    return message.substr(0, message.find('\n'));
  }
}

}  // namespace

std::string first_use_obstacle(const char* op, const Tensor& like, const Trial& trial,
                               bool forced) {
  const Key key{op, like.device().index(), like.scalar_type(), trial.variant};
  {
    const std::scoped_lock lock(first_use_mutex);
    if (const auto known = verdicts.find(key); known != verdicts.end()) return known->second;
  }
  if (!holds_data(like)) return {};  // It is being traced, not run.
  if (is_capturing(like.device())) {
    return forced ? ""
                  : "the gpu kernel cannot be checked during a graph capture; run a step before it";
  }
  // Unlocked, since backward runs on autograd's threads, which may call an op themselves.
  std::string verdict = run_trial(trial, like);
  if (!verdict.empty()) verdict = "the gpu kernel failed its first-use check: " + verdict;
  bool first = false;
  {
    const std::scoped_lock lock(first_use_mutex);
    first = verdicts.emplace(key, verdict).second;
  }
  if (first && !verdict.empty()) {
    TORCH_WARN("hearth::", op, " takes the slower composite path for ", like.scalar_type(), " on ",
               like.device(), ", because ", verdict);
  }
  return verdict;
}

void forget_first_uses() {
  const std::scoped_lock lock(first_use_mutex);
  verdicts.clear();
}

TrialData::TrialData(Path path, c10::Device device, at::ScalarType dtype)
    : device_(device),
      rounded_to_(dtype),
      held_in_(path == Path::Composite ? at::kFloat : dtype),
      random_(at::detail::createCPUGenerator(1)) {}

Tensor TrialData::values(at::IntArrayRef shape, double scale) const {
  return at::randn(shape, random_, at::kFloat).mul_(scale).to(rounded_to_).to(device_, held_in_);
}

Tensor TrialData::input(at::IntArrayRef shape, double scale) {
  return inputs_.emplace_back(values(shape, scale).requires_grad_());
}

Tensor TrialData::integers(int64_t below, at::IntArrayRef shape) const {
  return at::randint(below, shape, random_, at::kLong).to(device_);
}

std::vector<Tensor> TrialData::results(std::vector<Tensor> outputs) const {
  std::vector<Tensor> grads;
  for (const Tensor& out : outputs) grads.push_back(values(out.sizes(), 1).to(out.scalar_type()));
  const std::vector<Tensor> found = torch::autograd::grad(outputs, inputs_, grads);
  outputs.insert(outputs.end(), found.begin(), found.end());
  return outputs;
}

}  // namespace hearth::detail
