// What FusedAdam and FusedAdamW keep for one parameter.
#pragma once

#include <ATen/ATen.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <array>

namespace hearth::detail {

/// Saved under the keys of LibTorch's own Adam, so either optimizer loads what the other saved.
/// The fields may be loaded on any device, in any layout and type: the next step converts them.
struct Moments : torch::optim::OptimizerCloneableParamState<Moments> {
  void serialize(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("step", value);
    step = at::scalar_tensor(value.toInt(), at::kFloat);
    for (size_t i = 0; i < kKeys.size(); ++i) {
      if (archive.try_read(kKeys.at(i), value)) averages.at(i) = value.toTensor();
    }
    TORCH_CHECK(averages[0].defined() && averages[1].defined(), "this is not Adam's state");
    if (archive.try_read(kMasterKey, value)) master = value.toTensor();
  }

  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("step", c10::IValue(step.item<int64_t>()));
    for (size_t i = 0; i < kKeys.size(); ++i) {
      if (averages.at(i).defined()) archive.write(kKeys.at(i), c10::IValue(averages.at(i)));
    }
    if (master.defined()) archive.write(kMasterKey, c10::IValue(master));
  }

  static constexpr std::array kKeys{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  static constexpr const char* kMasterKey = "master";

  /// A float32 scalar.
  at::Tensor step = at::zeros({}, at::kFloat);
  /// In the order of `kKeys`; the last only with amsgrad. Float32 for an fp16 or bf16 weight.
  std::array<at::Tensor, 3> averages;
  /// The float32 value of which an fp16 or bf16 weight is the rounding. Undefined for other types,
  /// and in state that was saved without it.
  at::Tensor master;
};

}  // namespace hearth::detail
