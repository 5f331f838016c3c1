#pragma once

#include <hearth/runtime/detail/device_optimizer.hpp>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

namespace hearth {
namespace detail {

template <class Options>
class HEARTH_API FusedAdamBase : public torch::optim::Optimizer, public DeviceOptimizer {
 public:
  /// Throws if an option is out of range.
  explicit FusedAdamBase(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                         const Options& defaults = {});
  explicit FusedAdamBase(std::vector<at::Tensor> parameters, const Options& defaults = {})
      : FusedAdamBase({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  void step_unless(const at::Tensor& overflow) override;
  void follow(const at::Tensor& lr_factor) override { lr_factor_ = lr_factor; }
  [[nodiscard]] at::Tensor followed() const override { return lr_factor_; }
  [[nodiscard]] size_t fingerprint() const override;

  at::Tensor lr_factor_;
};

extern template class FusedAdamBase<torch::optim::AdamOptions>;
extern template class FusedAdamBase<torch::optim::AdamWOptions>;

}  // namespace detail

/// `torch::optim::Adam` in one pass over memory. It has the same constructors, options, results and
/// saved state. With loss scaling or a `WarmupCosine`, a step never waits for the device.
///
/// A tensor that is listed twice is stepped once. fp16 and bf16 weights are trained through float32
/// master weights. A step that throws changes nothing.
class HEARTH_API FusedAdam : public detail::FusedAdamBase<torch::optim::AdamOptions> {
 public:
  /// Takes parameters or parameter groups, and `AdamOptions`. Throws if an option is out of range.
  using FusedAdamBase::FusedAdamBase;
};

/// Works like `FusedAdam`, for `torch::optim::AdamW`.
class HEARTH_API FusedAdamW : public detail::FusedAdamBase<torch::optim::AdamWOptions> {
 public:
  /// Takes parameters or parameter groups, and `AdamWOptions`. Throws if an option is out of range.
  using FusedAdamBase::FusedAdamBase;
};

}  // namespace hearth
