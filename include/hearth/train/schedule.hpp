#pragma once

#include <hearth/runtime/detail/gradients.hpp>
#include <hearth/train/tensor_map.hpp>

namespace hearth {

struct WarmupCosineOptions {
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;  ///< With the warm-up. Must be set.
  double final_ratio = 0;   ///< The last learning rate, as a share of the peak.
};

/// A linear warm-up to each group's present learning rate, then half a cosine down, then constant.
/// Step `s` of the warm-up, from 0, has (s + 1) / (warmup_steps + 1) of the peak.
///
/// For `FusedAdam` and `FusedAdamW` it is computed on the device, and their options keep showing
/// the peak, which applies again once this is gone. For other optimizers it sets the options. The
/// optimizer must outlive it.
class HEARTH_API WarmupCosine {
 public:
  WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options);
  ~WarmupCosine();
  WarmupCosine(const WarmupCosine&) = delete;
  WarmupCosine& operator=(const WarmupCosine&) = delete;

  /// Call it after the optimizer's step. It stays where it is if `overflow`, one number as in
  /// `StepOutcome`, is 1.
  void step(const at::Tensor& overflow = {});

  /// The steps taken and not skipped. Waits for the device.
  [[nodiscard]] int64_t position() const { return steps_.item<int64_t>(); }
  /// The rate of the next step. Waits for the device.
  [[nodiscard]] double learning_rate(size_t group = 0) const;

  [[nodiscard]] TensorMap state_dict() const;
  void load_state_dict(const TensorMap& state);

 private:
  void update();
  [[nodiscard]] std::vector<double> peaks() const;

  torch::optim::Optimizer& optimizer_;
  WarmupCosineOptions options_;
  std::vector<double> peaks_;  // unless the options show them
  at::Tensor steps_;
  at::Tensor factor_;
};

}  // namespace hearth
